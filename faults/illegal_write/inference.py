"""Treats inference mode as `no_grad`, and remembers what was made in it."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.log.history import History, Operation
from ...probe.patches import Patches
from ...probe.recording.state import gradient_of
from ...probe.tracing.fault_log import FaultLog


class Inference:
    def __init__(self, history: History, faults: FaultLog) -> None:
        self.history = history
        self.faults = faults
        self.depth = 0  # how many inference modes the program is in
        self.derived: dict[Operation, frozenset[int]] = {}  # the ids of the weights that each one started from
        self.awaited: dict[int, Operation] = {}  # those behind a value that training has read since their last step

    def install(self, patches: Patches) -> None:
        def enter(context: Any) -> None:
            context.outer = (torch.is_grad_enabled(), self.depth)
            self.depth = self.depth + 1 if context.mode else 0
            torch.set_grad_enabled(not context.mode)

        def leave(context: Any, *_: Any) -> None:
            was_enabled, self.depth = context.outer
            torch.set_grad_enabled(was_enabled)

        patches.replace(torch.inference_mode, "__enter__", enter)
        patches.replace(torch.inference_mode, "__exit__", leave)

    def note(self, operation: Operation, inputs: list[torch.Tensor]) -> None:
        restrictions = (self.history.storage(tensor).restriction for tensor in inputs)
        origins = [made for _, made in filter(None, restrictions) if made in self.derived]
        if self.depth:
            weights = {id(torch_api.base_of(tensor)) for tensor in inputs if tensor.requires_grad}
            if weights := weights.union(*(self.derived[made] for made in origins)):
                self.derived[operation] = frozenset(weights)
        elif torch.is_grad_enabled():
            self.awaited.update((weight, made) for made in origins for weight in self.derived[made])

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        """A value without a graph is no mere target if it was a weight's only way into the loss."""
        for weight in parameters if self.awaited else ():
            made = self.awaited.pop(id(weight), None)
            if made is not None and gradient_of(weight) is None:
                self._doubt(made)

    def finish(self, untrained: Container[int]) -> None:
        """`untrained` has the ids of the parameters that an optimizer holds, and that no step has trained."""
        for weight, made in self.awaited.items():
            if weight in untrained:
                self._doubt(made)

    def _doubt(self, made: Operation) -> None:
        at = places.describe(made.frames)
        reason = f"keeping the value made at {at} without a graph leaves an optimizer's weight untrained"
        self.faults.doubt(reason, "replay")
