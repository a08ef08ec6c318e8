"""How the stand-in spells a GPU: `cuda:1` is `cpu:1`, which torch takes for the CPU."""

from __future__ import annotations

from typing import Any

import torch

# The index that stands for a bare `cuda`, which is whichever GPU is the current one.
CURRENT = 127


def gpu_named(device: Any) -> int | None:
    """The index of the GPU that a device argument names. None for any other device, or any other value."""
    if type(device) is int:
        return device
    if isinstance(device, torch.device):
        kind, index = device.type, device.index
    elif isinstance(device, str):
        kind, _, digits = device.partition(":")
        index = int(digits) if digits.isdigit() else None
    else:
        return None
    if kind == "cuda":
        return CURRENT if index is None else index
    return index if kind == "cpu" else None


def on_cpu(device: Any) -> Any:
    return device if gpu_named(device) is None else "cpu"
