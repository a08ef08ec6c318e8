"""Records the values that leave torch, through `.item()`, `print`, numpy or `torch.save`."""

from __future__ import annotations

import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from .. import places, torch_api
from ..log.history import map_tensors, tick
from ..observer import BackwardCall, Call, Observer, Trace
from ..patches import Patches
from ..protocol import Readout
from ..torch_facts import READOUTS

MOST_READOUTS = 20_000  # on one line
STRIDE_ASLEEP = 32  # while tracing sleeps, one in so many is sketched


class Readouts(Observer):
    is_for_judge = True

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.counts: Counter[str] = Counter()  # by line
        self.last_backward = 0  # its clock
        self.current: list[Readout] = []  # of values that were computed from the weights since then
        self.lines: dict[tuple[CodeType, int], str] = {}  # by the instruction that reads
        self.is_reading = False  # `__repr__` calls `item` and `tolist`

    def install(self, patches: Patches) -> None:
        save = torch.save

        @functools.wraps(save)
        def watched(obj: Any, *args: Any, **kwargs: Any) -> Any:
            with torch_api.unobserved():
                map_tensors(functools.partial(self._read_out, places.here()), obj)
            return save(obj, *args, **kwargs)

        patches.replace(torch, "save", watched)

    def install_asleep(self, patches: Patches) -> None:
        for name in READOUTS:
            patches.replace(torch.Tensor, name, self._counting(getattr(torch.Tensor, name)))

    def _counting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Counts the calls that the mode would have seen, so that two runs line up wherever each of them slept."""

        def counting(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if self.is_reading or not self._is_the_programs():
                return method(tensor, *args, **kwargs)
            self.is_reading = True
            try:
                self._count(sys._getframe(1), tensor)
                return method(tensor, *args, **kwargs)
            finally:
                self.is_reading = False

        return counting

    def _count(self, caller: FrameType, tensor: torch.Tensor) -> None:
        """Only some are sketched. For the others, even naming the call path would take too long."""
        instruction = (caller.f_code, caller.f_lasti)
        line = self.lines.get(instruction)
        if line is None:
            frames = places.here()
            line = places.line_text(frames)
            if places.in_project(frames[:1]) and frames[0][0] is caller.f_code:
                self.lines[instruction] = line

        if not line or self.counts[line] >= MOST_READOUTS:
            return
        if self.counts[line] % STRIDE_ASLEEP == 0:
            self._read_out(places.here(), tensor)
            return
        self.counts[line] += 1
        record = self.faults.record
        record["readouts"].append(Readout(line=line, iteration=record["iterations"], value=[], may_be_outdated=False))

    def _is_the_programs(self) -> bool:
        recorder = self.trace.recorder
        if recorder.is_stepping or recorder.nested_leaves is not None:
            return False
        return torch_api.is_observed() and threading.get_ident() == self.trace.sleep.thread

    def on_call(self, call: Call) -> None:
        if call.operation.name in READOUTS and call.inputs:
            self._read_out(call.operation.frames, call.inputs[0])

    def _read_out(self, frames: places.Frames, tensor: torch.Tensor) -> None:
        line = places.line_text(frames)
        if not line or self.counts[line] >= MOST_READOUTS:
            return
        if torch_api.in_transform() or not torch_api.has_values(tensor):
            return
        self.counts[line] += 1
        weighted_at = self.history.storage(tensor).weighted_at
        readout = Readout(
            line=line,
            iteration=self.faults.record["iterations"],
            value=self.trace.recorder.sketches.of(tensor),
            may_be_outdated=weighted_at is not None or self.history.storage(tensor).is_from_gradient,
        )
        self.faults.record["readouts"].append(readout)
        if weighted_at is not None and weighted_at > self.last_backward:
            self.current.append(readout)

    def after_backward(self, backward: BackwardCall) -> None:
        self.last_backward = tick()
        self.current = []

    def finish(self) -> None:
        if self.faults.record["stopped"]:
            return
        for readout in self.current:
            # No backward follows, for which a patch could compute it again.
            readout["may_be_outdated"] = False


class GradientReadouts(Observer):
    """Steps are undone to compare a patch with a reference that lacks gradients. What is computed from them differs."""

    needs = "undo-steps"

    def after_backward(self, backward: BackwardCall) -> None:
        for leaf in self.trace.recorder.nested_leaves or ():
            if leaf.grad is not None:
                self.history.storage(leaf.grad).is_from_gradient = True

    def on_operation(self, call: Call) -> None:
        if any(self.history.storage(tensor).is_from_gradient for tensor in call.inputs):
            for result in call.results:
                self.history.storage(result).is_from_gradient = True
