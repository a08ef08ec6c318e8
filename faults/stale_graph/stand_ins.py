"""Tells a carried prediction from carried state.

After `value = next_value`, an old result stands where the first step had a fresh evaluation of the
same weights, and trained it. A detach would leave that side of every later loss untrained.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from ...probe.log.history import Operation
from ...probe.log.staleness import Staleness
from ...probe.places import Frames
from ...probe.torch_api import Node


class StandIns:
    def __init__(self) -> None:
        # By the call of backward: what it last ran, by the operation's name and the leaves behind it.
        self.evaluations: dict[Frames, dict[tuple[str, int], list[Operation]]] = {}
        self.examined: set[Frames] = set()  # calls of backward that are past their first cut

    def among(self, cut: Collection[Node], found: Staleness, rest: Staleness, backward: Operation) -> list[Node]:
        """Is told of every backward. `rest` is what the cut leaves of the graph that was `found`."""
        if backward.frames in self.examined:
            return []
        earlier = self.evaluations.pop(backward.frames, {})
        if not cut:
            self.evaluations[backward.frames] = _evaluations(found)
            return []

        self.examined.add(backward.frames)
        current = {mark.operation.frames for mark in found.marks.values()}
        stand_ins = []
        for node in cut:
            made = found.marks[node].operation
            alike = earlier.get((made.name, found.reach[node]), [])
            is_replacement = any(operation.frames not in current for operation in alike)
            if is_replacement and not _feeds_itself(node, found, rest):
                stand_ins.append(node)
        return stand_ins


def _evaluations(found: Staleness) -> dict[tuple[str, int], list[Operation]]:
    evaluations = defaultdict(list)
    for node, mark in found.marks.items():
        evaluations[mark.operation.name, found.reach[node]].append(mark.operation)
    return evaluations


def _feeds_itself(old: Node, found: Staleness, rest: Staleness) -> bool:
    """Whether the line that made the value computes the next one from it, as for recurrent state."""
    made = found.marks[old].operation.frames
    successors = [node for node, mark in rest.marks.items() if mark.operation.frames == made]
    return old in found.behind(*successors)
