"""Holds the gradients that a custom Function returns against its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Input(NamedTuple):
    """A tensor that `forward` was given."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    needs_gradient: bool


# None stands for an argument that is no tensor.
Inputs = Sequence["Input | None"]


def inputs_of(arguments: Sequence[Any]) -> Inputs:
    return [_input(argument) if issubclass(type(argument), torch.Tensor) else None for argument in arguments]


def _input(tensor: torch.Tensor) -> Input:
    shape = torch.Size() if tensor.is_nested else tensor.shape
    return Input(shape, tensor.dtype, tensor.device, tensor.requires_grad)


def has_right_count(gradients: Sequence[Any], inputs: Inputs) -> bool:
    """torch forgives a surplus of None."""
    return len(gradients) >= len(inputs) and all(extra is None for extra in gradients[len(inputs) :])


def fit(gradients: Sequence[Any], inputs: Inputs) -> bool:
    return all(_fits(gradient, given) for gradient, given in zip(gradients, inputs))


def _fits(gradient: Any, given: Input | None) -> bool:
    if gradient is None:
        return True
    if given is None:
        return False
    if not given.needs_gradient or not isinstance(gradient, torch.Tensor) or gradient.is_nested:
        return True
    # The engine sums over the dimensions along which the input was broadcast.
    sizes = zip(reversed(given.shape), reversed(gradient.shape))
    return len(given.shape) <= gradient.dim() and all(size in (1, other) for size, other in sizes)


def places_for(gradients: Sequence[Any], inputs: Inputs) -> list[int] | None:
    """The input that each gradient belongs to, where only some None are missing. None if that is not plain."""
    tensors = [position for position, given in enumerate(inputs) if given]
    needy = [position for position, given in enumerate(inputs) if given and given.needs_gradient]
    for positions in (list(range(len(gradients))), tensors, needy):
        is_whole = len(positions) == len(gradients) < len(inputs) and set(needy) <= set(positions)
        if not is_whole:
            continue
        placed = padded(gradients, positions, inputs)
        if fit(placed, inputs) and all(placed[position] is not None for position in needy):
            return positions
    return None


def padded(gradients: Sequence[Any], positions: list[int], inputs: Inputs) -> tuple[Any, ...]:
    by_position = dict(zip(positions, gradients))
    return tuple(by_position.get(position) for position in range(len(inputs)))


def zeros(inputs: Inputs) -> tuple[torch.Tensor | None, ...]:
    return tuple(_zero(given) if given and given.needs_gradient else None for given in inputs)


def _zero(given: Input) -> torch.Tensor:
    return torch.zeros(given.shape, dtype=given.dtype, device=given.device)


def shapes(values: Sequence[Any]) -> list[list[int] | None]:
    return [list(value.shape) if hasattr(value, "shape") else None for value in values]
