"""Copies, compares and fingerprints what a tensor has in memory."""

from __future__ import annotations

import torch

from ...probe import torch_api

# Odd, so that the same change to each element of a row cannot wrap around to no change.
WIDTH = 509
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def region(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor, without its repetitions."""
    strides = tensor.stride()
    if all(strides):
        return tensor
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides)]
    return tensor.as_strided(sizes, strides)


def compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A column of a large buffer takes no more than its own size."""
    return region(tensor).clone() if torch_api.is_plain(tensor) else tensor.clone()


def with_layout_of(live: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    """The copy's values, in new memory. Kernels such as attention's check the strides and alignment that they saved."""
    if not torch_api.is_plain(live) or not live.numel():
        return copy.clone()
    offset = int(live.storage_offset())
    last = offset + sum((size - 1) * stride for size, stride in zip(live.shape, live.stride()))
    restored = copy.new_empty(last + 1).as_strided(live.shape, live.stride(), offset)
    region(restored).copy_(copy)
    return restored


def has_same_bits(live: torch.Tensor, copy: torch.Tensor) -> bool:
    """Unlike `torch.equal`, this takes a NaN for itself."""
    pairs = zip(torch_api.parts(live), torch_api.parts(copy))
    return all(torch.equal(_bits(first), _bits(second)) for first, second in pairs)


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Sums of its bits by rows and by columns. Integers add up to the same in any order, on any device."""
    sums = []
    for part in torch_api.parts(tensor):
        flat = _in_memory_order(_bits(part))
        in_rows = flat.numel() - flat.numel() % WIDTH
        if in_rows:
            rows = flat[:in_rows].view(-1, WIDTH)
            sums += [rows.sum(0, dtype=rows.dtype), rows.sum(1, dtype=rows.dtype)]
        sums.append(flat[in_rows:])
    # A part may be on another device, as the seed of a random state is.
    return torch.cat([each.to(sums[0].device) for each in sums])


def _bits(part: torch.Tensor) -> torch.Tensor:
    part = region(part)
    if part.is_complex():
        part = torch.view_as_real(part.resolve_conj())
    return part.resolve_neg().view(INTEGERS[part.element_size()])


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A transposed tensor is flattened without a copy."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)
