"""The settings and the rules of accelerators."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from __future__ import annotations

from typing import Any

import torch

from ..patches import Patches


def may_use_tf32() -> bool:
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        # The program has used `fp32_precision`, after which the older flags refuse to be read.
        return True


def load_cuda_checkpoints_in_place(patches: Patches) -> None:
    """Leaves on the CPU the storages that a checkpoint places on a GPU."""

    def restore(storage: Any, location: str) -> Any:
        return storage if location.startswith("cuda") else None

    serialization = torch.serialization
    # Nothing can be unregistered, so the entry goes into a copy. The lowest priority number is asked first.
    patches.replace(serialization, "_package_registry", list(serialization._package_registry))
    serialization.register_package(0, lambda _: None, restore)
