"""A file's syntax tree, with the questions that rules and codemods ask of it."""

import ast
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

from ..source.text import SourceFile, Span

Function = ast.FunctionDef | ast.AsyncFunctionDef
Closure = ast.FunctionDef | ast.Lambda
ScopeNode = Function | ast.Lambda | ast.ClassDef | ast.Module
Loop = ast.For | ast.AsyncFor | ast.While
Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign
Import = ast.Import | ast.ImportFrom
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
# The function of torch's that each operator calls.
OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}


def syntax_of(file: SourceFile) -> "Syntax":
    return _syntax_of(file, file.tree)


@lru_cache(maxsize=256)
def _syntax_of(file: SourceFile, _tree: ast.Module) -> "Syntax":
    """The tree is in the key because two files with the same path and text are equal, but do not share nodes."""
    return Syntax(file)


class Syntax:
    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.tree = file.tree

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        parents = {}
        for node in ast.walk(self.tree):
            for child in ast.iter_child_nodes(node):
                parents[child] = node
        return parents

    @cached_property
    def imports(self) -> dict[str, str]:
        """The dotted name that each imported name stands for."""
        return {variable_name(alias): imported_by(statement, alias) for statement, alias in imports_in(self.tree)}

    def qualified(self, node: ast.AST) -> str:
        """`th.nn.ReLU` as "torch.nn.ReLU". Empty unless it is a dotted name on an import."""
        head, dot, rest = dotted(node).partition(".")
        if head in self.imports:
            return self.imports[head] + dot + rest
        return ""

    def span(self, node: Any) -> Span:
        return span_of(node, self.file)

    def text(self, node: ast.AST) -> str:
        return self.file.segment(self.span(node))

    def node_at(self, span: Span) -> ast.expr | ast.stmt | None:
        """The smallest expression or statement around a place. Without columns, the statement."""
        wanted = ast.stmt if span.column < 0 else ast.expr | ast.stmt
        found = None
        pending = list(ast.iter_child_nodes(self.tree))
        while pending:
            node = pending.pop()
            if not isinstance(node, ast.expr | ast.stmt):
                pending += ast.iter_child_nodes(node)
            elif self.span(node).contains(span):
                if isinstance(node, wanted):
                    found = node
                pending = list(ast.iter_child_nodes(node))
            else:
                # A decorator lies outside its definition's span.
                pending += getattr(node, "decorator_list", [])
        return found

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The ancestors within the node's own scope."""
        for ancestor in self.ancestors(node):
            if isinstance(ancestor, ScopeNode):
                return
            yield ancestor

    def is_within(self, node: ast.AST, outer: ast.AST) -> bool:
        return outer in self.ancestors(node)

    def loop_of(self, node: ast.AST) -> Loop | None:
        """The innermost loop whose body holds the node."""
        child = node
        for parent in self.around(node):
            if isinstance(parent, Loop) and child in parent.body:
                return parent
            child = parent
        return None

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(found for found in (node, *self.ancestors(node)) if isinstance(found, ast.stmt))

    def scope(self, node: ast.AST) -> ScopeNode:
        for ancestor in self.ancestors(node):
            if isinstance(ancestor, ScopeNode):
                return ancestor
        return self.tree

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """The statement and its siblings."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def following(self, statement: ast.stmt) -> list[ast.stmt]:
        block = self.block(statement)
        return block[block.index(statement) + 1 :]

    def preceding(self, statement: ast.stmt) -> list[ast.stmt]:
        block = self.block(statement)
        return block[: block.index(statement)]

    def enclosing(self, node: ast.AST) -> list[ast.stmt]:
        """The node's statement, and the compound statements around it in its scope."""
        statement = self.statement(node)
        return [statement, *(outer for outer in self.around(statement) if isinstance(outer, ast.stmt))]

    def leading_to(self, node: ast.AST) -> list[ast.stmt]:
        """The statements on the way to the node's own, from the top of its scope. A loop or a branch counts as one."""
        return [earlier for outer in reversed(self.enclosing(node)) for earlier in self.preceding(outer)]

    def contexts(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.expr]]:
        """The decorators and context managers around a node, innermost first, each with its `def` or `with`."""
        for block in self.ancestors(node):
            yield from ((block, decorator) for decorator in getattr(block, "decorator_list", ()))
            yield from ((block, item.context_expr) for item in getattr(block, "items", ()))

    def unused_name(self, *names: str, within: ast.AST | None = None) -> str:
        """The first of the names that is free, and else the first with a number.

        A variable has to be free only `within` the function or the expression that gets it. Without that, the name is
        free in all the file, also as an attribute.
        """
        taken: set[str | None] = set(self.imports)
        for node in ast.walk(within or self.tree):
            if within and isinstance(node, ast.Attribute | ast.keyword):
                continue
            taken.update(getattr(node, field, None) for field in ("id", "arg", "attr", "name"))
        numbered = (f"{names[0]}_{number}" for number in range(2, 1000))
        return next(candidate for candidate in (*names, *numbered) if candidate not in taken)


