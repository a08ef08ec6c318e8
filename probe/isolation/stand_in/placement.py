"""Knows which tensors would be on which GPU, so that a move copies exactly when it would there.

A copy too many hides a write to a saved tensor. One too few makes a reused staging buffer look like such a write.

A GPU is spelled as a CPU with an index: `cuda:1` becomes `cpu:1`, which torch takes for the CPU.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ... import places, torch_api
from ...blame import OURS
from ...log.history import tensors_in

# The index that stands for a bare `cuda`, which is whichever GPU is the current one.
CURRENT = 127

HOST = -1  # in place of a GPU's index
MOVES = frozenset(("to", "cpu", "type", "type_as", "as_tensor"))
MODULE_FILE = os.path.join("nn", "modules", "module.py")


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


class Placement(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.gpus = torch_api.ByStorage()
        self.current = 0  # as `torch.cuda.set_device` says
        self.default = HOST  # as `torch.set_default_device` says

    def resolve(self, device: Any) -> int:
        """Where a device argument puts a tensor."""
        gpu = gpu_named(device)
        if gpu is None:
            return HOST
        return self.current if gpu == CURRENT else gpu

    def where(self, tensors: Iterable[torch.Tensor]) -> int:
        """The GPU of the first that is on one."""
        for tensor in tensors:
            if (gpu := self.gpus.get(tensor)) is not None:
                return gpu
        return HOST

    def put(self, tensor: torch.Tensor, gpu: int) -> None:
        if gpu != HOST:
            self.gpus.set(tensor, gpu)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if func is torch.Tensor.pin_memory:
            return args[0].clone()
        if func is torch.Tensor.record_stream:
            return None
        device = kwargs.get("device")
        if device is not None:
            kwargs["device"] = on_cpu(device)
        if func is torch.Tensor.to and len(args) > 1 and _is_device(args[1]):
            device = args[1]
            args = (args[0], on_cpu(device), *args[2:])
        if torch_api.is_compiling():
            # Nothing has a storage here.
            return func(*args, **kwargs)

        name = getattr(func, "__name__", "")
        if name in MOVES and args:
            return self._move(func, args, kwargs, device)
        result = func(*args, **kwargs)
        if name == "__get__" and isinstance(result, torch.device):
            return self._device_of(args[0], result)
        if results := tensors_in(result):
            with torch_api.unobserved():
                self._place(results, tensors_in([*args, *kwargs.values()], depth=3), device)
        return result

    def _place(self, results: list[torch.Tensor], inputs: list[torch.Tensor], device: Any) -> None:
        if device is not None and (gpu_named(device) is not None or _is_meant()):
            gpu = self.resolve(device)
        else:
            gpu = self.where(inputs) if inputs else self.default
        if gpu == HOST:
            return
        # A view, and a tensor that was written to, stay where they are.
        given = {storage for tensor in inputs for storage in torch_api.storage_identities(tensor)}
        for result in results:
            if given.isdisjoint(torch_api.storage_identities(result)):
                self.put(result, gpu)

    def _move(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        name = func.__name__
        sources = [args[0]] if isinstance(args[0], torch.Tensor) else []
        start = self.where(sources)
        others = tensors_in([*args[1:], *kwargs.values()])
        goal = self.where(others) if others else start
        if name == "cpu" or (device is not None and (gpu_named(device) is not None or _is_meant())):
            goal = self.resolve(device)
        elif name == "type":
            kind = kwargs.pop("dtype", args[1] if len(args) > 1 else None)
            if kind is None:
                return self._type_of(args[0], start)
            kind, goal = self._host_type(kind, start)
            args = (args[0], kind, *args[2:])
        elif not sources:
            goal = self.default

        result = func(*args, **kwargs)
        # An array may be shared too.
        may_share = not sources or torch_api.storage_identities(result) == torch_api.storage_identities(sources[0])
        if goal != start and may_share:
            result = result.clone()
        self.put(result, goal)
        return result

    def _host_type(self, kind: Any, start: int) -> tuple[Any, int]:
        """For an argument of `Tensor.type`: its like on the CPU, and where it puts the tensor."""
        if isinstance(kind, torch.dtype):
            return kind, start
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        if ".cuda." not in name:
            return kind, HOST
        return name.replace(".cuda.", "."), self.current if start == HOST else start

    def _type_of(self, tensor: torch.Tensor, gpu: int) -> str:
        name = str(tensor.type())
        return name.replace("torch.", "torch.cuda.") if gpu != HOST and _is_meant() else name

    def _device_of(self, tensor: torch.Tensor, real: torch.device) -> torch.device:
        gpu = self.where([tensor])
        return torch.device("cpu", gpu) if gpu != HOST and places.is_users(_caller()) else real


def _is_device(argument: Any) -> bool:
    return isinstance(argument, (str, torch.device)) or type(argument) is int


def _is_meant() -> bool:
    """Whether "cpu" means the host. torch's own code is told that every tensor is there, and passes that on."""
    caller = _caller()
    return places.is_users(caller) or caller.endswith(MODULE_FILE)


def _caller() -> str:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(OURS):
        frame = frame.f_back
    return frame.f_code.co_filename
