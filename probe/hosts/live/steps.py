"""The glance at every step: whether its gradients are finite, and whether it is routine."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch

from ... import places, torch_api
from ...recording.state import gradient_of

SMALL = 2**16  # elements
# Reading a number waits for its device, so those of this many steps are read at once.
STEPS_BETWEEN_READS = 32


class Steps:
    """Those of one optimizer. A NaN spreads to every layer before it, so an early weight speaks for the others."""

    def __init__(self) -> None:
        self.count = 0
        self.frames: places.Frames = ()  # of the last one
        # Its group and its index there. A reference, even a weak one, would change what torch frees or allows.
        self.witness: tuple[int, int] | None = None
        self.last_version = 0
        self.unread: list[tuple[int, torch.Tensor]] = []  # each step, with the sum of its witness's gradient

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

    def first_not_finite(self, optimizer: Any) -> int | None:
        """Called at a step. The answer may be an earlier step."""
        gradient = self._gradient(optimizer)
        if gradient is None or gradient.dtype.is_complex or torch_api.is_capturing():
            return None
        if not torch_api.is_eager() or gradient.is_meta:
            return None
        # The largest element, unlike the sum, cannot overflow. Either is NaN if any element is.
        largest = torch.linalg.vector_norm(torch_api.parts(gradient.detach())[0], math.inf)
        if torch_api.is_on_host(largest):
            return None if math.isfinite(largest.item()) else self.count + 1
        self.unread.append((self.count + 1, largest))
        return self.read() if len(self.unread) >= STEPS_BETWEEN_READS else None

    def read(self) -> int | None:
        unread, self.unread = self.unread, []
        numbers = torch_api.fetch([largest for _, largest in unread])
        return next((step for (step, _), [number] in zip(unread, numbers) if not math.isfinite(number)), None)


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
