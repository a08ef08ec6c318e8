"""Sends to scratch space the files that torch, safetensors and SQLite open in C++, Rust and C."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import torch

from .. import torch_api
from ..patches import Patches
from .errors import PATH_TYPES
from .overlay import Overlay
from .scratch import Scratch

# SQLite keeps these beside a database. The first holds what was committed last.
SQLITE_SUFFIXES = ("-wal", "-shm", "-journal")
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
        _map_argument(patches, module, "connect", 0, "database", functools.partial(_database, scratch))

    def rendezvous(module: Any) -> None:
        _map_argument(patches, module, "FileStore", 0, "file_name", functools.partial(scratch.for_writing, keep=True))

    patchers = {
        "safetensors": safetensors,
        "sqlite3": sqlite,
        "sqlite3.dbapi2": sqlite,
        "torch.distributed.rendezvous": rendezvous,
    }
    for name, patch in patchers.items():
        overlay.after_import[name] = patch
        if name in sys.modules:
            patch(sys.modules[name])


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


def _database(scratch: Scratch, database: Any) -> Any:
    name = os.fsdecode(database)
    if not name.startswith("file:"):
        return _database_file(scratch, name)
    uri = urlsplit(name)
    if "mode=memory" in uri.query:
        return database
    return f"file:{quote(_database_file(scratch, unquote(uri.path)), safe='/:')}?{uri.query}"


def _database_file(scratch: Scratch, name: str) -> str:
    # To SQLite these are no paths: a temporary database, and one in memory.
    if name in ("", ":memory:"):
        return name
    try:
        entry = scratch.find(name)
    except OSError:
        return name  # for SQLite's own error
    for suffix in SQLITE_SUFFIXES:
        scratch.for_writing(entry.name + suffix, keep=True)
        # SQLite deletes the copy unseen, which must not bring the real one back.
        scratch.hide(entry.name + suffix)
    return scratch.for_writing(entry.name, keep=True)
