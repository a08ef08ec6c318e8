"""Measures, at each backward, how many graph nodes the program keeps from earlier iterations."""

from __future__ import annotations

from ...probe import places, torch_api
from ...probe.log.history import Operation, nodes_alive
from ...probe.log.staleness import Staleness
from ...probe.protocol import GraphSize
from ...probe.tracing.fault_log import FaultLog


class Growth:
    def __init__(self, faults: FaultLog) -> None:
        self.faults = faults
        # For each call of backward: the moment and the clock of its last run, and its last clock before that moment.
        self.last: dict[places.Frames, tuple[int, int, int]] = {}

    def note(self, found: Staleness, backward: Operation) -> None:
        moment = self.faults.moment()
        last_moment, last_clock, boundary = self.last.get(backward.frames, (0, 0, 0))
        if last_moment < moment:
            boundary = last_clock
        self.last[backward.frames] = (moment, backward.clock, boundary)

        old = (node for node, mark in found.marks.items() if mark.operation.clock < boundary)
        kept = sum(map(torch_api.holds_saved_tensors, old))
        place = places.innermost(backward.frames)
        size = GraphSize(place=place, iteration=moment, kept=kept, alive=nodes_alive())
        self.faults.record["graphs"].append(size)
