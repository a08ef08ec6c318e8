"""Finds the part of a backward's graph that is left over from before an earlier backward or step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

from .. import torch_api
from ..torch_api import Node
from .graph import Graph, is_leaf, leaf_of
from .history import Mark, Operation, mark_of
from .ledger import Ledger


class Masks(dict[Node, int]):
    """Stores only the masks that are not zero. A graph can have millions of nodes."""

    def __missing__(self, node: Node) -> int:
        return 0

    def __setitem__(self, node: Node, mask: int) -> None:
        if mask:
            super().__setitem__(node, mask)


class Staleness:
    """A node is *dead* if it holds saved tensors that a backward has freed or whose weights a step has changed.

    It is *stale* if it is dead, or leads to a dead node and is older than that node's death: an LSTM's last
    state has a node that no backward ran. The edges from fresh nodes to stale ones are the *frontier*.
    """

    def __init__(self, graph: Graph, ledger: Ledger, counts: Callable[[Mark], bool] = lambda _: True) -> None:
        """Only a node whose mark `counts` can be dead."""
        self.graph = graph
        self.counts = counts
        self.marks: dict[Node, Mark] = {}
        self.reach = Masks()  # the leaves behind a node
        self.old = Masks()  # those behind it that were stepped after it, or a node behind it, was made
        self.cause: dict[Node, Operation] = {}  # for a stale node: the backward or step that made it so
        self.leads_to_dead: set[Node] = set()
        self.any_freed = False

        steps = ledger.steps()
        for node in graph.nodes:
            if is_leaf(node):
                self.reach[node] = ledger.bit(leaf_of(node))
            else:
                self._visit(node, steps)

    def _visit(self, node: Node, steps: list[tuple[Operation, int]]) -> None:
        """Runs for every node, after its children."""
        mark = mark_of(node) or Mark(Operation("unseen", ()))
        self.marks[node] = mark
        children = self.graph.children[node]
        clock = mark.operation.clock
        reach = union(self.reach, children)
        self.reach[node] = reach

        old = union(self.old, children)
        # A view of a parameter follows the parameter, however old the view is.
        if not mark.operation.is_view:
            for step, leaves in steps:
                if step.clock > clock and leaves & reach:
                    mark.outdated = mark.outdated or step
                    old |= leaves & reach
        self.old[node] = old

        causes = []
        for child in children:
            if child in self.cause and self.cause[child].clock > clock:
                causes.append(self.cause[child])
        death = mark.freed or mark.outdated
        if death and self.counts(mark) and torch_api.holds_saved_tensors(node):
            causes.append(death)
            self.any_freed = self.any_freed or mark.freed is not None
        if causes:
            self.cause[node] = max(causes, key=lambda cause: cause.clock)
        if causes or not self.leads_to_dead.isdisjoint(children):
            self.leads_to_dead.add(node)

    def frontier(self) -> list[tuple[Node | None, Node]]:
        """Edges from a fresh node, or from the backward itself, to a stale node, in the order they were made."""
        edges: list[tuple[Node | None, Node]] = []
        pending = list(self.graph.roots)
        seen = set(self.graph.roots)
        while pending:
            node = pending.pop()
            if node in self.cause:
                continue
            for child in self.graph.children[node]:
                if child in self.cause:
                    edges.append((node, child))
                elif child in self.leads_to_dead and child not in seen:
                    seen.add(child)
                    pending.append(child)
        edges.sort(key=lambda edge: self.marks[edge[0]].operation.clock)
        return edges + [(None, root) for root in self.graph.roots if root in self.cause]

    def behind(self, *tops: Node) -> set[Node]:
        """These nodes, and all that they lead to."""
        behind = set(tops)
        for node in reversed(self.graph.nodes):
            if node in behind:
                behind.update(self.graph.children[node])
        return behind

    @cached_property
    def weights_used(self) -> Masks:
        """The leaves that are each node's operands: themselves, through a view, or within the node's own operation."""
        used = Masks()
        for node, mark in self.marks.items():
            for child in self.graph.children[node]:
                if is_leaf(child):
                    used[node] |= self.reach[child]
                # A layer transposes its weight within its own operation.
                elif self.marks[child].operation.is_view or self.marks[child].operation is mark.operation:
                    used[node] |= used[child]
        return used

    def reused_weights(self) -> int:
        """Leaves that the loss uses both as they were before their last step, and as they are now."""
        old_uses = fresh_uses = 0
        direct = Masks()  # the leaves that a node is, or is a view of
        for node in self.graph.nodes:
            leaves = self.reach[node] if is_leaf(node) else union(direct, self.graph.children[node])
            if is_leaf(node) or self.marks[node].operation.is_view:
                direct[node] = leaves
            else:
                old_uses |= leaves & self.old[node]
                fresh_uses |= leaves & ~self.old[node]
        return old_uses & fresh_uses


def union(masks: dict[Node, int], nodes: Iterable[Node]) -> int:
    total = 0
    for node in nodes:
        total |= masks[node]
    return total
