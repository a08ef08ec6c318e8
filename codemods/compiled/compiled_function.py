"""Splits a compiled training function into the forward pass, which can stay compiled, and the rest."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from ...analysis.syntax import called_name, names_bound, names_read, parameters_of, walk_scope
from ..editing.statements import NotApplicable

OUTSIDE_CALLS = {"backward", "step", "unscale_", "clip_grad_norm_", "clip_grad_value_"}


@dataclass(frozen=True)
class Parts:
    before: list[ast.stmt]  # `zero_grad` calls that come before the forward pass has finished
    forward: list[ast.stmt]
    loss: ast.expr | None  # the end of the forward pass, where it shares its statement with the backward
    after: list[ast.stmt]  # from the backward on, without the final return
    result: ast.Return | None
    live: list[str]  # the variables that the forward pass hands to the rest


def split(function: ast.FunctionDef, backwards: list[ast.AST]) -> Parts:
    body = function.body[1:] if ast.get_docstring(function) is not None else function.body
    result = body[-1] if body and isinstance(body[-1], ast.Return) else None
    before, forward, loss, after = _split_block(body[:-1] if result else body, backwards)
    inside = {node for part in (*forward, *filter(None, [loss])) for node in ast.walk(part)}
    if any(isinstance(node, ast.Return | ast.Yield | ast.Global | ast.Nonlocal) for node in inside):
        raise NotApplicable("the forward pass leaves early or shares variables")
    wanted = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and node not in inside}
    return Parts(before, forward, loss, after, result, [name for name in names_bound(*forward) if name in wanted])


def _split_block(
    body: list[ast.stmt], backwards: list[ast.AST]
) -> tuple[list[ast.stmt], list[ast.stmt], ast.expr | None, list[ast.stmt]]:
    def is_outside(statement: ast.stmt) -> bool:
        return any(node in backwards or called_name(node) in OUTSIDE_CALLS for node in ast.walk(statement))

    cut = next((index for index, statement in enumerate(body) if is_outside(statement)), None)
    if cut is None:
        raise NotApplicable("the function has no backward or step of its own")
    first = body[cut]
    # A loop over micro-batches holds its own forward pass.
    if isinstance(first, ast.For | ast.With) and any((inner := _split_block(first.body, backwards))[1:3]):
        return inner
    loss = _inline_loss(first)
    while loss is None and cut and _zeroes_gradients(body[cut - 1]):
        cut -= 1
    before = [statement for statement in body[:cut] if _zeroes_gradients(statement)]
    return before, [statement for statement in body[:cut] if statement not in before], loss, body[cut:]


def _inline_loss(statement: ast.stmt) -> ast.expr | None:
    """`f(x)` in `f(x).backward()` or in `scaler.scale(f(x)).backward()`."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute) or call.func.attr != "backward":
        return None
    loss = call.func.value
    loss = loss.args[0] if isinstance(loss, ast.Call) and called_name(loss) == "scale" and loss.args else loss
    return loss if any(isinstance(node, ast.Call) for node in ast.walk(loss)) else None


def _zeroes_gradients(statement: ast.stmt) -> bool:
    calls = [called_name(node) for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return isinstance(statement, ast.Expr | ast.For | ast.If) and "zero_grad" in calls and len(set(calls)) == 1


def inputs_of(function: ast.FunctionDef, parts: Sequence[ast.stmt | ast.expr]) -> list[str]:
    """The function's parameters, and the variables that it has set earlier, which these parts read."""
    start = min((part.lineno for part in parts), default=0)
    earlier = [node for node in walk_scope(function) if isinstance(node, ast.Name) and node.lineno < start]
    read = names_read(*parts)
    return [name for name in dict.fromkeys([*parameters_of(function), *names_bound(*earlier)]) if name in read]
