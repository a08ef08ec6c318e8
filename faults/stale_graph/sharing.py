"""Two losses of one step reach the same value. Both may be meant to train it, or one may use it only as a constant.

    code = encoder(x)
    reconstruction(decoder(code)).backward()
    cross_entropy(probe(code), y).backward()    # a second task, or a probe that lacks its `detach`?

No run tells these apart. A loss that has no other way to any weight cannot be meant to leave the value alone.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...probe.log.history import Mark, Operation, before, between, sites
from ...probe.log.ledger import Contribution, Ledger
from ...probe.log.staleness import Staleness, union
from ...probe.protocol import Fault
from ...probe.tracing.fault_log import FaultLog, extend
from .carrying import as_constant
from .rule import CONSTANT_AT_FIRST, CONSTANT_LATER


@dataclass(frozen=True)
class Shared:
    fault: Fault
    earlier: Operation | None
    later: Contribution
    values: dict[Mark, int]  # where the later loss meets the earlier one's graph, each with the clock of that use
    leaves: int  # behind the values
    other_leaves: int  # that the later loss reaches without them


class Sharing:
    def __init__(self, faults: FaultLog, ledger: Ledger) -> None:
        self.faults = faults
        self.ledger = ledger
        self.found: dict[object, Shared] = {}  # by the call of the later backward

    def note(self, fault: Fault, found: Staleness, later: Contribution) -> None:
        """`found` is what the reading leaves of the later backward's graph."""
        if later.backward.frames in self.found:
            return
        uses = {}
        for parent, mark in found.marks.items():
            for child in found.graph.children[parent] if not _has_had_a_backward(mark) else ():
                if child in found.leads_to_dead and _has_had_a_backward(found.marks[child]):
                    uses[child] = mark.operation.clock
        if uses:
            rest = Staleness(found.graph.without(uses), self.ledger)
            values = {found.marks[node]: clock for node, clock in uses.items()}
            reaches = union(found.reach, uses), union(rest.reach, rest.graph.roots)
            self.found[later.backward.frames] = Shared(fault, next(iter(values)).last_visit, later, values, *reaches)

    def finish(self) -> None:
        stepped = {each.backward: each for each in self.ledger.contributions if each.first_step}
        for shared in self.found.values():
            later = shared.later
            earlier = shared.earlier and stepped.get(shared.earlier)
            if earlier is None or later.first_step is None or not shared.leaves & earlier.consumed & later.consumed:
                continue
            if shared.other_leaves & later.consumed:
                for value, clock in shared.values.items():
                    self.faults.suggest(CONSTANT_LATER, *as_constant(later.backward, value.operation))
                    extend(shared.fault, "discarded", sites(before(value.reads, clock, most=1)))
            if earlier.consumed & ~shared.leaves:
                for value in shared.values:
                    self.faults.suggest(CONSTANT_AT_FIRST, *as_constant(earlier.backward, value.operation))
                    reads = between(value.reads, value.operation.clock, earlier.backward.clock)
                    extend(shared.fault, "discarded", sites(reads[::-1]))


def _has_had_a_backward(mark: Mark) -> bool:
    """An `autograd.grad` is a part of the loss that it serves, as in a gradient penalty."""
    return mark.last_visit is not None and mark.last_visit.name == "backward"
