"""Runs a program in float64, whatever precision it asks for. Autocast leaves float64 alone."""

from __future__ import annotations

from typing import Any

import torch

from .. import torch_api
from .history import map_tensors

NARROW = (torch.float16, torch.bfloat16, torch.float32)
NARROWING = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.float)
WRITING = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def install() -> None:
    torch.set_default_dtype(torch.float64)
    torch.FloatTensor = torch.DoubleTensor
    torch_api.disable_grad_scalers()
    from_numpy = torch.from_numpy
    # No mode sees this one.
    torch.from_numpy = lambda array: _widened(from_numpy(array))


def widen(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    name = getattr(func, "__name__", "")
    func = torch.Tensor.double if func in NARROWING else func
    # A copy of a tensor that is written to, or only viewed, would not share its memory.
    keeps_first = name in WRITING or name == "__getitem__" or (name.endswith("_") and not name.endswith("__"))
    args = (*args[:keeps_first], *map(_argument, args[keeps_first:]))
    return func, args, {key: value if key == "out" else _argument(value) for key, value in kwargs.items()}


def _argument(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value in NARROW else value
    return map_tensors(_widened, value)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype in NARROW else tensor
