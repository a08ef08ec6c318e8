"""The glance at every step: whether its gradients are finite, and whether it is routine."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ... import places, torch_api
from ...recording.state import gradient_of

SMALL = 2**16  # elements
# Reading a number waits for its device, so those of this many steps are read at once.
STEPS_BETWEEN_READS = 32


class Glance(NamedTuple):
    """What one step left on its device."""

    largest: torch.Tensor | None  # element of the witness's gradient
    overflow: torch.Tensor | None  # GradScaler's flag for a fused optimizer


class Steps:
    """Those of one optimizer. A NaN spreads to every layer before it, so an early weight speaks for the others."""

    def __init__(self) -> None:
        self.count = 0
        self.frames: places.Frames = ()  # of the last one
        # Its group and its index there. A reference, even a weak one, would change what torch frees or allows.
        self.witness: tuple[int, int] | None = None
        self.last_version = 0
        self.unread: list[Glance] = []  # those of the last steps

    def routine(self, optimizer: Any) -> Hashable:
        """The same for two steps whose gradients were cleared and filled in the same way."""
        if self._gradient(optimizer) is None:
            self.witness = _witness(optimizer)
        gradient = self._gradient(optimizer)
        if gradient is None:
            return None
        # A gradient that is made afresh has the same version at every step, and one that is kept a higher one.
        version = torch_api.version(gradient)
        writes, self.last_version = version - self.last_version, version
        return max(writes, 0)

    def _gradient(self, optimizer: Any) -> torch.Tensor | None:
        if self.witness is None:
            return None
        group, index = self.witness
        groups = optimizer.param_groups
        weights = groups[group]["params"] if group < len(groups) else ()
        return gradient_of(weights[index]) if index < len(weights) else None

    def note_step(self, optimizer: Any, looks: bool) -> int | None:
        """Counts a step. If it `looks`, it gives this or an earlier step whose gradient was not finite."""
        self.count += 1
        if torch_api.is_capturing():
            return None
        largest = self._largest(optimizer) if looks else None
        overflow = torch_api.overflow_flag(optimizer)
        if self.unread or _needs_a_wait(largest) or _needs_a_wait(overflow):
            self.unread.append(Glance(largest, overflow))
            return self.read() if len(self.unread) >= STEPS_BETWEEN_READS else None
        if overflow is not None and overflow.item():
            self.count -= 1
            return None
        return None if largest is None or math.isfinite(largest.item()) else self.count

    def _largest(self, optimizer: Any) -> torch.Tensor | None:
        """The largest element, unlike the sum, cannot overflow. Either is NaN if any element is."""
        gradient = self._gradient(optimizer)
        if gradient is None or gradient.dtype.is_complex or gradient.is_meta or not torch_api.is_eager():
            return None
        return torch.linalg.vector_norm(torch_api.parts(gradient.detach())[0], math.inf)

    def read(self) -> int | None:
        """Takes the steps that GradScaler has skipped out of the count, and gives the first that was not finite."""
        unread, self.unread = self.unread, []
        numbers = iter(torch_api.fetch([tensor for glance in unread for tensor in glance if tensor is not None]))
        self.count -= len(unread)
        first = None
        for glance in unread:
            largest, overflow = (0.0 if tensor is None else next(numbers)[0] for tensor in glance)
            if overflow:
                continue
            self.count += 1
            if first is None and not math.isfinite(largest):
                first = self.count
        return first


def _needs_a_wait(number: torch.Tensor | None) -> bool:
    return number is not None and not torch_api.is_on_host(number)


def _witness(optimizer: Any) -> tuple[int, int] | None:
    """The first small weight with a gradient, or else the first large one."""
    large = None
    for group, settings in enumerate(optimizer.param_groups):
        for index, weight in enumerate(settings["params"]):
            gradient = gradient_of(weight)
            if gradient is None or not torch_api.parts(gradient)[0].numel():
                continue
            if weight.numel() <= SMALL:
                return group, index
            large = large or (group, index)
    return large
