"""Tells a total or a collection that the program forgot to empty from state that it means to carry over."""

from __future__ import annotations

from collections import Counter

from ...probe.log.staleness import Staleness
from ...probe.torch_api import Node, kind_of_node

SUMS = ("AddBackward", "SubBackward")
JOINS = ("CatBackward", "StackBackward")
ADDING = (*SUMS, *JOINS, "CopySlices", "IndexAddBackward", "IndexPutBackward", "ScatterAddBackward", "Addc", "Addmm")
# What a total may go through between two additions, and still be a total.
KEEPING = (*ADDING, "DivBackward", "CloneBackward", "ToCopyBackward")
LINEAR = (*SUMS, "MulBackward", "DivBackward", "NegBackward", "SumBackward", "MeanBackward", "ToCopyBackward")

# From a parent to a child. A root has no parent.
Edge = tuple["Node | None", Node]


def unemptied(found: Staleness, rest: Staleness, cut: list[Edge]) -> Node | None:
    """An old value that the loss pools with this step's. `rest` is what the cut leaves of the graph."""
    readers = Counter(child for _, child in set(cut))
    for parent, child in cut:
        # A baseline is added to as well, but only with values of earlier steps.
        adds_this_step = parent is not None and bool(rest.reach[parent])
        if adds_this_step and readers[child] == 1 and _only_accumulates(found, parent, child):
            return child
    return _pooled_in_a_term(found, set(readers))


def _only_accumulates(found: Staleness, addition: Node, old: Node) -> bool:
    """Whether the old value is the last result of this same addition. State also decays, or feeds a model."""
    if not kind_of_node(addition).startswith(ADDING):
        return False
    pending = [old]
    seen = {old}
    while pending:
        node = pending.pop()
        if node in found.marks and kind_of_node(node).startswith(KEEPING):
            if found.marks[node].operation.frames == found.marks[addition].operation.frames:
                return True
            further = set(found.graph.children[node]) - seen
            seen |= further
            pending += further
    return False


def _pooled_in_a_term(found: Staleness, cut: set[Node]) -> Node | None:
    """An old loss under a function of the sum of losses, or old entries in a collection that is joined."""
    # Each node, and whether the loss is linear in it.
    pending = [(root, True) for root in found.graph.roots]
    seen = set(pending)
    while pending:
        node, is_linear = pending.pop()
        if node in cut or node not in found.leads_to_dead:
            continue
        children = found.graph.children[node]
        kind = kind_of_node(node)
        is_join = kind.startswith(JOINS)
        # Inside a term, a difference compares with the old value, as with a baseline.
        sums = SUMS if is_linear else "AddBackward"
        is_sum = kind.startswith(sums) and found.marks[node].operation.is_scalar

        for child in cut.intersection(children):
            grows = found.marks[child].operation.is_scalar or kind_of_node(child).startswith(JOINS)
            if (is_sum and not is_linear) or (is_join and grows):
                return child

        # Any other branching combines the value with something else, as a model does with its state.
        if len(children) == 1 or is_sum or is_join:
            stays_linear = is_linear and kind.startswith(LINEAR)
            further = {(child, stays_linear) for child in children} - seen
            seen |= further
            pending += further
    return None
