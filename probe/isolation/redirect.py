"""Sends a program's file operations to scratch space, and refuses the writes that get past."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..patches import Patches
from ..protocol import Plan
from .overlay import Overlay
from .scratch import Scratch

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
PATH_TYPES = (str, bytes, os.PathLike)
# For each audited event: which of its arguments are written to.
AUDITED = {
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.mkdir": (0,),
    "os.truncate": (0,),
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
    "os.chmod": (0,),
    "os.utime": (0,),
    "os.chown": (0,),
}


def redirect_writes(patches: Patches, plan: Plan, overlay: Overlay) -> Scratch:
    scratch = Scratch(plan["scratch"], plan["writable"])
    scratch.lay(plan["layered"])
    patches.replace(sys, "dont_write_bytecode", True)
    _redirect_opening(patches, scratch)
    _redirect_entries(patches, scratch)
    _redirect_listing(patches, scratch)
    _redirect_native_writers(patches, scratch, overlay)
    _audit(patches, scratch)
    return scratch


def _audit(patches: Patches, scratch: Scratch) -> None:
    """Python cannot remove an audit hook, so undoing it only switches it off."""
    is_on = True

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if is_on and (event == "open" or event in AUDITED):
            _refuse_writes(scratch, event, args)

    def switch_off() -> None:
        nonlocal is_on
        is_on = False

    sys.addaudithook(hook)
    patches.on_undo(switch_off)


def _replace(patches: Patches, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the real function first. Calls relative to an open folder are left to the audit hook."""
    real = getattr(owner, name, None)
    if real is None:
        return

    @functools.wraps(real)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if any(key.endswith("dir_fd") and value is not None for key, value in kwargs.items()):
            return real(*args, **kwargs)
        return replacement(real, *args, **kwargs)

    patches.replace(owner, name, redirected)


