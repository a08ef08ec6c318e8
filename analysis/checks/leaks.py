"""Finds a loss that a running total or a list keeps, with its graph, after its backward.

    loss.backward()
    opt.step()
    total += loss

The run says which backward is in a training loop. The index says that nothing else in the file empties `total`.
"""

import ast
from collections.abc import Iterator

from ...faults.leak.rule import LEAK
from ..flow.evidence import Event, Sighting
from ..flow.graph import AbstractTensor, Moment
from ..flow.machine import Machine
from ..index import Index, index_of
from ..slicing import feeding
from ..syntax import Loop, binds, called_name, calls_in, dotted, last_name, loss_of, nodes_in, receiver, statements_in
from .control import (
    LoopAround,
    has_word,
    innermost_loop,
    lengths,
    may_be_unrecorded,
    may_expect_error,
    repeats,
    runs_on_each_pass,
)
from .effects import is_inert
from .timeline import Timeline, call_of

# A holder that starts anew after no more passes than these is a window.
LONGEST_WINDOW = 16


def sightings(run: Machine) -> Iterator[Sighting]:
    timeline = Timeline(run.log)
    steps = timeline.all("step")
    for visits in timeline.visits("backward") if steps else ():
        backward = visits[0]
        found = innermost_loop(backward.place)
        # A graph that is retained may be kept for another backward.
        if not found or backward.call.values() or not _is_training_loop(found, backward, steps):
            continue
        index = index_of(found.file)
        for loss in _by_name(index, backward, found.loop) if len(found.frames) == 1 else _by_value(visits):
            kept = Moment(found.file, loss)
            if loss not in index.parents or index.syntax.loop_of(loss) is not found.loop:
                continue
            holder = _holder_of(index, loss)
            if holder is None or may_be_unrecorded(index, loss) or not runs_on_each_pass(kept):
                continue
            if _only_grows(index, holder, found.loop):
                yield Sighting(LEAK, {}, {"reads": (kept,)})


def _is_training_loop(found: LoopAround, backward: Event, steps: list[Event]) -> bool:
    """Whether each pass runs the backward, and the loop steps. One that does not goes over a few micro-batches."""
    index = index_of(found.file)
    if may_expect_error(index, found.frames[-1].node) or has_word(backward.place, "detach_"):
        return False
    has_step = any(index.syntax.is_within(node, found.loop) for step in steps for node in step.place.frames())
    return has_step and repeats(index, found.loop) and runs_on_each_pass(backward.place)


def _by_name(index: Index, backward: Event, loop: Loop) -> list[ast.AST]:
    """The reads of the variable in `loss.backward()` or `scaler.scale(loss).backward()`, whatever its value."""
    loss = loss_of(call_of(backward))
    if not isinstance(loss, ast.Name):
        return []
    reads = (mention for mention in index.mentions(loss) if isinstance(mention, ast.Name) and not binds(mention))
    return [read for read in reads if _is_one_tensor(index, loss, read, loop)]


def _by_value(visits: list[Event]) -> list[ast.AST]:
    """The expressions that give each pass's loss, where a helper runs its backward."""
    losses = [visit.subject for visit in visits]
    if len(losses) < 2 or not all(isinstance(loss, AbstractTensor) for loss in losses) or losses[0] is losses[1]:
        return []
    first, *others = ([mention.node for mention in loss.mentions] for loss in losses)
    return [node for node in first if all(node in nodes for nodes in others)]


def _is_one_tensor(index: Index, loss: ast.Name, kept: ast.Name, loop: Loop) -> bool:
    """Whether each pass makes the loss before both of its uses."""
    first_use = min(loss.lineno, kept.lineno)
    last_use = max(loss.lineno, kept.lineno)
    inside = [binding for binding in index.bindings(loss) if index.syntax.is_within(binding, loop)]
    lines = [getattr(binding, "lineno", first_use) for binding in inside]
    is_rebound = any(first_use <= line <= last_use for line in lines)
    return not is_rebound and any(line < first_use for line in lines)


