"""Samples the tensors that the program's expressions and variables name, to show what aliases see of a write.

A patch that cuts an alias changes nothing else until the alias is used, which may be long after a run is stopped.
"""

from __future__ import annotations

import linecache

import torch

from .. import places, torch_api
from ..observer import BackwardCall, Observer, Trace
from ..protocol import Place, Sample
from ..recording import holders


class Aliases(Observer):
    needs = "sample-aliases"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.sampled: set[tuple[Place, int]] = set()
        self.held: dict[str, torch.Tensor] = {}  # at the last step

    def read(self, place: Place, tensors: list[torch.Tensor]) -> None:
        """Takes an expression's first value in each iteration."""
        moment = self.faults.moment()
        if (place, moment) in self.sampled:
            return
        self.sampled.add((place, moment))

        path, number, column, end_number, end_column = place
        line = linecache.getline(path, number)
        end = end_column if end_number == number else None
        # Columns count bytes.
        expression = line.encode()[column:end].decode(errors="replace")
        label = f"`{expression.strip()}` in `{line.strip()}`"
        for index, tensor in enumerate(tensors):
            self._sample(f"{label}\n{moment} {column} {index}", tensor)

    def after_backward(self, backward: BackwardCall) -> None:
        """Takes the tensors that outlive an iteration, such as a moving average in a dictionary."""
        earlier = self.held
        self.held = {}
        for frame in places.user_frames():
            self.held.update(route[-1] for route in holders.routes(frame))

        for expression, tensor in self.held.items():
            is_lasting = earlier.get(expression) is tensor
            self._sample(f"`{expression}`\n{self.faults.moment()}", tensor, is_lasting)

    def _sample(self, name: str, tensor: torch.Tensor, writes_count: bool = True) -> None:
        if torch_api.in_transform() or not torch_api.has_values(tensor):
            return
        is_written = writes_count and bool(self.history.storage(tensor).writes)
        sample = Sample(value=self.trace.recorder.sketches.of(tensor), is_written=is_written)
        self.faults.record["samples"].setdefault(name, sample)
