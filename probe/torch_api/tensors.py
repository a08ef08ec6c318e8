"""What lies inside a tensor: its storage, its version, and the wrappers around it."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from __future__ import annotations

import torch


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a compiler's stand-in, without values."""
    tensor = unwrapped(tensor)
    if type(tensor).__name__ in ("FakeTensor", "FunctionalTensor"):
        return True
    return torch._is_functional_tensor(tensor) or tensor.is_meta


def has_values(tensor: torch.Tensor) -> bool:
    """False for a stand-in, and for a tensor whose storage sharding has freed."""
    if is_lazy(tensor) or is_traced(tensor) or tensor.is_nested:
        return False
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or not tensor.numel():
        # These may have no address, though nothing is missing.
        return True
    return bool(address(unwrapped(tensor)))


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a lazy module, and has no shape yet."""
    return isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)


def version(tensor: torch.Tensor) -> int:
    """How often a tensor's storage was written in place. An inference tensor has no counter."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def address(tensor: torch.Tensor) -> int:
    """Where a tensor's storage starts, or 0 for a tensor that has none of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0
