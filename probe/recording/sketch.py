"""Reduces a tensor to a few numbers from which its distance to another tensor can be estimated.

A tensor is folded into rows that share their random directions. Each row has random signs, or two could swap unnoticed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, lru_cache

import torch

from .. import torch_api
from ..protocol import Sketch, Tensor

PROJECTIONS = 8
WIDTH = 2048
# How many rows are reduced at once: what a CPU's cache holds, and elsewhere enough for few kernels.
CPU_ROWS = 32
DEVICE_ROWS = 512
# For each chunk, a device leaves its scale, its sum of squares, and its projections.
CHUNK_NUMBERS = 2 + PROJECTIONS
# Odd numbers with well-mixed bits, for a hash that wraps around in int64.
MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


class Sketches:
    """The sketch of a tensor on a device is an empty list until `settle`, which waits for the device just once."""

    def __init__(self) -> None:
        self.pending: list[tuple[Sketch, torch.Tensor]] = []

    def of(self, tensor: torch.Tensor) -> Sketch:
        """The norm, then the projections."""
        with torch_api.aside():
            values, positions = flattened(tensor)
            if torch_api.is_on_host(values):
                return _on_host(values, positions)
            sketch: Sketch = []
            self.pending.append((sketch, _on_device(values, positions)))
            return sketch

    def describe(self, name: str, value: torch.Tensor, grad: torch.Tensor | None, with_value: bool = True) -> Tensor:
        inexact = value.is_floating_point() or value.is_complex()
        has_shape = not torch_api.is_lazy(value) and not value.is_nested
        return Tensor(
            name=name,
            shape=list(value.shape) if has_shape else [],
            epsilon=torch.finfo(value.dtype if inexact else torch.float64).eps,
            is_frozen=not value.requires_grad,
            value=self._if_readable(value if with_value else None),
            grad=self._if_readable(grad),
        )

    def _if_readable(self, tensor: torch.Tensor | None) -> Sketch | None:
        return self.of(tensor) if tensor is not None and torch_api.has_values(tensor) else None

    def settle(self) -> None:
        if not self.pending or torch_api.is_capturing():
            return
        pending, self.pending = self.pending, []
        with torch_api.aside():
            fetched = torch_api.fetch([chunks for _, chunks in pending])
        for (sketch, _), numbers in zip(pending, fetched):
            sketch += _combined(numbers)


class Norms(Sketches):
    """Real training is compared with no other run, so the norm is all that it needs."""

    def of(self, tensor: torch.Tensor) -> Sketch:
        if tensor.dtype == torch.float32 and torch_api.is_plain(tensor) and torch_api.is_on_host(tensor):
            norm = torch.linalg.vector_norm(torch_api.unwrapped(tensor).detach()).item()
            # Otherwise its squares may only have overflowed.
            if math.isfinite(norm):
                return [norm]
        return super().of(tensor)


def _on_host(values: torch.Tensor, positions: torch.Tensor | None) -> Sketch:
    directions = _directions(values.device, torch.float64)
    if positions is None and values.numel() <= WIDTH:
        # The first row's signs are all positive.
        wide = values.double()
        return [math.sqrt(wide.dot(wide).item()), *wide.matmul(directions[: len(wide)]).tolist()]

    squares = []
    projections = []
    for chunk, first, places in _chunks(values, positions, CPU_ROWS):
        wide = chunk.double()
        squares.append(wide.dot(wide))
        if places is None:
            projections.append(_rows(wide).mm(directions))
        else:
            projections.append(_project(wide, first, places)[None])
    by_row = torch.cat(projections)
    if positions is None:
        by_row *= _row_signs(0, len(by_row), values.device)
    return [math.sqrt(torch.stack(squares).sum().item()), *by_row.sum(0).tolist()]


def _on_device(values: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
    """Apple's GPUs have no float64, so each chunk is scaled to keep its squares within float32."""
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    numbers = [values.new_empty(0, dtype=dtype)]
    for chunk, first, places in _chunks(values, positions, DEVICE_ROWS):
        if chunk.numel():
            chunk = chunk.to(dtype)
            scale = chunk.abs().max().clamp(torch.finfo(dtype).tiny, torch.finfo(dtype).max)
            scaled = chunk / scale
            numbers += [scale[None], scaled.square().sum()[None], _project(scaled, first, places)]
    return torch.cat(numbers)