def span_of(node: Any, file: SourceFile) -> Span:
    return Span(file.path, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)


def lines_of(node: ast.stmt | ast.expr, file: SourceFile) -> str:
    """The text of its whole lines, which is quicker to search than its tree."""
    return "".join(file.lines[node.lineno - 1 : node.end_lineno])


def beginning(statement: ast.stmt) -> ast.stmt | ast.expr:
    """A definition begins at its first decorator, though `ast` places it at its `def` or `class`."""
    return next(iter(getattr(statement, "decorator_list", ())), statement)


def dotted(node: ast.AST) -> str:
    """The text of a chain of attributes on a name, such as "a.b.c". Empty for anything else."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        return ".".join([node.id, *reversed(parts)])
    return ""


def last_name(node: ast.AST) -> str:
    """The name of an attribute or of a variable. Empty for anything else."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def called_name(node: ast.AST | None) -> str:
    """The last name of what a call calls: "step" for `opts[0].step()`."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return ""


def called_by(statement: ast.stmt) -> str:
    """As `called_name`, for a statement that is only a call."""
    return called_name(statement.value) if isinstance(statement, ast.Expr) else ""


def uncalled(node: ast.expr) -> ast.expr:
    """`torch.no_grad`, for both `torch.no_grad` and `torch.no_grad()`."""
    return node.func if isinstance(node, ast.Call) else node


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((found.value for found in call.keywords if found.arg == name), None)


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    """None if it is not given, or lies behind a star."""
    leading = call.args[: position + 1]
    if any(isinstance(value, ast.Starred) for value in leading):
        return None
    if position < len(leading):
        return leading[position]
    return keyword(call, name)


def passed_for(parameter: str, function: ast.AST, call: ast.Call) -> ast.expr | None:
    """What a call of the function gives it for one of its parameters. A method gets `self` from before the dot."""
    if not isinstance(function, Function) or parameter not in parameters_of(function):
        return None
    positional = [each.arg for each in positional_of(function)]
    if positional[:1] in (["self"], ["cls"]):
        del positional[0]
    if parameter not in positional:
        return keyword(call, parameter)
    return argument(call, positional.index(parameter), parameter)


def receiver(call: ast.Call) -> ast.expr:
    """The `a` of `a.f()`, or else the callee."""
    return call.func.value if isinstance(call.func, ast.Attribute) else call.func


def loss_of(backward: ast.Call) -> ast.expr:
    """The `loss` of `loss.backward()` or of `scaler.scale(loss).backward()`."""
    loss = receiver(backward)
    if isinstance(loss, ast.Call) and called_name(loss) == "scale" and len(loss.args) == 1:
        return loss.args[0]
    return loss


def targets_of(node: ast.AST) -> list[ast.expr]:
    """Empty unless the node is an assignment."""
    if isinstance(node, ast.AnnAssign | ast.AugAssign):
        return [node.target]
    return node.targets if isinstance(node, ast.Assign) else []


def members(node: ast.expr) -> list[ast.expr]:
    """Those of a tuple, and any other expression by itself."""
    return node.elts if isinstance(node, ast.Tuple) else [node]


def nodes_in(parts: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return chain.from_iterable(map(ast.walk, parts))


def words_in(*nodes: ast.AST) -> set[str]:
    """The names of all variables and attributes below the nodes."""
    return set(map(last_name, nodes_in(nodes))) - {""}


def calls_in(node: ast.AST) -> list[ast.Call]:
    return [below for below in ast.walk(node) if isinstance(below, ast.Call)]


def is_true(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is True


def statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    """Every statement below a node, without walking through expressions."""
    if isinstance(node, ast.expr):
        return  # The `body` of a lambda or of a conditional expression is no block.
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            if isinstance(child, ast.stmt):
                yield child
            yield from statements_in(child)


def imports_in(tree: ast.AST) -> Iterator[tuple[Import, ast.alias]]:
    for statement in statements_in(tree):
        if isinstance(statement, Import):
            yield from ((statement, alias) for alias in statement.names)


def import_path(statement: Import, alias: ast.alias) -> str:
    """All that is loaded: "a.b" for `import a.b`, and ".a.b" for `from .a import b`."""
    if isinstance(statement, ast.Import):
        return alias.name
    package = f"{statement.module}." if statement.module else ""
    return "." * statement.level + package + alias.name


def imported_by(statement: Import, alias: ast.alias) -> str:
    """The dotted name that the variable stands for. `import a.b` binds `a`."""
    is_whole = alias.asname or isinstance(statement, ast.ImportFrom)
    return import_path(statement, alias) if is_whole else variable_name(alias)


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but not into the functions and classes that are defined below the node."""
    pending = [node]
    while pending:
        top = pending.pop()
        yield top
        if top is node or not isinstance(top, ScopeNode):
            pending += reversed(list(ast.iter_child_nodes(top)))


