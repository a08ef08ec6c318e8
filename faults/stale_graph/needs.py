"""Works out what the steps needed of a stale graph. That tells the codemods which cures can work.

Which gradients were consumed is known only when the run ends, so sets of leaves wait here until then.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ...probe import places, torch_api
from ...probe.log.history import Operation, Read, before, sites
from ...probe.log.ledger import Contribution, Ledger
from ...probe.log.staleness import Staleness, union
from ...probe.protocol import Fault, Place, RecordedSite
from ...probe.torch_api import Node
from ...probe.tracing.fault_log import extend
from ...probe.vocabulary import Fact

MOST_BRANCHES = 2000  # of one backward
MOST_READS = 16  # on the way into one operation


class Branch(NamedTuple):
    """An edge towards a dead node, behind which lie fewer leaves than behind its parent."""

    parent_leaves: int
    child_leaves: int
    user: Operation
    visit: Operation | None  # an earlier backward that ran this edge too
    reads: list[Read]  # those that passed the child on, latest first
    operands: dict[Place, int]  # the leaves behind what each expression passed on to this user


class Need(NamedTuple):
    """A fact that holds if a step consumes what the backward gave to one of the leaves."""

    fault: Fault
    fact: Fact
    contribution: Contribution
    leaves: int


class Needs:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.needs: list[Need] = []
        self.branches: list[tuple[Fault, Contribution, list[Branch]]] = []

    def note(
        self, fault: Fault, stale: list[Node], found: Staleness, rest: Staleness, contribution: Contribution
    ) -> None:
        """`stale` are the fault's nodes, and `rest` is what the reading leaves of the graph."""
        for node in stale:
            self.needs.append(Need(fault, "trains", contribution, rest.reach[node]))
        spender = found.marks[stale[0]].visit
        behind = found.reach[stale[0]]
        fault["facts"]["is_owned"] = self.ledger.has_optimizer(behind)
        for earlier in self.ledger.contributions:
            if earlier.backward is spender:
                self.needs.append(Need(fault, "has_trained", earlier, behind))
                fault["facts"]["is_wasted"] = self.ledger.has_discarded(earlier, behind)

        # These concern the whole backward, as `retain_graph` and `inputs` do.
        saving = list(filter(torch_api.holds_saved_tensors, rest.marks))
        freed = [node for node in saving if rest.marks[node].freed]
        overwritten = [node for node in saving if rest.old[node] and rest.old[node] & rest.weights_used[node]]
        self.needs.append(Need(fault, "needs_freed", contribution, union(rest.reach, freed)))
        self.needs.append(Need(fault, "needs_weights", contribution, union(rest.reach, overwritten)))

        current = {rest.marks[node].operation.frames for node in freed if not rest.old[node]}
        for frames in islice(current, MOST_BRANCHES):
            resolved = places.resolve(frames)
            extend(fault, "freed", [RecordedSite(place=place, layout="tensor") for place in resolved])
        branches = list(islice(_branches(found, rest), MOST_BRANCHES))
        self.branches.append((fault, contribution, branches))

    def finish(self) -> None:
        for fault, fact, contribution, leaves in self.needs:
            # Of several values that one line makes, one that trains nothing is enough for a detach.
            holds = bool(leaves & contribution.consumed)
            fault["facts"][fact] = holds and fault["facts"].get(fact, True)

        consumed_from = {each.backward: each.consumed for each in self.ledger.contributions}
        for fault, contribution, branches in self.branches:
            consumed = contribution.consumed
            for branch in branches:
                # A detach on an edge that two losses share would cut the earlier one too.
                if branch.visit and branch.child_leaves & consumed_from.get(branch.visit, 0):
                    continue
                if branch.parent_leaves & consumed and not branch.child_leaves & consumed:
                    # One line may also pass on an operand that trains, as with a list of all agents' actions.
                    reads = [read for read in branch.reads if not branch.operands[read.place] & consumed]
                    extend(fault, "discarded", sites(reads[:4]))
                    extend(fault, "entries", sites(_entry(reads, branch.user, contribution.backward)))


def _branches(found: Staleness, rest: Staleness) -> Iterator[Branch]:
    for parent in reversed(rest.graph.nodes):
        children = [child for child in found.graph.children[parent] if child in found.marks]
        towards_dead = [child for child in children if child in found.leads_to_dead]
        narrower = [child for child in towards_dead if rest.reach[child] != rest.reach[parent]]
        if not narrower:
            continue

        user, visit = found.marks[parent].operation, found.marks[parent].visit
        reads = {child: before(found.marks[child].reads, user.clock, most=MOST_READS) for child in children}
        operands: dict[Place, int] = defaultdict(int)
        for child in children:
            for read in reads[child]:
                operands[read.place] |= rest.reach[child]
        for child in narrower:
            yield Branch(rest.reach[parent], rest.reach[child], user, visit, reads[child], operands)


def _entry(reads: list[Read], user: Operation, backward: Operation) -> list[Read]:
    """The read by which the value enters the code that computes this loss.

    Further in, as in a model's `forward`, the same line serves other losses too.
    """
    around_backward = set(places.resolve(backward.frames))
    own_calls = [call for call in places.resolve(user.frames) if call not in around_backward]
    for call in reversed(own_calls):
        for read in reads:
            if _is_within(read.place, call):
                return [read]
    return reads[:1]


def _is_within(inner: Place, outer: Place) -> bool:
    if inner[0] != outer[0]:
        return False
    if outer[2] < 0:
        return inner[1] == outer[1]
    return outer[1:3] <= inner[1:3] and inner[3:] <= outer[3:]
