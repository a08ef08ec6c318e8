"""Reduces a tensor to a few numbers from which its distance to another tensor can be estimated."""

from __future__ import annotations

import math
from functools import lru_cache

import torch

from .. import torch_api
from ..protocol import Sketch, Tensor

PROJECTIONS = 8
# A longer tensor is folded into rows of this width, so that the random directions stay small.
WIDTH = 2048
ROWS_PER_CHUNK = 512  # how many are converted to float64 at once
CHUNK = ROWS_PER_CHUNK * WIDTH


@lru_cache(maxsize=256)
def _directions(seed: int, length: int, device: torch.device) -> torch.Tensor:
    # A generator of its own leaves the program's random stream alone.
    generator = torch.Generator(device="cpu").manual_seed(seed)
    drawn = torch.randn(length, PROJECTIONS, generator=generator, dtype=torch.float64, device="cpu")
    return drawn.to(device)


def sketch(tensor: torch.Tensor) -> Sketch:
    """The norm, then projections scaled so that the distance between two of them estimates that of the tensors."""
    with torch_api.unobserved(), torch_api.outside_transforms(), torch.no_grad():
        flat = _flat(tensor)
        across = _directions(0, WIDTH, flat.device)
        if len(flat) > WIDTH:
            return _sketch_in_rows(flat, across)
        flat = flat.double()
        projections = flat @ across[: len(flat)] / math.sqrt(PROJECTIONS)
        return [flat.norm().item(), *projections.tolist()]


def _sketch_in_rows(flat: torch.Tensor, across: torch.Tensor) -> Sketch:
    """All rows share their directions. Each gets random signs, or two rows could swap unnoticed."""
    squares = 0.0
    total = across.new_zeros(PROJECTIONS)
    for seed, chunk in enumerate(flat.split(CHUNK), 1):
        padding = -len(chunk) % WIDTH
        rows = torch.nn.functional.pad(chunk.double(), (0, padding)).view(-1, WIDTH)
        signs = _directions(seed, ROWS_PER_CHUNK, flat.device)[: len(rows)].sign()
        squares += rows.norm().item() ** 2
        total += (rows @ across * signs).sum(0)
    projections = total / math.sqrt(PROJECTIONS)
    return [math.sqrt(squares), *projections.tolist()]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch_api.unwrapped(tensor).detach()
    if to_local := getattr(tensor, "to_local", None):  # a DTensor: this process's shard
        tensor = to_local()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.reshape(-1)


def describe(name: str, value: torch.Tensor, grad: torch.Tensor | None, with_value: bool = True) -> Tensor:
    is_lazy = torch_api.is_lazy(value)
    inexact = value.is_floating_point() or value.is_complex()
    return Tensor(
        name=name,
        shape=[] if is_lazy else list(value.shape),
        epsilon=torch.finfo(value.dtype if inexact else torch.float64).eps,
        is_frozen=not value.requires_grad,
        value=sketch(value) if with_value and not is_lazy else None,
        grad=None if grad is None else sketch(grad),
    )
