"""What a program asks of `torch.cuda`, answered without a GPU. `is_available` still says no."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ... import torch_api
from ...patches import Patches, after_import
from ...threads import Threads
from .placement import CURRENT, HOST, Placement, gpu_named, on_cpu

NAME = "CPU in place of CUDA"
CAPABILITY = (8, 0)
MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
PROPERTIES = SimpleNamespace(name=NAME, major=8, minor=0, total_memory=MEMORY, multi_processor_count=1)
# Functions that need a GPU, and what they give without one.
ANSWERS = {
    "init": None,
    "synchronize": None,
    "ipc_collect": None,
    "reset_peak_memory_stats": None,
    "reset_max_memory_allocated": None,
    "set_per_process_memory_fraction": None,
    "get_device_name": NAME,
    "get_device_capability": CAPABILITY,
    "get_device_properties": PROPERTIES,
    "is_bf16_supported": True,
    "mem_get_info": (MEMORY, MEMORY),
    "memory_summary": "",
}
TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def install(patches: Patches, threads: Threads) -> None:
    placement = Placement()
    patches.enter(placement)
    threads.installers.append(lambda own: own.enter(placement))
    torch_api.load_on_cpu(patches, functools.partial(_restore, placement))
    for name, answer in ANSWERS.items():
        patches.replace(torch.cuda, name, _answering(answer))
    _choose_devices(patches, placement)
    _make_tensors(patches, placement)
    _run_in_order(patches)
    _take_device_types(patches)


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


def _restore(placement: Placement, storage: Any, location: str) -> bool:
    """Whether a checkpoint places this storage on a GPU."""
    if gpu_named(location) is None:
        return False
    placement.put(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), placement.resolve(location))
    return True


def _choose_devices(patches: Patches, placement: Placement) -> None:
    def set_device(device: Any) -> None:
        if placement.resolve(device) > HOST:
            placement.current = placement.resolve(device)

    @contextlib.contextmanager
    def on_device(device: Any) -> Iterator[None]:
        before = placement.current
        set_device(device)
        try:
            yield
        finally:
            placement.current = before

    set_default = torch.set_default_device

    def set_default_device(device: Any) -> None:
        placement.default = placement.resolve(device)
        if placement.default == HOST:
            set_default(device)

    patches.replace(torch.cuda, "set_device", set_device)
    patches.replace(torch.cuda, "current_device", lambda: placement.current)
    patches.replace(torch.cuda, "device", on_device)
    patches.replace(torch, "set_default_device", set_default_device)


def _make_tensors(patches: Patches, placement: Placement) -> None:
    def cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
        gpu = gpu_named(device)
        return tensor.to(f"cpu:{CURRENT if gpu is None else gpu}", **options)

    class CudaType(type):
        """The class of `torch.cuda.FloatTensor` and its like."""

        def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
            return cuda(getattr(torch, cls.__name__)(*args), device)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, getattr(torch, cls.__name__)) and placement.where([instance]) != HOST

    set_default = torch.set_default_tensor_type

    def set_default_tensor_type(kind: Any) -> None:
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        placement.default = placement.current if ".cuda." in name else HOST
        set_default(name.replace(".cuda.", "."))

    patches.replace(torch.Tensor, "cuda", cuda)
    patches.replace(torch, "set_default_tensor_type", set_default_tensor_type)
    for name in (f"{kind}Tensor" for kind in TENSOR_TYPES):
        patches.replace(torch.cuda, name, CudaType(name, (), {"__module__": "torch.cuda"}))


class CudaEvent:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: CudaEvent) -> float:
        return (end.seconds - self.seconds) * 1000

    query = _answering(True)
    wait = synchronize = _answering(None)


class CudaStream:
    def record_event(self, event: CudaEvent | None = None) -> CudaEvent:
        event = event or CudaEvent()
        event.record()
        return event

    query = _answering(True)
    __init__ = __enter__ = __exit__ = wait_stream = wait_event = synchronize = _answering(None)


def _run_in_order(patches: Patches) -> None:
    """The CPU has done each operation when it returns, so there is nothing to wait for."""
    patches.replace(torch.cuda, "Event", CudaEvent)
    for name in ("Stream", "stream", "current_stream", "default_stream"):
        patches.replace(torch.cuda, name, CudaStream)


def _take_device_types(patches: Patches) -> None:
    """Autocast and GradScaler switch themselves off for a CUDA that is not there."""
    for kind, keyword in ((torch.autocast, "device_type"), (getattr(torch.amp, "GradScaler", None), "device")):
        if kind is not None:
            patches.replace(kind, "__init__", _mapping(kind.__init__, 1, keyword, _as_cuda))

    generator = torch.Generator

    class GeneratorType(type):
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return generator(on_cpu(device))

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, generator)

    def map_meshes(module: Any) -> None:
        mapped = _mapping(module.init_device_mesh, 0, "device_type", on_cpu)
        patches.replace(module, "init_device_mesh", mapped)
        patches.replace(torch.distributed, "init_device_mesh", mapped)

    patches.replace(torch, "Generator", GeneratorType("Generator", (), {}))
    after_import(patches, "torch.distributed.device_mesh", map_meshes)


def _as_cuda(device: Any) -> Any:
    return device if gpu_named(device) is None else "cuda"


def _mapping(function: Callable[..., Any], position: int, keyword: str, convert: Callable[[Any], Any]) -> Any:
    """The function, with one of its arguments converted."""

    @functools.wraps(function)
    def mapping(*args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = convert(kwargs[keyword])
        elif len(args) > position:
            args = (*args[:position], convert(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return mapping
