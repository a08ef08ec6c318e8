"""Follows the forward passes that checkpointing runs again inside a backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from ...probe import torch_api
from ...probe.patches import Patches

Packed = TypeVar("Packed")


def observe_recomputation(patches: Patches, mode_in_backward: Callable[[], Any]) -> None:
    """Enters a mode wherever a backward turns gradients on, as every kind of checkpointing does.

    torch takes a mode off its stack while that mode runs `backward`.
    """
    entered: dict[int, Any] = {}  # by the id of the context

    def entering(enter: Any, context: Any) -> None:
        mode = mode_in_backward()
        if mode is not None and not torch_api.is_entered(mode):
            entered[id(context)] = mode
            mode.__enter__()
        enter(context)

    def leaving(leave: Any, context: Any, *exception: Any) -> None:
        leave(context, *exception)
        mode = entered.pop(id(context), None)
        if mode is not None:
            mode.__exit__(*exception)

    patches.wrap(torch.enable_grad, "__enter__", entering)
    patches.wrap(torch.enable_grad, "__exit__", leaving)


class RecomputedTensors(Generic[Packed]):
    """Checkpointing that is not reentrant keeps what it recomputes in hooks of its own, with no version check."""

    def __init__(
        self,
        pack: Callable[[torch.Tensor], tuple[Packed, torch.Tensor]],
        unpack: Callable[[Packed], torch.Tensor],
    ) -> None:
        """`pack` gives what `unpack` takes, and an alias of the tensor that the checkpoint is to keep."""
        self.pack = pack
        self.unpack = unpack
        self.depth = 0  # how many checkpoints are being asked for a tensor
        self.kept: dict[int, Packed] = {}  # by the id of the alias

    def install(self, patches: Patches) -> None:
        torch_api.wrap_checkpoint_hooks(patches, self._around)

    def _around(self, pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> tuple[Any, Any]:
        return functools.partial(self._keep, pack), functools.partial(self._fetch, unpack)

    def _keep(self, pack: Callable[[Any], Any], tensor: torch.Tensor) -> Any:
        if not self.depth:
            return pack(tensor)
        packed, alias = self.pack(tensor)
        self.kept[id(alias)] = packed
        return pack(alias)

    def _fetch(self, unpack: Callable[[Any], Any], holder: Any) -> torch.Tensor:
        self.depth += 1
        try:
            tensor = unpack(holder)
        finally:
            self.depth -= 1
        packed = self.kept.pop(id(tensor), None)
        return tensor if packed is None else self.unpack(packed)
