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
from ..recording.sketch import sketch


class Aliases(Observer):
    needs = "sample-aliases"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.sampled: set[tuple[Place, int]] = set()
        self.held: dict[str, torch.Tensor] = {}  # at the last step

    def read(self, place: Place, tensors: list[torch.Tensor]) -> None:
        """Takes an expression's first value in each iteration."""
        moment = self.faults.moment()
        if (place, moment) not in self.sampled:
            self.sampled.add((place, moment))
            line = linecache.getline(place[0], place[1])
            expression = line.encode()[place[2] : place[4] if place[3] == place[1] else None].decode(errors="replace")
            for index, tensor in enumerate(tensors):
                self._sample(f"`{expression.strip()}` in `{line.strip()}`\n{moment} {place[2]} {index}", tensor)

    def after_backward(self, backward: BackwardCall) -> None:
        """Takes the tensors that outlive an iteration, such as a moving average in a dictionary."""
        routes = (route[-1] for frame in places.user_frames() for route in holders.routes(frame))
        earlier, self.held = self.held, dict(routes)
        for expression, tensor in self.held.items():
            is_lasting = earlier.get(expression) is tensor
            self._sample(f"`{expression}`\n{self.faults.moment()}", tensor, is_lasting)

    def _sample(self, name: str, tensor: torch.Tensor, counts: bool = True) -> None:
        if not torch_api.in_transform() and torch_api.has_values(tensor):
            is_written = counts and bool(self.history.storage(tensor).writes)
            self.faults.record["samples"].setdefault(name, Sample(value=sketch(tensor), is_written=is_written))
