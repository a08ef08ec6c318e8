"""The settings and the rules of accelerators."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..patches import Patches

AUTOCAST = ("cpu", "cuda", "mps", "xpu")
HALF_EPSILONS = {dtype: torch.finfo(dtype).eps for dtype in (torch.float16, torch.bfloat16)}
TF32_EPSILON = 2.0**-10  # TF32 keeps ten bits of the mantissa


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether reading it waits for no device."""
    return tensor.is_cpu


def is_lazy_device(tensor: torch.Tensor) -> bool:
    """On XLA, reading a number splits the step's graph, and has it compiled again. Meta tensors have no numbers."""
    return tensor.device.type in ("xla", "lazy", "hpu", "meta")


def is_capturing() -> bool:
    """While a CUDA graph is captured, no kernel runs, and waiting for one is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def fetch(tensors: list[torch.Tensor]) -> list[list[Any]]:
    """The elements of each tensor, with one wait for each device and type."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor.reshape(-1))
    elements = {key: iter(torch.cat(group).tolist()) for key, group in groups.items()}
    return [list(itertools.islice(elements[each.device, each.dtype], each.numel())) for each in tensors]


def may_round_products(devices: list[str]) -> bool:
    """Whether float32 products and convolutions may be done in TF32 or bfloat16."""
    try:
        is_lowered = torch.get_float32_matmul_precision() != "highest"
        return is_lowered or ("cuda" in devices and torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        # The program has used `fp32_precision`, after which the older settings refuse to be read.
        return True


def coarsest_of(dtypes: Iterable[torch.dtype], devices: list[str]) -> float:
    """The largest rounding error of half-precision or TF32 arithmetic, or 0."""
    errors = [HALF_EPSILONS[dtype] for dtype in dtypes if dtype in HALF_EPSILONS]
    return max(errors, default=TF32_EPSILON if may_round_products(devices) else 0.0)


def autocast_types() -> dict[str, torch.dtype]:
    """The device types for which autocast is on, each with the type that it casts to."""
    if not hasattr(torch, "get_autocast_dtype"):  # before torch 2.4
        states = {
            "cpu": (torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()),
            "cuda": (torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()),
        }
        return {device: dtype for device, (is_on, dtype) in states.items() if is_on}
    return {device: torch.get_autocast_dtype(device) for device in AUTOCAST if torch.is_autocast_enabled(device)}


@contextlib.contextmanager
def autocasting(types: dict[str, torch.dtype]) -> Iterator[None]:
    """Puts autocast as `autocast_types` once found it. Its cache would hold weights from before a step."""
    with contextlib.ExitStack() as stack:
        for device in autocast_types().keys() - types.keys():
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype in types.items():
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield


def pin_cudnn(patches: Patches, name: str, value: bool) -> None:
    """Sets `torch.backends.cudnn.benchmark` or its like, and ignores what the program sets it to."""
    patches.replace(torch.backends.cudnn, name, value)
    patches.replace(vars(type(torch.backends.cudnn))[name], "setter", lambda _: None)
    # `cudnn.flags` goes past the attribute.
    patches.replace(torch._C, f"_set_cudnn_{name}", lambda _: None)


def leave_memory_unfilled(patches: Patches) -> None:
    """Since torch 2.1, deterministic algorithms fill `torch.empty` with NaN, and `0 * empty` is then no longer 0."""
    settings = getattr(torch.utils, "deterministic", None)
    if settings is not None:
        patches.replace(settings, "fill_uninitialized_memory", False)


def count_no_gpus(patches: Patches) -> None:
    """`device_count` reads `os.environ`, and not the environment that the driver sees."""
    patches.replace(torch.cuda, "_parse_visible_devices", list)


def load_on_cpu(patches: Patches, takes: Callable[[Any, str], bool]) -> None:
    """Leaves a checkpoint's storage on the CPU if `takes(storage, location)`."""

    def restore(storage: Any, location: str) -> Any:
        return storage if takes(storage, location) else None

    serialization = torch.serialization
    # Nothing can be unregistered, so the entry goes into a copy. The lowest priority number is asked first.
    patches.replace(serialization, "_package_registry", list(serialization._package_registry))
    serialization.register_package(0, lambda _: None, restore)
