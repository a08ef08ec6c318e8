"""Takes a torch operation apart, whether it is a function, a method or an operator, and says what it writes to."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from ...analysis.syntax import OPERATORS, Comprehension, Syntax, dotted, last_name
from ...probe.torch_facts import is_in_place
from ...source.text import Edit
from .expressions import atom, suffixed
from .statements import NotApplicable, insert_before

# Code inside these may run several times, or not at all.
DEFERRING = ast.Lambda | ast.IfExp | ast.BoolOp | Comprehension


@dataclass(frozen=True)
class Application:
    name: str
    operands: list[ast.expr]
    keywords: list[ast.keyword]

    def others(self, syntax: Syntax) -> list[str]:
        """The text of all but its first operand."""
        return [syntax.text(argument) for argument in (*self.operands[1:], *self.keywords)]

    def tensors_at(self, positions: Iterable[int]) -> list[ast.expr]:
        """The positions count only the operation's tensors."""
        tensors = [operand for operand in self.operands if not isinstance(operand, ast.Constant)]
        # Neither `self` in `self.layer(x)` nor the class in `Function.apply(x)` is a tensor.
        if dotted(self.operands[0]) == "self" or self.name == "apply":
            tensors = tensors[1:]
        return [tensors[position] for position in positions if position < len(tensors)]


def application(syntax: Syntax, node: ast.AST) -> Application | None:
    if isinstance(node, ast.Expr):
        node = node.value
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return Application(OPERATORS[type(node.op)], [node.left, node.right], [])
    if isinstance(node, ast.AugAssign) and type(node.op) in OPERATORS:
        return Application(OPERATORS[type(node.op)], [node.target, node.value], [])
    if not isinstance(node, ast.Call):
        return None
    operands = list(node.args)
    qualified = syntax.qualified(node.func)
    if isinstance(node.func, ast.Attribute) and not qualified:
        operands.insert(0, node.func.value)
    name = qualified.rpartition(".")[2] or last_name(node.func)
    return Application(name, operands, node.keywords) if operands else None


def with_suffix(syntax: Syntax, node: ast.expr, suffix: str) -> Edit:
    """`x` to `x.suffix`."""
    if isinstance(getattr(node, "ctx", None), ast.Store):
        raise NotApplicable("it is the target of an assignment")
    return suffixed(syntax, node, suffix)


def named(syntax: Syntax, node: ast.expr, stem: str) -> tuple[str, tuple[Edit, ...]]:
    """Text that can stand for the expression several times, and the assignment that this takes."""
    if dotted(node):
        return syntax.text(node), ()
    statement = syntax.statement(node)
    around = [ancestor for ancestor in syntax.ancestors(node) if isinstance(ancestor, ast.expr)]
    if hasattr(statement, "body") or any(isinstance(ancestor, DEFERRING) for ancestor in around):
        return atom(syntax.text(node)), ()
    name = syntax.unused_name(stem, f"this_{stem}", within=syntax.scope(node))
    text = syntax.text(node) if node.lineno == node.end_lineno else atom(syntax.text(node))
    return name, (insert_before(syntax, statement, f"{name} = {text}"),)


def written_variable(syntax: Syntax, node: ast.AST) -> str | None:
    """The variable at the root of `b[0] = 1`, `b += 1`, `b.add_(1)` or `torch.relu_(b)`."""
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Assign):
            node = node.targets[0]
        elif isinstance(node, ast.AugAssign):
            node = node.target
        elif isinstance(node, ast.Call):
            node = _written_part(syntax, node)
        elif isinstance(node, ast.Subscript | ast.Attribute | ast.Expr):
            node = node.value
        else:
            return None
    return node.id


def _written_part(syntax: Syntax, call: ast.Call) -> ast.expr:
    """`x.add_(y)` writes to its receiver, and `torch.relu_(x)` to its first argument."""
    function = call.func
    if isinstance(function, ast.Attribute) and is_in_place(function.attr) and not syntax.qualified(function):
        return function
    return call.args[0] if call.args else function


def is_only_written(syntax: Syntax, node: ast.AST) -> bool:
    """True of `b` in the statements `b[0] = 1`, `b[0] += 1` and `b.add_(1)`, where a copy would lose the write."""
    for parent in syntax.ancestors(node):
        if isinstance(parent, ast.Expr):
            return True
        if isinstance(parent, ast.Subscript | ast.Attribute) and parent.value is node:
            if isinstance(parent.ctx, ast.Store):
                return True
        elif not (isinstance(parent, ast.Call) and parent.func is node):
            return False
        node = parent
    return False
