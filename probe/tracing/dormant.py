"""Finds the terms that are multiplied by zero, as a loss is before its warm-up ends, and can give them a weight."""

from __future__ import annotations

from typing import Any

import torch

from .. import places, torch_api
from ..observer import Call, Observer, Trace
from ..torch_facts import canonical

WEIGHT = 0.5  # in place of zero


class Dormant(Observer):
    is_for_judge = True

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.gives_weight = "weigh-zero-terms" in self.interventions
        self.active: set[places.Frames] = set()  # products that have had a factor other than zero

    def before_operation(self, call: Call) -> None:
        frames = call.operation.frames
        if not call.is_tracked or canonical(call.operation.name) != "mul":
            return
        if frames in self.active and not self.gives_weight:
            return

        dormant = self.faults.record["dormant"]
        place = places.describe(frames)
        if any(map(_is_zero, call.args)):
            dormant.setdefault(place, None)
            if self.gives_weight:
                call.args = tuple(map(_weighted, call.args))
            return

        self.active.add(frames)
        was_dormant = place in dormant and dormant[place] is None
        if was_dormant and self.faults.record["iterations"]:
            dormant[place] = self.trace.recorder.iteration


def _weighted(factor: Any) -> Any:
    return factor + WEIGHT if _is_zero(factor) else factor


def _is_zero(factor: Any) -> bool:
    if not isinstance(factor, torch.Tensor):
        return isinstance(factor, (int, float)) and factor == 0
    if factor.numel() != 1 or factor.requires_grad or torch_api.in_transform():
        return False
    return torch_api.has_values(factor) and not factor.item()
