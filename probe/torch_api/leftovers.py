"""What earlier training has left in a process: spent graphs, loaders' workers and compiled code."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from __future__ import annotations

import contextlib
from typing import Any

import torch

from .autograd import Node


def is_spent(node: Node) -> bool:
    """Whether a backward through it would meet a saved tensor that is freed or overwritten."""
    try:
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                getattr(node, name)
    except RuntimeError:
        return True
    return False


def cut_off(tensor: torch.Tensor) -> None:
    """Detaches a tensor for all who hold it."""
    if not tensor._is_view():
        tensor.detach_()
    elif hasattr(torch.utils, "swap_tensors"):
        # It refuses a tensor that a graph or a weak reference holds.
        with contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(tensor, tensor.detach())


def take_workers(loader: torch.utils.data.DataLoader[Any]) -> Any:
    """Makes a loader start its persistent workers afresh. The old ones are ended when the result is freed."""
    workers, loader._iterator = loader._iterator, None
    return workers


def run_eagerly() -> None:
    """Turns compilation off, also for code that has been compiled already."""
    if hasattr(getattr(torch, "compiler", None), "set_stance"):  # since torch 2.6
        torch.compiler.set_stance("force_eager")
    else:
        torch._dynamo.config.disable = True
