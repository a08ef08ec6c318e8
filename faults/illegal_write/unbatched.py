"""Under `vmap`, gives each sample a copy of its own of a tensor that batched values are written to."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...probe import places, torch_api
from ...probe.log.history import Operation, map_tensors
from ...probe.observer import Call
from ...probe.patches import Patches
from ...probe.protocol import Place
from ...probe.tracing.fault_log import FaultLog
from ...probe.vocabulary import Role
from .rule import BROADCAST_ERROR, UNBATCHED
from .stand_ins import StandIn, StandIns


class UnbatchedWrites:
    def __init__(self, faults: FaultLog, stand_ins: StandIns) -> None:
        self.faults = faults
        self.stand_ins = stand_ins
        # For each mapped function that is running, the tensors that have a batched stand-in.
        self.running: list[list[tuple[weakref.ref[torch.Tensor], Operation]]] = []
        # For an unbatched tensor made under `vmap`: its operation, and the batched variables there.
        self.made = WeakIdKeyDictionary()

    def install(self, patches: Patches) -> None:
        for module in (torch, torch.func):
            patches.replace(module, "vmap", self._watching(module.vmap))

    def _watching(self, vmap: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(vmap)
        def watched(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return vmap(functools.partial(self._map, func), *args, **kwargs)

        return watched

    def _map(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.running.append([])
        try:
            # The function may return the tensor itself, which no operation would see.
            result = map_tensors(self.stand_ins.of, function(*args, **kwargs))
        finally:
            written = self.running.pop()
        for base, write in written:
            self.stand_ins.drop(base())
            if base() is not None:
                at = places.describe(write.frames)
                self.faults.give_up(f"the tensor written at {at} outlives the `vmap`, whose samples all write to it")
        return result

    def note(self, call: Call) -> None:
        if call.written or call.operation.is_view:
            return
        for result in call.results:
            if not _is_batched(result):
                self.made[result] = (call.operation, _batched_variables(call.operation, result))

    def explains(self, error: RuntimeError, call: Call) -> bool:
        """Whether an error of shapes comes from the batch dimension alone."""
        if not self.running or BROADCAST_ERROR not in str(error):
            return False
        target, *others = call.inputs
        if not any(_batch_dimensions(other) > _batch_dimensions(target) for other in others):
            return False
        return torch.broadcast_shapes(*(tensor.shape for tensor in call.inputs)) == target.shape

    def admit(self, write: Operation, base: torch.Tensor, others: list[torch.Tensor]) -> None:
        """Reports the write, and gives the tensor a stand-in that is batched like the values."""
        stacks: dict[Role, places.Frames] = {"written": write.frames, "module": write.module}
        variables = []
        if base in self.made:
            made, variables = self.made[base]
            stacks["made"] = made.frames
        self.faults.add(UNBATCHED, write.frames[:1], stacks, facts={"holders": variables})

        zero = base.new_zeros(())
        for other in filter(_is_batched, others):
            zero = zero + other.new_zeros((), dtype=base.dtype)
        copy = zero.new_zeros(base.shape).copy_(base)
        self.stand_ins.add(StandIn(base, copy, is_scratch=False))
        self.running[-1].append((weakref.ref(base), write))


def _is_batched(tensor: torch.Tensor) -> bool:
    return _batch_dimensions(tensor) > 0


def _batch_dimensions(tensor: torch.Tensor) -> int:
    return torch_api.unwrapped(tensor).dim() - tensor.dim()


def _batched_variables(operation: Operation, made: torch.Tensor) -> list[tuple[Place, str, list[str]]]:
    """Those of the tensor's type, in the form of `Mark.holders`. The innermost `vmap`'s come first."""
    found = []
    for frame, place in zip(places.user_frames(), places.resolve(operation.frames[:1])):
        for name, value in frame.f_locals.items():
            if not (name.isidentifier() and isinstance(value, torch.Tensor) and _is_batched(value)):
                continue
            if value.dtype == made.dtype and value.device == made.device:
                found.append((_batch_dimensions(value), (place, name, [])))
    found.sort(key=lambda entry: -entry[0])
    return [variable for _, variable in found]