def _holder_of(index: Index, loss: ast.AST) -> ast.expr | None:
    """The total or the list that the statement adds the loss to, as it is or scaled."""
    value = loss
    while _is_scaling(index.parents[value]):
        value = index.parents[value]
    match index.syntax.statement(loss):
        case ast.AugAssign(target=total, op=ast.Add(), value=added) if added is value:
            return total
        case ast.Assign(targets=[total], value=ast.BinOp(left=left, op=ast.Add(), right=right)):
            operands = {dotted(left): right, dotted(right): left}
            return total if dotted(total) and operands.get(dotted(total)) is value else None
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="append"), args=[added]) as call) if added is value:
            return receiver(call)
    return None


def _is_scaling(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div)


def _only_grows(index: Index, holder: ast.expr, loop: Loop) -> bool:
    """Whether the total or the list starts empty outside the loop, and nothing shrinks it or trains on it."""
    keeping = index.syntax.statement(holder)
    others = [mention for mention in index.mentions(holder) if not index.syntax.is_within(mention, keeping)]
    starts = [other for other in others if _starts_empty(index, other) and _runs_apart(index, other, loop)]
    rest = [other for other in others if other not in starts and not _follows(index, other, loop)]
    if not starts or any(map(binds, rest)):
        return False
    # Whatever gets hold of a list can empty it.
    is_list = isinstance(keeping, ast.Expr)
    if is_list and not all(_is_only_read(index, other) for other in rest):
        return False
    return not _is_window(index, starts, loop) and not _reaches_backward(index, holder, loop)


def _runs_apart(index: Index, node: ast.AST, loop: Loop) -> bool:
    """Whether the node cannot run during the loop."""
    scope = index.syntax.scope(node)
    if scope is index.syntax.scope(loop):
        return not index.syntax.is_within(node, loop)
    return isinstance(scope, ast.Module) or getattr(scope, "name", "") == "__init__"


def _follows(index: Index, node: ast.AST, loop: Loop) -> bool:
    is_beside = index.syntax.scope(node) is index.syntax.scope(loop)
    return is_beside and getattr(node, "lineno", 0) > (loop.end_lineno or 0)


def _starts_empty(index: Index, target: ast.AST) -> bool:
    if not binds(target):
        return False
    value = index.assigned(target)
    has_second_name = len(getattr(index.parents[target], "targets", ())) > 1
    if has_second_name and not isinstance(value, ast.Constant):
        return False
    match value:
        case ast.Constant(value=int() | float()) | ast.List(elts=[]) | ast.Call(func=ast.Name(id="list"), args=[]):
            return True
        case ast.Call():
            return index.qualified(value.func) in ("torch.zeros", "torch.tensor")
    return False


def _is_only_read(index: Index, mention: ast.AST) -> bool:
    """Whether the list is only printed or turned into a number."""
    parent = index.parents[mention]
    if isinstance(parent, ast.Attribute) or (isinstance(parent, ast.Subscript) and binds(parent)):
        return False
    statement = index.syntax.statement(mention)
    calls = [call for call in calls_in(statement) if index.syntax.is_within(mention, call)]
    is_formatted = any(isinstance(node, ast.FormattedValue) for node in index.syntax.ancestors(mention))
    is_counted = bool(calls) and called_name(calls[-1]) == "len"
    if is_counted and not isinstance(statement, ast.Expr | ast.Assign):
        return False  # Its length may end the loop.
    return (is_formatted or bool(calls)) and all(is_inert(index, call) for call in calls)


def _is_window(index: Index, starts: list[ast.AST], loop: Loop) -> bool:
    """Whether an outer loop starts the holder anew after a few passes."""
    if isinstance(loop, ast.While) or not any(index.syntax.loop_of(start) for start in starts):
        return False
    return any(length <= LONGEST_WINDOW for length in lengths(index, loop.iter))


def _reaches_backward(index: Index, holder: ast.expr, loop: Loop) -> bool:
    statements = list(statements_in(index.syntax.scope(loop)))
    name = dotted(holder).rpartition(".")[2]
    for call in (*index.method_calls("backward"), *index.method_calls("grad")):
        computation = nodes_in([call, *feeding(statements, call)])
        if any(last_name(node) == name and not binds(node) for node in computation):
            return True
    return False