def _map_argument(
    patches: Patches, owner: Any, name: str, index: int, keyword: str, mapping: Callable[[Any], Any]
) -> None:
    """Passes a path through `mapping`, whether it is given by position or by keyword."""

    def mapped(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > index and isinstance(args[index], PATH_TYPES):
            args = (*args[:index], mapping(args[index]), *args[index + 1 :])
        elif isinstance(kwargs.get(keyword), PATH_TYPES):
            kwargs[keyword] = mapping(kwargs[keyword])
        return real(*args, **kwargs)

    _replace(patches, owner, name, mapped)


def _redirect_opening(patches: Patches, scratch: Scratch) -> None:
    def open_file(real: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):
            return real(file, mode, *args, **kwargs)
        if any(letter in mode for letter in "wax+"):
            place = scratch.for_writing(file, keep="w" not in mode)
        else:
            place = scratch.for_reading(file)
        return real(place, mode, *args, **kwargs)

    def open_descriptor(real: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & WRITE_FLAGS:
            place = scratch.for_writing(path, keep=not flags & os.O_TRUNC)
        else:
            place = scratch.for_reading(path)
        return real(place, flags, *args, **kwargs)

    _replace(patches, builtins, "open", open_file)
    patches.replace(io, "open", builtins.open)
    _replace(patches, os, "open", open_descriptor)


def _redirect_entries(patches: Patches, scratch: Scratch) -> None:
    def name(path: Any) -> str:
        return scratch.absolute(path, follow=False)

    def delete_tree(real: Callable[..., Any], path: Any, ignore_errors: bool = False, *_: Any, **__: Any) -> None:
        try:
            scratch.delete_tree(name(path))
        except OSError:
            if not ignore_errors:
                raise

    def delete(real: Callable[..., Any], path: Any, **_: Any) -> None:
        scratch.delete(name(path), folder=real.__name__ == "rmdir")

    def move(_: Callable[..., Any], src: Any, dst: Any, **__: Any) -> None:
        scratch.move(name(src), name(dst))

    def stat(real: Callable[..., Any], path: Any, **options: Any) -> Any:
        return real(scratch.for_reading(path, options.get("follow_symlinks", True)), **options)

    new_entry = functools.partial(scratch.for_writing, keep=False, follow=False)
    changed_entry = functools.partial(scratch.for_writing, keep=True)
    link_itself = functools.partial(scratch.for_reading, follow=False)

    for function in ("remove", "unlink", "rmdir"):
        _replace(patches, os, function, delete)
    for function in ("rename", "replace"):
        _replace(patches, os, function, move)
    for function in ("chmod", "chown", "utime", "truncate", "setxattr"):
        _map_argument(patches, os, function, 0, "path", changed_entry)
    for function in ("access", "chdir", "listxattr", "getxattr"):
        _map_argument(patches, os, function, 0, "path", scratch.for_reading)
    for function in ("lstat", "readlink"):
        _map_argument(patches, os, function, 0, "path", link_itself)
    _map_argument(patches, os, "mkdir", 0, "path", new_entry)
    _map_argument(patches, os, "symlink", 1, "dst", new_entry)
    # A write through a hard link in scratch space would reach the real file.
    _replace(patches, os, "link", lambda _, src, dst, **__: shutil.copyfile(src, dst))
    _replace(patches, os, "stat", stat)
    _replace(patches, os, "getcwd", lambda real: scratch.as_seen(real()))
    _replace(patches, shutil, "rmtree", delete_tree)


class _Entry:
    """Stands in for `os.DirEntry`, which cannot be built."""

    def __init__(self, folder: Any, name: str) -> None:
        self.name = name
        self.path = os.path.join(os.fsdecode(folder), name)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return Path(self.path).is_symlink()

    def is_junction(self) -> bool:
        return False

    def stat(self, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)


class _Listing(contextlib.AbstractContextManager):
    """Stands in for what `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self.entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self.entries)

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        self.entries = iter(())


def _redirect_listing(patches: Patches, scratch: Scratch) -> None:
    def is_layered(path: Any) -> bool:
        if isinstance(path, (int, bytes)) or scratch.is_unused():
            return False
        return scratch.is_layered(scratch.absolute(path))

    def list_names(real: Callable[..., Any], path: Any = ".") -> Any:
        if is_layered(path):
            return scratch.names_in(scratch.absolute(path))
        return real(scratch.for_reading(path))

    def scan(real: Callable[..., Any], path: Any = ".") -> Any:
        if is_layered(path):
            return _Listing([_Entry(path, name) for name in os.listdir(path)])
        return real(scratch.for_reading(path))

    _replace(patches, os, "listdir", list_names)
    _replace(patches, os, "scandir", scan)


def _redirect_native_writers(patches: Patches, scratch: Scratch, overlay: Overlay) -> None:
    """These open their files in C++ or Rust."""

    def fresh(path: Any) -> Any:
        scratch.note_opened(scratch.absolute(path))
        return scratch.for_writing(path, keep=False)

    _map_argument(patches, torch, "save", 1, "f", fresh)
    _map_argument(patches, torch.jit, "save", 1, "f", fresh)
    _map_argument(patches, vars(torch.jit)["RecursiveScriptModule"], "save", 1, "f", fresh)
    _map_argument(patches, torch.jit.ScriptModule, "save", 1, "f", fresh)
    _map_argument(patches, torch, "load", 0, "f", scratch.for_reading)
    _map_argument(patches, torch.jit, "load", 0, "f", scratch.for_reading)

    def safetensors(module: Any) -> None:
        _map_argument(patches, module, "serialize_file", 1, "filename", fresh)
        _map_argument(patches, module, "safe_open", 0, "filename", scratch.for_reading)

    def database(path: Any) -> Any:
        name = os.fsdecode(path)
        # To SQLite these are no paths: a temporary database, one in memory, and a URI.
        if name in ("", ":memory:") or name.startswith("file:"):
            return path
        return scratch.for_writing(path, keep=True)

    def sqlite(module: Any) -> None:
        _map_argument(patches, module, "connect", 0, "database", database)

    overlay.after_import["safetensors"] = safetensors
    for name in ("sqlite3", "sqlite3.dbapi2"):
        overlay.after_import[name] = sqlite
        if name in sys.modules:
            sqlite(sys.modules[name])


def _refuse_writes(scratch: Scratch, event: str, args: tuple[Any, ...]) -> None:
    if event != "open":
        for index in AUDITED[event]:
            _require_writable(scratch, args[index])
        return
    path, flags = args[0], args[2]
    if isinstance(path, str):
        scratch.note_opened(path)
    if flags & WRITE_FLAGS:
        _require_writable(scratch, path)


def _require_writable(scratch: Scratch, path: Any) -> None:
    if isinstance(path, int):  # a file that is open already
        return
    if not scratch.is_writable(os.path.abspath(os.fsdecode(path))):
        raise PermissionError(errno.EACCES, "safegrad cannot send this write to scratch space", path)
