"""Whether a statement runs, how often, and in which mode."""

import ast
from collections.abc import Iterator
from types import UnionType
from typing import NamedTuple

from ...probe.torch_facts import GRAD_SWITCHES
from ...source.text import SourceFile
from ..flow.graph import Moment
from ..index import Index, index_of
from ..syntax import Function, Loop, called_name, walk_scope, words_in

# Contexts that neither expect an error nor touch a gradient.
PLAIN_CONTEXTS = GRAD_SWITCHES | {"autocast", "enable_grad", "record_function", "open", "tqdm", "trange"}
Jump = ast.Break | ast.Continue | ast.Return | ast.Yield | ast.YieldFrom


def conditions(index: Index, node: ast.AST, loop: ast.AST) -> list[ast.AST]:
    """What lies between a node and its loop, and may keep it from running."""
    found = []
    for ancestor in index.syntax.around(node):
        if ancestor is loop:
            break
        if isinstance(ancestor, ast.If | ast.IfExp):
            found.append(ancestor.test)
        elif isinstance(ancestor, ast.BoolOp | ast.Match | ast.Try | Loop):
            found.append(ancestor)
    return found


class LoopAround(NamedTuple):
    file: SourceFile
    loop: Loop
    frames: list[Moment]  # From the place itself to the statement in the loop that leads to it.


def innermost_loop(place: Moment) -> LoopAround | None:
    """The nearest loop around a place, or around one of the calls that led to it."""
    frames = place.stack()
    for depth, frame in enumerate(frames, 1):
        if loop := index_of(frame.file).syntax.loop_of(frame.node):
            return LoopAround(frame.file, loop, frames[:depth])
    return None


def runs_on_each_pass(place: Moment) -> bool:
    found = innermost_loop(place)
    if found is None or has_jump(found.loop, ast.Continue):
        return False
    *helpers, statement = found.frames
    return not guards(helpers) and not conditions(index_of(found.file), statement.node, found.loop)


def guards(frames: list[Moment]) -> set[ast.AST]:
    """What may keep these from running: the branches and loops around each, and the jumps before it."""
    found: set[ast.AST] = set()
    for frame in frames:
        index = index_of(frame.file)
        scope = index.syntax.scope(frame.node)
        found.update(conditions(index, frame.node, scope))
        earlier = (each for each in index.syntax.leading_to(frame.node) if not isinstance(each, Function))
        found.update(filter(has_jump, earlier))
    return found


def has_word(place: Moment, *words: str) -> bool:
    """Whether one of the words is in the place's file, or in that of any call which led to it."""
    return any(index_of(frame.file).has_word(*words) for frame in place.stack())


def has_jump(node: ast.AST, kind: type | UnionType = Jump) -> bool:
    return any(isinstance(below, kind) for below in walk_scope(node))


def repeats(index: Index, loop: Loop) -> bool:
    """Whether the loop runs at least twice. One of unknown length is taken to."""
    if any(isinstance(statement, ast.Break | ast.Return | ast.Raise) for statement in loop.body):
        return False
    return isinstance(loop, ast.While) or not is_single(index, loop.iter)


def is_single(index: Index, iterable: ast.expr) -> bool:
    """Whether the source shows that the iterable may have fewer than two members, as `range(1)` has."""
    return any(length < 2 for length in lengths(index, iterable))


def lengths(index: Index, iterable: ast.expr, outer: tuple[ast.AST, ...] = ()) -> Iterator[int]:
    """The lengths that the source states for an iterable: 3 for `range(3)` or `enumerate([a, b, c])`."""
    for origin in index.origins(iterable).difference(outer):
        match origin:
            case ast.List(elts=members) | ast.Tuple(elts=members):
                # An empty list is there to be filled.
                if members and not any(isinstance(member, ast.Starred) for member in members):
                    yield len(members)
            case ast.Call(func=ast.Name(id="range"), args=[stop]):
                yield from _integers(index, stop)
            case ast.Call(func=ast.Name(id="range"), args=[ast.Constant(value=int(start)), stop]):
                yield from (value - start for value in _integers(index, stop))
            case ast.Call(func=ast.Name(id="enumerate" | "zip" | "reversed" | "tqdm"), args=[first, *_]):
                yield from lengths(index, first, (*outer, origin))


def _integers(index: Index, node: ast.expr) -> Iterator[int]:
    for origin in index.origins(node):
        if isinstance(origin, ast.Constant) and isinstance(origin.value, int):
            yield origin.value


def is_plain_with(statement: ast.AST) -> bool:
    if not isinstance(statement, ast.With):
        return False
    return all(called_name(item.context_expr) in PLAIN_CONTEXTS for item in statement.items)


def may_expect_error(index: Index, node: ast.AST) -> bool:
    for ancestor in index.syntax.ancestors(node):
        if isinstance(ancestor, ast.Try) and ancestor.handlers:
            return True
        if isinstance(ancestor, ast.With) and not is_plain_with(ancestor):
            return True
    return False


def may_be_unrecorded(index: Index, node: ast.AST) -> bool:
    """Whether a `with` or a decorator around the node may have switched gradients off."""
    for block, context in index.syntax.contexts(node):
        is_unknown = isinstance(block, ast.With) and not is_plain_with(block)
        if is_unknown or words_in(context) & GRAD_SWITCHES:
            return True
    return False
