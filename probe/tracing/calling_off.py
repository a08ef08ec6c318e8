"""Lets an intervention call off an optimizer's step, or act just before it. The step's own hooks can do neither."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_api
from ..patches import Patches

# Gets the optimizer, and what to call for the step itself.
AroundStep = Callable[[Any, Callable[[], Any]], Any]


def around_steps(patches: Patches, around: AroundStep) -> None:
    """For each optimizer that is built from now on. Every class has a `step` of its own."""
    wrapped: set[type] = set()

    def wrap(optimizer: Any) -> None:
        kind = type(optimizer)
        if kind in wrapped:
            return
        wrapped.add(kind)
        step = kind.step

        @functools.wraps(step)
        def stepping(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            return around(optimizer, functools.partial(step, optimizer, *args, **kwargs))

        patches.replace(kind, "step", stepping)

    torch_api.call_after(patches, torch.optim.Optimizer, "__init__", wrap)
