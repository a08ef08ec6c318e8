"""Finds the earlier code from which a value is computed.

    x = encode(batch)        # feeds the loss
    print(x.shape)           # does not
    losses.append(head(x))   # feeds it, by adding to `losses`
    sum(losses).backward()

A name here is a variable, or a path from one, such as `self.cells[0].h`. Aliases and calls are not followed.
"""

import ast
from collections.abc import Container, Iterable, Mapping
from types import UnionType
from typing import NamedTuple, TypeVar

from .syntax import Assignment, dotted, nodes_in

Step = TypeVar("Step")
# The methods by which a list or a dict gets members.
GROWING = ("append", "extend", "insert", "setdefault")


class Flow(NamedTuple):
    """What a piece of code does with names."""

    reads: tuple[str, ...]
    sets: frozenset[str]  # these get a new value, as in `x = f()`
    updates: frozenset[str] = frozenset()  # these keep a part of the old one: `x += 1`, `x[i] = 1`, `x.append(1)`


def flow_of(*code: ast.AST) -> Flow:
    updates = set()
    for node in nodes_in(code):
        match node:
            case ast.AugAssign():
                updates.add(_name(node.target))
            case ast.Assign():
                updates.update(set(_names(ast.Store, *node.targets)).intersection(_names(ast.Load, node.value)))
            case ast.Subscript(ctx=ast.Store()):
                updates.add(_name(node.value))
            case ast.Attribute() if node.attr in GROWING:
                updates.add(_name(node.value))
    return Flow(_names(ast.Load, *code), frozenset(_names(ast.Store, *code)), frozenset(updates))


def backward_slice(
    flows: Mapping[Step, Flow], wanted: Iterable[str], always: Container[Step] = (), current: Container[Step] = ()
) -> list[Step]:
    """The steps that have to run again to compute the wanted names. Steps are given and returned in running order.

    Those in `always` are taken in any case. Those in `current` still have the right results, so one is taken only if
    a later step updates its result: `total += x` cannot run again without `total = 0`.
    """
    needed = set(wanted)
    restarted: set[str] = set()
    taken = []
    for step, (reads, sets, updates) in reversed(list(flows.items())):
        sought = restarted if step in current else needed
        if step in always or sought & (sets | updates):
            taken.append(step)
            needed = (needed - sets).union(updates, reads)
            restarted = (restarted - sets) | updates
    return taken[::-1]


def feeding(statements: Iterable[ast.stmt], result: ast.AST, kinds: UnionType = Assignment) -> list[ast.stmt]:
    """The statements of these kinds from which a later result may be computed. Of a `for`, only the header counts.

    They may stand in different branches, so none is taken to hide an earlier one.
    """
    flows = {}
    for statement in statements:
        if isinstance(statement, kinds):
            reads, sets, updates = own_flow(statement)
            flows[statement] = Flow(reads, frozenset(), sets | updates)
    reads, _, updates = flow_of(result)
    return backward_slice(flows, (*reads, *updates))


def own_flow(statement: ast.stmt) -> Flow:
    """That of a simple statement, or of the header of a `for`."""
    if isinstance(statement, ast.For):
        return flow_of(statement.target, statement.iter)
    return flow_of(statement)


def _names(context: type[ast.expr_context], *code: ast.AST) -> tuple[str, ...]:
    """Those that the code loads, or those that it stores. A comprehension's own variables do not count as stored."""
    nodes = list(nodes_in(code))
    own = set(nodes_in(node.target for node in nodes if isinstance(node, ast.comprehension)))
    mentions = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and node not in own)
    return tuple(dict.fromkeys(_name(node) for node in mentions if isinstance(node.ctx, context) and _is_path(node)))


def _is_path(node: ast.expr) -> bool:
    """True of `cells[0].h`, and not of `f(x).sum`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return isinstance(node, ast.Name)


def _name(node: ast.expr) -> str:
    return dotted(node) or ast.unparse(node)
