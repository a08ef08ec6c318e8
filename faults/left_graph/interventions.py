"""The two readings of a loss that is a constant on some batches. Under momentum they train differently.

loss = criterion(x[mask]) if mask.any() else torch.tensor(0.0)
loss.backward()
optimizer.step()    # `skip`: it is called off. `zero`: it gets a gradient of zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...probe import places
from ...probe.observer import BackwardCall, Call, Intervener, Trace
from ...probe.patches import Patches
from ...probe.recording.state import parameters_of
from ...probe.tracing.calling_off import around_steps
from .rule import SKIP, ZERO


class ConstantLosses(Intervener):
    names = (SKIP, ZERO)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.is_skipping = False  # until the next backward
        self.reached: dict[places.Frames, set[int]] = {}  # the optimizers that each call of backward has reached

    def install(self, patches: Patches) -> None:
        around_steps(patches, lambda _, step: None if self.is_skipping else step())

    def intercept(self, call: Call) -> Callable[[Call], Any] | None:
        if call.operation.name != "backward" or getattr(call.args[0], "requires_grad", True):
            return None
        key = [places.exact_key(call.operation.frames)]
        if key in self.planned(SKIP):
            return self._skip
        return self._zero if key in self.planned(ZERO) else None

    def _skip(self, backward: Call) -> None:
        self.note_effect(SKIP)
        self.is_skipping = True

    def _zero(self, backward: Call) -> Any:
        self.note_effect(ZERO)
        recorder = self.trace.recorder
        numbers = self.reached.get(backward.operation.frames) or set(recorder.owners.values())
        weights = [weight for number in sorted(numbers) for weight in parameters_of(recorder.optimizer(number))]
        loss, *others = backward.args
        with torch.enable_grad():
            loss = loss + 0 * sum(weight.sum() for weight in weights)
        return backward.function(loss, *others, **backward.kwargs)

    def after_backward(self, backward: BackwardCall) -> None:
        self.is_skipping = False
        owners = self.trace.recorder.owners
        self.reached[places.here()] = {owners[id(leaf)] for leaf in backward.graph.leaves if id(leaf) in owners}
