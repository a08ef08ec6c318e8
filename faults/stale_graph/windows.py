"""Tells a memory bank from a list that was never cleared. In both, one value is cut at several steps.

A bank slides: it drops an old value while it keeps a later one. Only then is a detach known to be what was meant.
"""

from __future__ import annotations

from ...probe.log.history import Operation
from ...probe.places import Frames
from ...probe.tracing.fault_log import FaultLog


class Windows:
    def __init__(self) -> None:
        self.doubts: dict[Frames, str] = {}  # by where the values are made
        # The clocks of the values that were last cut, by the backward and by where they are made.
        self.last_cut: dict[tuple[Frames, Frames], set[int]] = {}
        self.sliding: set[Frames] = set()

    def doubt(self, made: Frames, reason: str) -> None:
        """Holds a doubt back until it is known whether these values slide."""
        self.doubts.setdefault(made, reason)

    def note(self, backward: Operation, cut: list[Operation]) -> None:
        for frames in {operation.frames for operation in cut}:
            now = {operation.clock for operation in cut if operation.frames == frames}
            earlier = self.last_cut.get((backward.frames, frames), set())
            keeps_some = bool(earlier & now)
            if keeps_some and min(earlier) not in now:
                self.sliding.add(frames)
            self.last_cut[backward.frames, frames] = now

    def settle(self, faults: FaultLog) -> None:
        for frames, reason in self.doubts.items():
            if frames not in self.sliding:
                faults.doubt(reason, "reset")
