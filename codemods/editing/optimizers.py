"""Finds the optimizer that steps after a backward."""

import ast
from collections.abc import Iterator

from ...analysis.syntax import Syntax, called_name
from .statements import nodes_in


def steps_after(syntax: Syntax, backward: ast.stmt) -> Iterator[ast.Call]:
    """The calls of a `step` in the rest of the backward's block."""
    for node in nodes_in(syntax.following(backward)):
        if isinstance(node, ast.Call) and called_name(node) == "step":
            yield node


def optimizer_of(step: ast.Call) -> ast.expr | None:
    """None for a `step()` that is a plain function."""
    if not isinstance(step.func, ast.Attribute):
        return None
    # `scaler.step(optimizer)` names the optimizer as its argument.
    return step.args[0] if step.args else step.func.value
