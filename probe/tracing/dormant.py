"""Finds the terms that are multiplied by zero, as a loss is before its warm-up ends, and can give them a weight."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from .. import places, torch_api
from ..protocol import Aid
from .fault_log import Faults
from .history import Operation

PRODUCTS = frozenset(("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__"))
WEIGHT = 0.5


class Dormant:
    def __init__(self, aids: Collection[Aid], faults: Faults) -> None:
        self.wakes, self.faults = "awake" in aids, faults
        self.active: set[places.Frames] = set()  # products that have had a factor other than zero

    def factors(self, operation: Operation, args: Any) -> Any:
        """The operands of a differentiable operation, with a weight in place of a zero if the plan says so."""
        if operation.name not in PRODUCTS or (operation.frames in self.active and not self.wakes):
            return args
        dormant, place = self.faults.record["dormant"], places.describe(operation.frames)
        if any(map(_is_zero, args)):
            dormant.setdefault(place, None)
            return tuple(factor + WEIGHT if self.wakes and _is_zero(factor) else factor for factor in args)
        self.active.add(operation.frames)
        if place in dormant and dormant[place] is None and self.faults.recorder.horizon.iterations:
            dormant[place] = self.faults.recorder.iteration
        return args


def _is_zero(factor: Any) -> bool:
    if isinstance(factor, torch.Tensor):
        is_constant = factor.numel() == 1 and not factor.requires_grad and not torch_api.in_transform()
        return is_constant and torch_api.has_values(factor) and not factor.item()
    return isinstance(factor, (int, float)) and factor == 0