def variable_name(node: ast.AST) -> str:
    """The variable that a node reads or binds: a name, a parameter, an import, a definition or a caught exception."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return getattr(node, "name", None) or ""


def binds(node: ast.AST) -> bool:
    """Of a node that names a variable or an attribute: whether it sets or deletes it."""
    return not isinstance(getattr(node, "ctx", None), ast.Load)


def names_read(*nodes: ast.AST) -> list[str]:
    loaded, augmented = [], []
    for node in nodes_in(nodes):
        match node:
            case ast.Name(ctx=ast.Load()):
                loaded.append(node.id)
            case ast.AugAssign(target=ast.Name(id=name)):
                augmented.append(name)  # `ast` marks the `x` of `x += 1` as stored only.
    return list(dict.fromkeys(loaded + augmented))


def names_bound(*nodes: ast.AST) -> list[str]:
    """The variables that these nodes set. For a function or a class, those that its body sets."""
    below = list(chain.from_iterable(map(walk_scope, nodes)))
    comprehension_targets: set[ast.AST] = set()  # These are bound in a scope of their own.
    for node in below:
        if isinstance(node, ast.comprehension):
            comprehension_targets.update(ast.walk(node.target))

    variables, definitions = [], []
    for node in below:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            if node not in comprehension_targets:
                variables.append(node.id)
        elif isinstance(node, Function | ast.ClassDef | ast.alias) and node not in nodes:
            definitions.append(variable_name(node))
    return list(dict.fromkeys(variables + definitions))


def names_bound_by(statement: ast.stmt) -> list[str]:
    """The variables that a statement sets in the scope that holds it."""
    if isinstance(statement, Function | ast.ClassDef):
        return [statement.name]
    return names_bound(statement)


def parameters_of(function: ast.AST) -> list[str]:
    if not isinstance(function, Function | ast.Lambda):
        return []
    arguments = function.args
    every = [*positional_of(function), arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [argument.arg for argument in every if argument]


def positional_of(function: Function | ast.Lambda) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args]


def defaults_of(function: Function | ast.Lambda) -> dict[str, ast.expr]:
    arguments = function.args
    pairs = [
        # `defaults` belongs to the last parameters, while `kw_defaults` has None in its gaps.
        *zip(reversed(positional_of(function)), reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {parameter.arg: default for parameter, default in pairs if default}


def methods_of(definition: ast.AST | None) -> dict[str, ast.FunctionDef]:
    """Empty unless it is a class. Of two methods with one name, the last counts."""
    body = definition.body if isinstance(definition, ast.ClassDef) else []
    return {member.name: member for member in body if isinstance(member, ast.FunctionDef)}