def _combined(numbers: list[float]) -> Sketch:
    norms = []
    projections = [0.0] * PROJECTIONS
    for start in range(0, len(numbers), CHUNK_NUMBERS):
        scale, squares, *scaled = numbers[start : start + CHUNK_NUMBERS]
        norms.append(scale * math.sqrt(squares))
        projections = [total + scale * each for total, each in zip(projections, scaled)]
    return [math.hypot(*norms), *projections]


def _chunks(
    values: torch.Tensor, positions: torch.Tensor | None, rows: int
) -> Iterator[tuple[torch.Tensor, int, torch.Tensor | None]]:
    """Each with the number of its first row, and its part of a sparse tensor's positions."""
    length = rows * WIDTH
    for index, chunk in enumerate(values.split(length)):
        yield chunk, index * rows, None if positions is None else positions[index * length : (index + 1) * length]


def _project(chunk: torch.Tensor, first_row: int, positions: torch.Tensor | None) -> torch.Tensor:
    """Without a matrix product, which TF32 and autocast would round."""
    directions = _directions(chunk.device, chunk.dtype)
    if positions is not None:
        return (chunk[:, None] * directions[positions % WIDTH] * _signs(positions // WIDTH)).sum(0)
    by_row = (_rows(chunk)[:, :, None] * directions).sum(1)
    return (by_row * _row_signs(first_row, len(by_row), chunk.device)).sum(0)


def _rows(chunk: torch.Tensor) -> torch.Tensor:
    if padding := -chunk.numel() % WIDTH:
        chunk = torch.nn.functional.pad(chunk, (0, padding))
    return chunk.reshape(-1, WIDTH)


@cache
def _directions(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Scaled so that the distance between two tensors' projections estimates that of the tensors."""
    # A generator of its own leaves the program's random stream alone.
    generator = torch.Generator(device="cpu").manual_seed(0)
    drawn = torch.randn(WIDTH, PROJECTIONS, generator=generator, dtype=torch.float64, device="cpu")
    return (drawn / math.sqrt(PROJECTIONS)).to(dtype).to(device)


@lru_cache(maxsize=512)
def _row_signs(first: int, count: int, device: torch.device) -> torch.Tensor:
    return _signs(torch.arange(first, first + count, device=device))


def _signs(rows: torch.Tensor) -> torch.Tensor:
    """From a hash of each row's number, so that a sparse tensor needs only those of its own rows."""
    bits = (_mixed(rows)[:, None] >> torch.arange(PROJECTIONS, device=rows.device)) & 1
    return (1 - 2 * bits).to(torch.int8)


def hashes(values: torch.Tensor) -> torch.Tensor:
    """Of each element, as a float32. That of zero is zero, also with a minus sign."""
    return _mixed((values.to(torch.float32) + 0.0).view(torch.int32).long())


def _mixed(numbers: torch.Tensor) -> torch.Tensor:
    for mixer in MIXERS:
        numbers = numbers * mixer
        numbers = numbers ^ (numbers >> 32)
    return numbers


def flattened(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Its real numbers. For a sparse tensor, also where each would be in the dense one."""
    tensor = torch_api.unwrapped(tensor).detach()
    if torch_api.is_wrapper(tensor):
        # Of a DTensor, that is this process's shard.
        parts = [_real(part).reshape(-1) for part in torch_api.parts(tensor)]
        return parts[0] if len(parts) == 1 else torch.cat(parts), None
    if not torch_api.is_sparse(tensor):
        return _real(tensor).reshape(-1), None

    tensor = tensor.to_sparse().coalesce()
    values = _real(tensor.values())
    starts = torch.zeros_like(tensor.indices()[0])
    for indices, size in zip(tensor.indices(), tensor.shape):
        starts = starts * size + indices
    block = math.prod(values.shape[1:])
    positions = starts[:, None] * block + torch.arange(block, device=starts.device)
    return values.reshape(-1), positions.reshape(-1)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
