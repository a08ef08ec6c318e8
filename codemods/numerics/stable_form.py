"""Takes a logarithm or a quotient in log space.

    p = logits.softmax(-1)
    loss = -p.log()    becomes    loss = -logits.log_softmax(-1)

A variable such as `p` is followed to its assignment, which is removed if nothing else reads it.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.index import index_of
from ...analysis.syntax import Syntax, binds, names_bound, names_read
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace
from ..editing.operands import Application, application
from ..editing.statements import NotApplicable, module_name, nn_name, remove

TITLE = "use the stable form"
# The logarithm of their result is their result on the logarithm.
SELECTING = ("gather", "diag", "diagonal", "view", "reshape", "flatten", "squeeze", "unsqueeze", "t", "transpose")


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("used")[:1]):
        around = [each for each in (node, *syntax.ancestors(node)) if isinstance(each, ast.expr)]
        for rank, outer in enumerate(reversed(around)):
            logs = Logs(syntax, syntax.statement(node))
            text = logs.stable(outer)
            if text:
                edits = (*logs.imports, replace(syntax, outer, text), *logs.removals(outer, text))
                yield Candidate(TITLE, tuple(dict.fromkeys(edits)), 8 + min(rank, 1))


class Logs:
    def __init__(self, syntax: Syntax, statement: ast.stmt) -> None:
        self.syntax = syntax
        self.statement = statement
        self.imports: list[Edit] = []
        self.inlined: list[ast.Assign] = []

    def stable(self, node: ast.expr) -> str | None:
        applied = application(self.syntax, node)
        if applied is None:
            return None
        first = applied.operands[0]
        try:
            if applied.name == "log":
                return self._bracketed(node, self.log_of(first))
            if applied.name == "log1p" and (exponent := self.log_of(first)):
                return self._functional("softplus", exponent)
            if applied.name == "div":
                return self._quotient(node, applied)
        except NotApplicable:
            pass
        return None

    def _bracketed(self, replaced: ast.expr, text: str | None) -> str | None:
        is_whole = isinstance(self.syntax.parents[replaced], ast.stmt)
        return text if text is None or (is_whole and "\n" not in text) else atom(text)

    def _quotient(self, node: ast.expr, applied: Application) -> str | None:
        numerator, denominator = applied.operands[:2]
        below = self._applied(denominator)
        if _is_one(numerator) and below and (exponent := self._beside_one(below)):
            return f"(-{atom(exponent)}).sigmoid()"
        above = self.log_of(numerator)
        if (
            above
            and below
            and below.name == "sum"
            and self.log_of(below.operands[0]) == above
            and below.others(self.syntax)
        ):
            return f"{atom(above)}.softmax({below.others(self.syntax)[0].replace('axis=', 'dim=')})"
        whole = self.log_of(node)
        return whole and f"{atom(whole)}.exp()"

    def log_of(self, node: ast.expr) -> str | None:
        """Code for the expression's logarithm. None if it has no `exp`, `sigmoid`, `softmax` or `prod` to undo."""
        node = self._resolved(node)
        if isinstance(node, ast.Subscript):
            inner = self.log_of(node.value)
            return inner and f"{atom(inner)}[{self._text(node.slice)}]"
        applied = application(self.syntax, node)
        if applied is None:
            return None
        first = applied.operands[0]
        if applied.name in ("add", "sub", "mul", "div") and len(applied.operands) == 2:
            return self._of_arithmetic(applied)
        if applied.name == "exp":
            return self._text(first)
        if applied.name == "sigmoid":
            return self._functional("logsigmoid", self._text(first))

        others = ", ".join(map(self._text, (*applied.operands[1:], *applied.keywords)))
        if applied.name == "softmax":
            return f"{atom(self._text(first))}.log_softmax({others})"
        inner = self.log_of(first)
        if applied.name == "prod":
            return f"{atom(self._log(first))}.sum({others})"
        if inner and applied.name in SELECTING:
            return f"{atom(inner)}.{applied.name}({others})"
        if inner and applied.name in ("sum", "mean"):
            return self._of_sum(atom(inner), applied, others)
        return None

    def _of_sum(self, inner: str, applied: Application, others: str) -> str:
        text = f"{inner}.logsumexp({others})" if others else f"{inner}.flatten().logsumexp(0)"
        if applied.name == "sum":
            return text
        dimension = others.partition(",")[0].rpartition("=")[2]
        count = f"{inner}.size({dimension})" if others else f"{inner}.numel()"
        return f"{text} - {self._module('math')}.log({count})"

    def _of_arithmetic(self, applied: Application) -> str | None:
        left, right = applied.operands
        if applied.name == "sub":
            subtracted = self._applied(right)
            if _is_one(left) and subtracted and subtracted.name == "sigmoid":
                return self._functional("logsigmoid", f"-{atom(self._text(subtracted.operands[0]))}")
            return self._of_squashing(subtracted) if _is_one(left) and subtracted else None
        if exponent := self._beside_one(applied):
            return self._functional("softplus", exponent)
        if self.log_of(left) is None and self.log_of(right) is None:
            return None
        first, second = self._log(left), self._log(right)
        if applied.name == "add":
            return f"{self._module('torch')}.logaddexp({first}, {second})"
        return f"{first} {'+' if applied.name == 'mul' else '-'} {atom(second)}"

    def _of_squashing(self, square: Application) -> str | None:
        """For `1 - tanh(u) ** 2`, the Jacobian of a policy that squashes its actions."""
        is_square = square.name == "square" or [*map(ast.unparse, square.operands[1:])] in (["2"], ["2.0"])
        squashed = self._applied(square.operands[0])
        if square.name not in ("pow", "square") or not is_square or not squashed or squashed.name != "tanh":
            return None
        u = atom(self._text(squashed.operands[0]))
        return f"2 * ({self._module('math')}.log(2) - {u} - {self._functional('softplus', f'-2 * {u}')})"

    def _beside_one(self, applied: Application) -> str | None:
        """The `x` of `1 + exp(x)`."""
        others = [operand for operand in applied.operands if not _is_one(operand)]
        return self.log_of(others[0]) if applied.name == "add" and len(others) == 1 else None

    def _log(self, node: ast.expr) -> str:
        if isinstance(node, ast.Constant):
            return f"{self._module('math')}.log({self._text(node)})"
        return self.log_of(node) or f"{atom(self._text(node))}.log()"

    def _applied(self, node: ast.expr) -> Application | None:
        return application(self.syntax, self._resolved(node))

    def _resolved(self, node: ast.expr) -> ast.expr:
        """A variable's value, where one plain assignment above gives it."""
        if not isinstance(node, ast.Name):
            return node
        for statement in reversed(self.syntax.leading_to(node)):
            if node.id not in names_bound(statement):
                continue
            if isinstance(statement, ast.Assign) and [ast.unparse(each) for each in statement.targets] == [node.id]:
                self.inlined.append(statement)
                return self._resolved(statement.value)
            break
        return node

    def _text(self, node: ast.AST) -> str:
        """Its text, if that still means the same where the result is needed."""
        origin = self.syntax.statement(node)
        for statement in reversed(self.syntax.leading_to(self.statement)) if origin is not self.statement else ():
            if not set(names_bound(statement)).isdisjoint(names_read(node)):
                raise NotApplicable("a variable has changed since")
            if statement is origin:
                break
        return self.syntax.text(node)

    def _module(self, module: str) -> str:
        name, imports = module_name(self.syntax, module)
        self.imports += imports
        return name

    def _functional(self, function: str, argument: str) -> str:
        aliases = [name for name, module in self.syntax.imports.items() if module == "torch.nn.functional"]
        nn, imports = nn_name(self.syntax)
        self.imports += () if aliases else imports
        return f"{aliases[0] if aliases else nn + '.functional'}.{function}({argument})"

    def removals(self, replaced: ast.expr, text: str) -> Iterator[Edit]:
        """Removes the inlined assignments whose variables nothing reads any more."""
        gone = set(ast.walk(replaced))
        kept = set(names_read(ast.parse(f"({text})")))
        for assignment in sorted(set(self.inlined), key=lambda statement: -statement.lineno):
            name = ast.unparse(assignment.targets[0])
            mentions = index_of(self.syntax.file).mentions(assignment.targets[0])
            reads = [node for node in mentions if isinstance(node, ast.Name) and not binds(node)]
            if name not in kept and all(read in gone or read.lineno <= assignment.lineno for read in reads):
                gone.update(ast.walk(assignment))
                yield remove(self.syntax, [assignment])


def _is_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value == 1
