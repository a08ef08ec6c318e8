"""Sends to scratch space the files that torch, safetensors and SQLite open in C++, Rust and C."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_api
from ..patches import Patches
from . import databases
from .errors import PATH_TYPES
from .overlay import Overlay
from .scratch import Scratch

Mapping = Callable[[Any], Any]


def redirect_native_files(patches: Patches, scratch: Scratch, overlay: Overlay) -> None:
    def fresh(path: Any) -> str:
        scratch.note_opened(os.fsdecode(path))
        return scratch.for_writing(path, keep=False)

    def existing(path: Any) -> Any:
        scratch.note_opened(os.fsdecode(path))
        return scratch.for_reading(path)

    torch_api.map_archive_paths(patches, fresh, existing)
    for owner in (torch.jit, torch.jit.ScriptModule, vars(torch.jit)["RecursiveScriptModule"]):
        _map_argument(patches, owner, "save", 1, "f", fresh)
    _map_argument(patches, torch, "load", 0, "f", existing)
    _map_argument(patches, torch.jit, "load", 0, "f", existing)

    def safetensors(module: Any) -> None:
        _map_argument(patches, module, "serialize_file", 1, "filename", fresh)
        _map_argument(patches, module, "safe_open", 0, "filename", existing)

    def sqlite(module: Any) -> None:
        # `sqlite3` takes the function from `sqlite3.dbapi2`, which may have it redirected already.
        if not hasattr(module.connect, "__wrapped__"):
            patches.replace(module, "connect", databases.redirected(module.connect, scratch))

    def rendezvous(module: Any) -> None:
        _map_argument(patches, module, "FileStore", 0, "file_name", functools.partial(scratch.for_writing, keep=True))

    patchers = {
        "safetensors": safetensors,
        "sqlite3": sqlite,
        "sqlite3.dbapi2": sqlite,
        "torch.distributed.rendezvous": rendezvous,
    }
    for name, patch in patchers.items():
        overlay.once_imported(name, patch)


def _map_argument(patches: Patches, owner: Any, name: str, index: int, keyword: str, mapping: Mapping) -> None:
    """Passes a path through `mapping`, whether it is given by position or by keyword."""
    function = getattr(owner, name, None)
    if function is None:
        return

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if len(args) > index and isinstance(args[index], PATH_TYPES):
            args = (*args[:index], mapping(args[index]), *args[index + 1 :])
        elif isinstance(kwargs.get(keyword), PATH_TYPES):
            kwargs[keyword] = mapping(kwargs[keyword])
        return function(*args, **kwargs)

    patches.replace(owner, name, mapped)
