"""Lets a reentrant checkpoint write to its input, which is a leaf when the segment is recomputed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from ...probe import torch_api
from ...probe.log.history import History, Operation
from ...probe.patches import Patches
from .rule import LEAF


def watch_segments(patches: Patches, history: History) -> None:
    forward = CheckpointFunction.forward

    def watched(context: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        return forward(context, Segment(function, history), *arguments)

    patches.replace(CheckpointFunction, "forward", staticmethod(watched))


class Segment:
    """The checkpointed function. The first call is the forward, and each later one recomputes it."""

    def __init__(self, function: Callable[..., Any], history: History) -> None:
        self.function = function
        self.history = history
        self.overwritten: dict[int, torch.Tensor] | None = None  # the inputs' old values, by position

    def __call__(self, *arguments: Any) -> Any:
        if self.overwritten is None:
            return self._forward(arguments)
        restored = list(arguments)
        for position, old in self.overwritten.items():
            restored[position] = self._restored(arguments[position], old)
        return self.function(*restored)

    def _forward(self, arguments: tuple[Any, ...]) -> Any:
        before = {}
        with torch_api.unobserved():
            for position, argument in enumerate(arguments):
                if isinstance(argument, torch.Tensor) and argument.requires_grad:
                    before[position] = (torch_api.version(argument), argument.clone())
        result = self.function(*arguments)
        self.overwritten = {
            position: old
            for position, (version, old) in before.items()
            if torch_api.version(arguments[position]) != version
        }
        return result

    def _restored(self, leaf: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        """What the forward was given, as a tensor that passes its gradient to the leaf."""
        with torch_api.unobserved():
            leaf.data = old
            copy = leaf.clone()
            self.history.renew(torch_api.address(copy))
            self.history.storage(copy).restriction = (LEAF, Operation("checkpoint", ()))
        return copy
