"""Finds a value that one loss trains and another only uses as a weight, as a policy loss uses the advantage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ...probe import places
from ...probe.log.history import History, Mark, Operation, before, sites
from ...probe.log.ledger import Contribution
from ...probe.log.staleness import Staleness
from ...probe.protocol import Place, RecordedSite
from ...probe.torch_api import Node
from ...probe.tracing.fault_log import FaultLog, extend
from .cuts import constant_key
from .linearity import products
from .rule import SPENT

MOST_PRODUCTS = 4
MOST_BACKWARDS = 16  # of one call, that are looked at


@dataclass(frozen=True)
class Suspect:
    """One side of a product in which a loss is linear."""

    contribution: Contribution
    made: Operation
    leaves: int
    opposite_leaves: int
    reads: list[RecordedSite]  # the expressions that pass it into the product

    @property
    def trains_both_sides(self) -> bool:
        """Where either side's gradient is discarded, the program has already said what the constant is."""
        consumed = self.contribution.consumed
        return bool(consumed & self.leaves) and bool(consumed & self.opposite_leaves)


@dataclass(frozen=True)
class Factor:
    suspect: Suspect
    own: set[Mark]  # the nodes that are behind this side alone
    opposite: set[Mark]  # and behind the other side alone

    def is_all_that_is_shared(self, shared: set[Mark]) -> bool:
        return not self.own.isdisjoint(shared) and self.opposite.isdisjoint(shared)


class Factors:
    def __init__(self, history: History, faults: FaultLog, is_cutting: bool) -> None:
        self.history, self.faults, self.is_cutting = history, faults, is_cutting
        self.counts: Counter[places.Frames] = Counter()
        self.previous: list[Factor] = []
        self.suspects: list[Suspect] = []
        # The expressions that pass such a weight on, by each place behind it at which a graph may be found spent.
        self.reads: dict[Place | None, list[RecordedSite]] = {}

    def note(self, found: Staleness, contribution: Contribution, roots: Any) -> None:
        """Either of the two losses may come first."""
        shared = {mark for mark in found.marks.values() if self._is_shared(mark)}
        self.counts[contribution.backward.frames] += 1
        most = MOST_PRODUCTS if self.counts[contribution.backward.frames] <= MOST_BACKWARDS else 0
        weighting = islice(products(found.graph, roots), most)
        factors = [factor for product in weighting for factor in _factors(found, product, contribution)]
        for factor in (*self.previous, *factors):
            if factor.is_all_that_is_shared(shared):
                self._suspect(factor)
        self.previous = factors

    def _is_shared(self, mark: Mark) -> bool:
        """Whether an earlier backward of this same round ran the node."""
        if mark.visit is None or mark.outdated is not None:
            return False
        return not self.history.has_run_since(mark.operation, mark.visit)

    def _suspect(self, factor: Factor) -> None:
        self.suspects.append(factor.suspect)
        for mark in factor.own:
            self.reads[places.innermost(mark.operation.frames)] = factor.suspect.reads

    def _doubt(self, suspect: Suspect) -> None:
        value = f"the value made at {places.describe(suspect.made.frames)}"
        constant = constant_key(suspect.contribution.backward, suspect.made)
        if self.is_cutting:
            self.faults.doubt(f"both losses may be meant to train {value}", "snapshot", constant)
        else:
            reason = f"one loss trains {value}, and the other may use it only as a constant weight"
            self.faults.doubt(reason, "cut", constant)

    def finish(self) -> None:
        for suspect in self.suspects:
            if suspect.trains_both_sides:
                self._doubt(suspect)
        for fault in self.faults.record["faults"]:
            made = next(iter(fault["stacks"].get("made", ())), None)
            if made in self.reads and fault["kind"] == SPENT and not fault["facts"].get("carried"):
                extend(fault, "discarded", self.reads[made])


def _factors(found: Staleness, product: Node, contribution: Contribution) -> Iterator[Factor]:
    left, right = (_operand(found, product, child) for child in found.graph.children[product])
    behind = {left: _marks_behind(found, left), right: _marks_behind(found, right)}
    for side, opposite in ((left, right), (right, left)):
        own = behind[side] - behind[opposite]
        others = behind[opposite] - behind[side]
        if own and others and _is_computed(found, side) and _is_computed(found, opposite):
            mark = found.marks[side]
            reads = sites(before(mark.reads, found.marks[product].operation.clock, most=1))
            suspect = Suspect(contribution, mark.operation, found.reach[side], found.reach[opposite], reads)
            yield Factor(suspect, own, others)


def _operand(found: Staleness, product: Node, node: Node) -> Node:
    """What the program gave the operation. `einsum` and `matmul` reshape that first."""
    operation = found.marks[product].operation
    while node in found.marks and found.marks[node].operation is operation and len(found.graph.children[node]) == 1:
        [node] = found.graph.children[node]
    return node


def _is_computed(found: Staleness, node: Node) -> bool:
    """False for a weight and for a view of one: a layer's product weights nothing."""
    while node in found.marks and found.marks[node].operation.is_view:
        node = found.graph.children[node][0]
    return node in found.marks


def _marks_behind(found: Staleness, top: Node) -> set[Mark]:
    return {found.marks[node] for node in found.behind(top) if node in found.marks}
