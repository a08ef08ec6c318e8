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
# How many rows are converted to float64 at once: what a CPU's cache holds, and elsewhere enough for few kernels.
CPU_ROWS = 32
DEVICE_ROWS = 512


def _drawn(seed: int, length: int) -> torch.Tensor:
    # A generator of its own leaves the program's random stream alone.
    generator = torch.Generator(device="cpu").manual_seed(seed)
    return torch.randn(length, PROJECTIONS, generator=generator, dtype=torch.float64, device="cpu")


@lru_cache(maxsize=WIDTH)
def _directions(length: int, device: torch.device) -> torch.Tensor:
    """Scaled so that the distance between two tensors' projections estimates that of the tensors."""
    if length < WIDTH:
        return _directions(WIDTH, device)[:length]
    return (_drawn(0, WIDTH) / math.sqrt(PROJECTIONS)).to(device)


@lru_cache(maxsize=64)
def _signs(rows: int, device: torch.device) -> torch.Tensor:
    return _drawn(1, rows).sign().to(device)


def sketch(tensor: torch.Tensor) -> Sketch:
    """The norm, then the projections."""
    with torch_api.unobserved():
        if not torch_api.in_transform():
            return _sketch(_flat(tensor))
        with torch_api.outside_transforms():
            return _sketch(_flat(tensor))


def _sketch(flat: torch.Tensor) -> Sketch:
    length = flat.numel()
    if length > WIDTH:
        return _sketch_in_rows(flat)
    flat = flat.double()
    projections = flat.matmul(_directions(length, flat.device))
    return [math.sqrt(flat.dot(flat).item()), *projections.tolist()]


def _sketch_in_rows(flat: torch.Tensor) -> Sketch:
    """All rows share their directions. Each gets random signs, or two rows could swap unnoticed."""
    directions = _directions(WIDTH, flat.device)
    rows_at_once = CPU_ROWS if flat.device.type == "cpu" else DEVICE_ROWS
    squares = []
    by_row = []
    for chunk in flat.split(rows_at_once * WIDTH):
        wide = chunk.double()
        if padding := -wide.numel() % WIDTH:
            wide = torch.nn.functional.pad(wide, (0, padding))
        squares.append(wide.dot(wide))
        by_row.append(wide.reshape(-1, WIDTH).mm(directions))

    rows = torch.cat(by_row)
    projections = (rows * _signs(len(rows), flat.device)).sum(0)
    return [math.sqrt(torch.stack(squares).sum().item()), *projections.tolist()]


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
