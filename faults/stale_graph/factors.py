"""Finds a value that one loss trains and another only uses as a weight, as a policy loss uses the advantage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ...probe import places
from ...probe.protocol import Place, Site
from ...probe.torch_api import Node, kind_of_node
from ...probe.tracing.fault_log import FaultLog, extend
from ...probe.tracing.history import History, Mark, before, sites
from ...probe.tracing.ledger import Contribution
from .cuts import constant_key
from .rule import SPENT
from .staleness import Staleness
from .totals import LINEAR

MOST_PRODUCTS = 4
RESHAPING = ("StackBackward", "CatBackward", "ViewBackward", "SqueezeBackward", "UnsqueezeBackward")


@dataclass(frozen=True)
class Factor:
    """One side of a product in which a loss is linear."""

    contribution: Contribution
    mark: Mark
    leaves: int
    reads: list[Site]
    own: set[Mark]  # the nodes that are behind this side alone
    other: set[Mark]  # and behind the other side alone

    def is_all_that_is_shared(self, visited: set[Mark]) -> bool:
        return not self.own.isdisjoint(visited) and self.other.isdisjoint(visited)


class Factors:
    def __init__(self, history: History, faults: FaultLog, is_cutting: bool) -> None:
        self.history, self.faults, self.is_cutting = history, faults, is_cutting
        self.previous: list[Factor] = []
        # The expressions that pass such a weight on, by each place behind it at which a graph may be found spent.
        self.reads: dict[Place | None, list[Site]] = {}

    def note(self, found: Staleness, contribution: Contribution) -> None:
        """Either of the two losses may come first."""
        shared = {mark for mark in found.marks.values() if self._is_shared(mark)}
        products = islice(_products(found), MOST_PRODUCTS)
        factors = [factor for product in products for factor in _factors(found, product, contribution)]
        for factor in (*self.previous, *factors):
            if factor.is_all_that_is_shared(shared):
                self._doubt(factor)
        self.previous = factors

    def _is_shared(self, mark: Mark) -> bool:
        """Whether an earlier backward of this same round ran the node."""
        if mark.visit is None or mark.outdated is not None:
            return False
        return not self.history.has_run_since(mark.operation, mark.visit)

    def _doubt(self, factor: Factor) -> None:
        backward, made = factor.contribution.backward, factor.mark.operation
        value = f"the value made at {places.describe(made.frames)}"
        if self.is_cutting:
            reason, rival = f"both losses may be meant to train {value}", "snapshot"
        else:
            reason, rival = f"one loss trains {value}, and the other may use it only as a constant weight", "cut"
        constant = constant_key(backward, made)
        factor.contribution.objections.append((factor.leaves, lambda _: self.faults.doubt(reason, rival, constant)))
        for mark in factor.own:
            self.reads[places.innermost(mark.operation.frames)] = factor.reads

    def finish(self) -> None:
        for fault in self.faults.record["faults"]:
            made = next(iter(fault["stacks"].get("made", ())), None)
            if made in self.reads and fault["kind"] == SPENT and not fault["facts"].get("carried"):
                extend(fault, "discarded", self.reads[made])


def _products(found: Staleness) -> Iterator[Node]:
    """The products of two computed values that reach the loss through linear operations only."""
    pending, seen = list(found.graph.roots), set(found.graph.roots)
    while pending:
        node = pending.pop()
        kind, children = kind_of_node(node), found.graph.children[node]
        if kind.startswith("MulBackward") and len(children) == 2:
            if all(child in found.marks for child in children):
                yield node
        elif kind.startswith((*LINEAR, *RESHAPING)):
            further = [child for child in children if child not in seen]
            seen.update(further)
            pending += further


def _factors(found: Staleness, product: Node, contribution: Contribution) -> Iterator[Factor]:
    left, right = found.graph.children[product]
    behind = {left: _marks_behind(found, left), right: _marks_behind(found, right)}
    for side, opposite in ((left, right), (right, left)):
        own, other = behind[side] - behind[opposite], behind[opposite] - behind[side]
        if own and other:
            mark = found.marks[side]
            reads = sites(before(mark.reads, found.marks[product].operation.clock, most=1))
            yield Factor(contribution, mark, found.reach[side], reads, own, other)


def _marks_behind(found: Staleness, top: Node) -> set[Mark]:
    behind = {top}
    for node in reversed(found.graph.nodes):
        if node in behind:
            behind.update(found.graph.children[node])
    return {found.marks[node] for node in behind if node in found.marks}
