"""The archives that torch opens in C++."""

# pyright: reportAttributeAccessIssue=false
from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..patches import Patches


def map_archive_paths(patches: Patches, written: Callable[[str], str], read: Callable[[str], str]) -> None:
    """`torch.save`, `torch.export` and `torch.package` all look these two classes up when they are called."""
    patches.replace(torch._C, "PyTorchFileWriter", _mapping_path(torch._C.PyTorchFileWriter, written))
    patches.replace(torch._C, "PyTorchFileReader", _mapping_path(torch._C.PyTorchFileReader, read))


def _mapping_path(kind: Any, mapping: Callable[[str], str]) -> type:
    class Archive(kind):
        def __init__(self, target: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(mapping(target) if isinstance(target, str) else target, *args, **kwargs)

    return Archive
