"""Treats inference mode as `no_grad`, and remembers what was made in it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.log.history import History, Operation
from ...probe.patches import Patches
from ...probe.tracing.fault_log import FaultLog


class Inference:
    def __init__(self, history: History, faults: FaultLog) -> None:
        self.history = history
        self.faults = faults
        self.depth = 0  # how many inference modes the program is in
        # For each operation that started from weights: their ids, and the steps at which training read its result.
        self.derived: dict[Operation, tuple[frozenset[int], set[int]]] = {}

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
        known = []
        for tensor in inputs:
            restriction = self.history.storage(tensor).restriction
            if restriction is None:
                continue
            _, made = restriction
            if made in self.derived:
                known.append(self.derived[made])

        if self.depth:
            weights = {id(torch_api.base_of(tensor)) for tensor in inputs if tensor.requires_grad}
            for inherited, _ in known:
                weights |= inherited
            if weights:
                self.derived[operation] = (frozenset(weights), set())
        elif torch.is_grad_enabled():
            for _, steps in known:
                steps.add(self.faults.moment())

    def finish(self, untrained: Collection[int]) -> None:
        """`untrained` has the ids of the parameters that an optimizer holds and has never had a gradient for."""
        for made, (weights, steps) in self.derived.items():
            if steps and not weights.isdisjoint(untrained):
                at = places.describe(made.frames)
                reason = f"keeping the value made at {at} without a graph leaves an optimizer's weight untrained"
                self.faults.doubt(reason, "replay")
