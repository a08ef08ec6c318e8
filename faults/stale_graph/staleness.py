"""Finds the part of a backward's graph that is left over from before an earlier backward or step."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ...probe import torch_api
from ...probe.recording.graph import Graph, is_leaf
from ...probe.torch_api import Node
from ...probe.tracing.history import Mark, Operation, mark_of
from ...probe.tracing.ledger import Ledger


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
        self.graph, self.counts = graph, counts
        self.marks: dict[Node, Mark] = {}
        self.reach = Masks()  # the leaves behind a node
        self.old = Masks()  # those behind it that were stepped after it, or a node behind it, was made
        self.cause: dict[Node, Operation] = {}  # for a stale node: the backward or step that made it so
        self.leads_to_dead: set[Node] = set()
        self.any_freed = False
        steps = ledger.steps()
        for node in graph.nodes:
            if is_leaf(node):
                self.reach[node] = ledger.bit(node.variable)
            else:
                self._visit(node, steps)

    def _visit(self, node: Node, steps: list[tuple[Operation, int]]) -> None:
        mark = self.marks[node] = mark_of(node) or Mark(Operation("unseen", ()))
        children, clock = self.graph.children[node], mark.operation.clock
        reach = self.reach[node] = union(self.reach, children)
        own_old = 0
        # A view of a parameter follows the parameter, however old the view is.
        for step, leaves in [] if mark.operation.is_view else steps:
            if step.clock > clock and leaves & reach:
                mark.outdated, own_old = mark.outdated or step, own_old | leaves & reach
        self.old[node] = own_old | union(self.old, children)
        death = mark.freed or mark.outdated
        causes = [self.cause[child] for child in children if child in self.cause and self.cause[child].clock > clock]
        if death and self.counts(mark) and torch_api.holds_saved_tensors(node):
            causes.append(death)
            self.any_freed = self.any_freed or mark.freed is not None
        if causes:
            self.cause[node] = max(causes, key=lambda cause: cause.clock)
        if causes or any(child in self.leads_to_dead for child in children):
            self.leads_to_dead.add(node)

    def frontier(self) -> list[tuple[Node | None, Node]]:
        """Edges from a fresh node, or from the backward itself, to a stale node, in the order they were made."""
        edges: list[tuple[Node | None, Node]] = []
        pending, seen = list(self.graph.roots), set(self.graph.roots)
        while pending:
            node = pending.pop()
            for child in [] if node in self.cause else self.graph.children[node]:
                if child in self.cause:
                    edges.append((node, child))
                elif child in self.leads_to_dead and child not in seen:
                    seen.add(child)
                    pending.append(child)
        edges.sort(key=lambda edge: self.marks[edge[0]].operation.clock)
        return edges + [(None, root) for root in self.graph.roots if root in self.cause]

    def reused_weights(self) -> int:
        """Leaves that enter the same kind of operation both before and after their last step."""
        uses: dict[tuple[str, bool], int] = {}
        direct: dict[Node, int] = {}
        for node in self.graph.nodes:
            if is_leaf(node):
                direct[node] = self.reach[node]
                continue
            mark, leaves = self.marks[node], union(direct, self.graph.children[node])
            direct[node] = leaves if mark.operation.is_view else 0
            if not mark.operation.is_view:
                for is_old, part in ((True, leaves & self.old[node]), (False, leaves & ~self.old[node])):
                    uses[mark.operation.name, is_old] = uses.get((mark.operation.name, is_old), 0) | part
        both = 0
        for (name, is_old), leaves in uses.items():
            both |= leaves & uses.get((name, not is_old), 0)
        return both


def union(masks: dict[Node, int], nodes: Iterable[Node]) -> int:
    total = 0
    for node in nodes:
        total |= masks[node]
    return total
