"""Sends to scratch space the files that torch, safetensors and SQLite open in C++, Rust and C.

An SQLite database is first opened in place and read-only, and copied only if the run writes to it. See `borrowing`.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import torch

from .. import torch_api
from ..patches import Patches
from .gates import PATH_TYPES, real
from .notes import Notes
from .overlay import Overlay
from .scratch import FileEntry, Scratch

Mapping = Callable[[Any], Any]

# SQLite keeps these beside a database. The first holds what was committed last.
SUFFIXES = ("-wal", "-shm", "-journal")
WAL_VERSION = slice(18, 19)  # this byte of the header is 2 in a database that uses a write-ahead log
URI_POSITION = 6  # among the arguments of `connect` that follow the database

# The actions that an authorizer hears of, from sqlite3.h.
CREATING = {1, 2, 7, 8}  # an index, a table, a trigger, a view
CHANGING_ROWS = {9, 18, 23}  # DELETE, INSERT, UPDATE
CHANGING_SCHEMA = {10, 11, 16, 17, 26, 27, 28, 29, 30}  # DROP, ALTER, REINDEX, ANALYZE, and virtual tables
PRAGMA = 19
STORED_PRAGMAS = ("application_id", "auto_vacuum", "user_version")

Connect = Callable[..., Any]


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
            patches.replace(module, "connect", redirected(module.connect, scratch))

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


def redirected(connect: Connect, scratch: Scratch) -> Connect:
    @functools.wraps(connect)
    def connect_in_run(database: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(database, PATH_TYPES):
            return connect(database, *args, **kwargs)
        path, options = _parsed(os.fsdecode(database))
        entry = _entry(scratch, path, options)
        if entry is None:
            return connect(database, *args, **kwargs)

        scratch.note_opened(entry.name)
        reading = _options_for_reading(entry.source)
        borrowed = scratch.borrow(entry.name) if reading else None
        if reading and borrowed:
            uri = _uri(borrowed, {**options, **reading})
        else:
            uri = _uri(_copied(scratch, entry.name), options)

        if len(args) > URI_POSITION:
            connection = connect(uri, *args[:URI_POSITION], True, **kwargs)
        else:
            connection = connect(uri, *args, **{**kwargs, "uri": True})
        if borrowed and options.get("mode") != "ro":
            _watch_for_writes(connection, scratch.notes, borrowed)
        return connection

    return connect_in_run


def _parsed(name: str) -> tuple[str, dict[str, str]]:
    if not name.startswith("file:"):
        return name, {}
    uri = urlsplit(name)
    return unquote(uri.path), dict(parse_qsl(uri.query))


def _uri(path: str, options: dict[str, str]) -> str:
    return f"file:{quote(os.fsencode(path))}?{urlencode(options)}"


def _entry(scratch: Scratch, path: str, options: dict[str, str]) -> FileEntry | None:
    """None for a temporary database, one in memory, and a path that SQLite has an error of its own for."""
    if path in ("", ":memory:") or options.get("mode") == "memory":
        return None
    with contextlib.suppress(OSError):
        return scratch.find(path)
    return None


def _options_for_reading(path: str) -> dict[str, str] | None:
    """Those with which SQLite writes nothing at all. None if it has to, as to recover from a crash."""
    if real.access(path + "-wal", os.F_OK) and real.access(path + "-shm", os.F_OK):
        return {"mode": "ro", "readonly_shm": "1"}
    if any(_header(path + suffix).strip(b"\0") for suffix in ("-wal", "-journal")):
        return None
    # A reader would create the log.
    if _has_log(path):
        return {"mode": "ro", "immutable": "1"}
    return {"mode": "ro"}


def _has_log(path: str) -> bool:
    return _header(path)[WAL_VERSION] == b"\2"


def _header(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with contextlib.suppress(OSError), real.open_file(path, "rb") as stream:
        return stream.read(WAL_VERSION.stop)
    return b""


def _copied(scratch: Scratch, name: str) -> str:
    for suffix in SUFFIXES:
        scratch.for_writing(name + suffix, keep=True, may_add=False)
        # SQLite deletes the copy unseen, which must not bring the real one back.
        scratch.hide(name + suffix)
    return scratch.for_writing(name, keep=True, may_add=False)


def _watch_for_writes(connection: Any, notes: Notes, path: str) -> None:
    """The program may catch the error that a write gets. Only that error shows a rarer write, such as VACUUM."""
    notes.add("unwatched", path)
    existing = set()
    with contextlib.suppress(connection.Error):
        cursor = connection.cursor()
        cursor.row_factory = None
        existing.update(name for (name,) in cursor.execute("select name from sqlite_master"))
    has_log = _has_log(path)

    def writes(action: int, name: Any, value: Any) -> bool:
        if action in CREATING:
            return name not in existing  # many readers start with CREATE TABLE IF NOT EXISTS
        if action in CHANGING_ROWS:
            return not name.startswith("sqlite_")
        if action != PRAGMA or value is None:
            return action in CHANGING_SCHEMA
        if name.lower() == "journal_mode":
            return (value.lower() == "wal") != has_log
        return name.lower() in STORED_PRAGMAS

    def authorize(action: int, name: Any, value: Any, database: Any, _: Any) -> int:
        if database != "temp" and writes(action, name, value):
            notes.add("updated", path)
        return 0

    connection.set_authorizer(authorize)
