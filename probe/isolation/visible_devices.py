"""Keeps a program's own `CUDA_VISIBLE_DEVICES` from undoing `--device`. It may still choose among the GPUs."""

from __future__ import annotations

import os
from typing import Any

from .. import torch_api
from ..patches import Patches

VISIBLE = "CUDA_VISIBLE_DEVICES"


def keep_device(patches: Patches, device: str) -> None:
    if device == "cpu":
        _keep_hidden(patches)
    elif device == "cuda":
        _keep_visible(patches)


def _keep_hidden(patches: Patches) -> None:
    """`os.environ` shows the program what it has set. The driver reads the real environment."""
    put, unset = os.putenv, os.unsetenv
    # A process that the program has started may have been given another value.
    put(VISIBLE, "")
    patches.replace(os, "putenv", lambda name, value: None if _is_visible(name) else put(name, value))
    patches.replace(os, "unsetenv", lambda name: None if _is_visible(name) else unset(name))
    torch_api.count_no_gpus(patches)


def _keep_visible(patches: Patches) -> None:
    kind = type(os.environ)
    assign = kind.__setitem__

    def assign_unless_hiding(environ: Any, name: Any, value: Any) -> None:
        if not (_is_visible(name) and os.fsdecode(value).strip() in ("", "-1")):
            assign(environ, name, value)

    patches.replace(kind, "__setitem__", assign_unless_hiding)


def _is_visible(name: Any) -> bool:
    return name in (VISIBLE, VISIBLE.encode())
