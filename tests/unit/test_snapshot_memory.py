"""A copy comes back with its layout, and a fingerprint changes with the values."""

import pytest
import torch

from safegrad.faults.overwritten.memory import compact_copy, fingerprint, has_same_bits, with_layout_of

LAYOUTS = {
    "padded": lambda x: x[:, :5],
    "offset": lambda x: x[3:, 2:],
    "column": lambda x: x[:, 7],
    "transposed": lambda x: x.t(),
    "expanded": lambda x: x[1].expand(4, -1),
    "overlapping": lambda x: x.unfold(1, 3, 1),
    "scalar": lambda x: x[2, 2],
    "conjugate": lambda x: torch.complex(x, x).conj(),
}
WRITES = {
    "one element": lambda x: x[100, 3].add_(1),
    "the last element": lambda x: x[-1, -1].add_(1),
    "every sign": lambda x: x.neg_(),
    "every exponent": lambda x: x.mul_(2),
    "two rows swapped": lambda x: x[:2].copy_(x[:2].flip(0)),
    "shifted": lambda x: x.copy_(x.roll(1)),
    "transposed": lambda x: x.copy_(x.t().clone()),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_copy_comes_back_with_its_strides_and_offset(name):
    live = LAYOUTS[name](torch.arange(80.0).view(10, 8))
    copy = compact_copy(live)
    restored = with_layout_of(live, copy)
    assert (restored.stride(), restored.storage_offset()) == (live.stride(), live.storage_offset())
    assert torch.equal(restored, live) and has_same_bits(live, copy)
    assert torch.equal(fingerprint(restored), fingerprint(live))
    assert copy.untyped_storage().nbytes() <= live.numel() * live.element_size()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int64])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_changes_the_fingerprint(name, dtype):
    tensor = (10 * torch.randn(512, 512, generator=torch.Generator().manual_seed(0))).to(dtype)
    before = fingerprint(tensor)
    WRITES[name](tensor)
    assert before.numel() < tensor.numel() / 100
    assert not torch.equal(fingerprint(tensor), before)


def test_a_nan_is_the_same_as_itself():
    tensor = torch.tensor([torch.nan, 1.0])
    assert has_same_bits(tensor, compact_copy(tensor))
