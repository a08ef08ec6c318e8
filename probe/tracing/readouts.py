"""Records the values that leave torch, through `.item()`, `print`, numpy or `torch.save`."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import torch

from .. import places, torch_api
from ..observer import BackwardCall, Call, Observer, Trace
from ..patches import Patches
from ..protocol import Readout
from ..recording.sketch import sketch
from .history import map_tensors, tick

READOUTS = ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__format__", "__repr__")
MOST_READOUTS = 20_000  # on one line


class Readouts(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.counts: Counter[str] = Counter()  # by line
        self.last_backward = 0  # its clock
        self.current: list[Readout] = []  # of values that were computed from the weights since then

    def install(self, patches: Patches) -> None:
        save = torch.save

        @functools.wraps(save)
        def watched(obj: Any, *args: Any, **kwargs: Any) -> Any:
            with torch_api.unobserved():
                map_tensors(functools.partial(self._read_out, places.here()), obj)
            return save(obj, *args, **kwargs)

        patches.replace(torch, "save", watched)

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
            value=sketch(tensor),
            may_be_outdated=weighted_at is not None,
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
