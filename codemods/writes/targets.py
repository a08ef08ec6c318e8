"""Says what a write writes to."""

import ast

from ...analysis.syntax import Syntax
from ...probe.torch_facts import is_in_place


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
