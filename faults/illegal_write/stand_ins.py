"""Copies that take the place of tensors which cannot be written to."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...probe import torch_api
from ...probe.log.history import map_tensors
from ...probe.observer import Call
from ...probe.patches import Patches


class StandIn(NamedTuple):
    """Until the next backward, a copy takes the place of a tensor that cannot be written to."""

    base: torch.Tensor
    copy: torch.Tensor
    is_scratch: bool  # whether the tensor then takes the copy's values


class StandIns:
    def __init__(self) -> None:
        self.by_base: dict[int, StandIn] = {}  # by its id

    def install(self, patches: Patches) -> None:
        """The tensor may be the loss itself, as in `total[0] = ...; total.backward()`."""

        def from_copies(differentiate: Any, /, *args: Any, **kwargs: Any) -> Any:
            with torch_api.unobserved():
                roots = map_tensors(self.of, args[:1])
            return differentiate(*roots, *args[1:], **kwargs)

        patches.wrap(torch.autograd, "backward", from_copies)
        patches.wrap(torch.autograd, "grad", from_copies)

    def add(self, stand_in: StandIn) -> None:
        self.by_base[id(stand_in.base)] = stand_in

    def drop(self, base: torch.Tensor | None) -> None:
        self.by_base.pop(id(base), None)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        stand_in = self.by_base.get(id(torch_api.base_of(tensor)))
        if stand_in is None:
            return tensor
        if stand_in.base is tensor:
            return stand_in.copy
        # The same view, of the copy.
        offset = tensor.storage_offset() - stand_in.base.storage_offset()
        return stand_in.copy.as_strided(tensor.shape, tensor.stride(), offset)

    def applied_to(self, call: Call) -> Call:
        """Another call, so that the other observers still see the program's own tensors."""
        args, kwargs = map_tensors(self.of, (call.args, call.kwargs))
        return Call(call.operation, call.function, args, kwargs)

    def release(self) -> list[torch.Tensor]:
        """Ends them all, and returns the scratch tensors, which take their copies' values."""
        scratch = [stand_in for stand_in in self.by_base.values() if stand_in.is_scratch]
        for base, copy, _ in scratch:
            base.data.copy_(copy.detach())
        self.by_base.clear()
        return [stand_in.base for stand_in in scratch]
