"""Stands around torch's two functions that clip gradients, and around GradScaler."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import torch

from ...probe import torch_api
from ...probe.log.history import tensors_in
from ...probe.patches import Patches
from ...probe.torch_facts import CLIPPERS

# As torch has them, for the cures.
ORIGINALS: dict[str, Callable[..., Any]] = {name: getattr(torch.nn.utils, name) for name in CLIPPERS}

# Gets the function's name, the weights, the other arguments, and what to call for the clipping itself.
AroundClip = Callable[[str, "list[torch.Tensor]", Any, Any, Callable[[], Any]], Any]


def watch_clipping(patches: Patches, around: AroundClip, is_live: bool) -> None:
    home = torch.nn.utils.clip_grad
    for name in CLIPPERS:
        is_exported = getattr(torch.nn.utils, name) is getattr(home, name)
        patches.wrap(home, name, functools.partial(_after_clipping if is_live else _around_clipping, name, around))
        if is_exported:
            patches.replace(torch.nn.utils, name, getattr(home, name))


def _around_clipping(name: str, around: AroundClip, clip: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    if torch_api.is_compiling():
        return clip(parameters, *args, **kwargs)
    weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    return around(name, weights, args, kwargs, lambda: clip(weights, *args, **kwargs))


def _after_clipping(name: str, around: AroundClip, clip: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> None:
    """A generator can be read only once, and in real training that has to be by torch."""
    weights = tensors_in(parameters, depth=1)
    if not weights and not issubclass(type(parameters), (list, tuple)):
        is_generator = type(parameters) is GeneratorType
        noting = (weights.append(weight) or weight for weight in parameters)
        # torch warns of an empty generator, and of no other empty iterable.
        parameters = noting if is_generator else itertools.chain(noting)
    result = clip(parameters, *args, **kwargs)
    around(name, weights, args, kwargs, lambda: result)


class Scalers:
    """Knows the scaler of the last loss."""

    def __init__(self) -> None:
        self.last: Callable[[], Any] = lambda: None
        self.is_read = False  # whether the program asks for the scale between a backward and its step
        self.unscaled_early: set[int] = set()  # by a cure: the ids of optimizers

    def install(self, patches: Patches, before_unscaling: Callable[[Any], None]) -> None:
        """`before_unscaling` gets each optimizer whose gradients the scaler finds still scaled."""

        def scaling(scale: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.last = torch_api.weakly(scaler)
            self.is_read = False
            self.unscaled_early.clear()
            return scale(scaler, *args, **kwargs)

        def reading(get_scale: Any, scaler: Any) -> float:
            self.is_read = True
            return get_scale(scaler)

        def unscaling(unscale: Any, scaler: Any, optimizer: Any) -> None:
            if id(optimizer) not in self.unscaled_early:
                before_unscaling(optimizer)
                unscale(scaler, optimizer)

        def stepping(step: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            # A fused optimizer unscales in its own kernel.
            before_unscaling(optimizer)
            return step(scaler, optimizer, *args, **kwargs)

        wrappers: dict[str, Any] = {"scale": scaling, "get_scale": reading, "unscale_": unscaling, "step": stepping}
        for name, watched in wrappers.items():
            patches.wrap(torch_api.GRAD_SCALER, name, watched)

    def are_scaled(self, optimizer: Any) -> bool:
        scaler = self.last()
        return scaler is not None and torch_api.is_still_scaled(scaler, optimizer)

    def unscale_early(self, optimizer: Any) -> None:
        self.last().unscale_(optimizer)
        self.unscaled_early.add(id(optimizer))
