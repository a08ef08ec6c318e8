"""Opens an SQLite database in place and read-only, or else its copy in scratch space. See `borrowing`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from .errors import PATH_TYPES
from .gates import real
from .notes import Notes
from .scratch import Entry, Scratch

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


def _entry(scratch: Scratch, path: str, options: dict[str, str]) -> Entry | None:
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
