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
    guarded = [scratch]

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if guarded and (event == "open" or event in AUDITED):
            _refuse_writes(scratch, event, args)

    sys.addaudithook(hook)
    patches.on_undo(guarded.clear)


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
    def mapped(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > index and isinstance(args[index], (str, bytes, os.PathLike)):
            args = (*args[:index], mapping(args[index]), *args[index + 1 :])
        elif isinstance(kwargs.get(keyword), (str, bytes, os.PathLike)):
            kwargs[keyword] = mapping(kwargs[keyword])
        return real(*args, **kwargs)

    _replace(patches, owner, name, mapped)


def _redirect_opening(patches: Patches, scratch: Scratch) -> None:
    def open_file(real: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):
            return real(file, mode, *args, **kwargs)
        writes = any(letter in mode for letter in "wax+")
        return real(
            scratch.for_writing(file, keep="w" not in mode) if writes else scratch.for_reading(file),
            mode,
            *args,
            **kwargs,
        )

    def open_descriptor(real: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        place = (
            scratch.for_writing(path, keep=not flags & os.O_TRUNC) if flags & WRITE_FLAGS else scratch.for_reading(path)
        )
        return real(place, flags, *args, **kwargs)

    _replace(patches, builtins, "open", open_file)
    patches.replace(io, "open", builtins.open)
    _replace(patches, os, "open", open_descriptor)


def _redirect_entries(patches: Patches, scratch: Scratch) -> None:
    def name(path: Any) -> str:
        return scratch.absolute(path, follow=False)

    def delete_tree(real: Callable[..., Any], path: Any, ignore_errors: bool = False, *_: Any, **__: Any) -> None:
        with contextlib.suppress(*([OSError] if ignore_errors else [])):
            scratch.delete_tree(name(path))

    def stat(real: Callable[..., Any], path: Any, **options: Any) -> Any:
        return real(scratch.for_reading(path, options.get("follow_symlinks", True)), **options)

    new_entry = functools.partial(scratch.for_writing, keep=False, follow=False)
    changed_entry = functools.partial(scratch.for_writing, keep=True)
    for function in ("remove", "unlink", "rmdir"):
        _replace(
            patches, os, function, lambda real, path, **_: scratch.delete(name(path), folder=real.__name__ == "rmdir")
        )
    for function in ("rename", "replace"):
        _replace(patches, os, function, lambda _, src, dst, **__: scratch.move(name(src), name(dst)))
    for function in ("chmod", "chown", "utime", "truncate", "setxattr"):
        _map_argument(patches, os, function, 0, "path", changed_entry)
    for function in ("access", "chdir", "listxattr", "getxattr"):
        _map_argument(patches, os, function, 0, "path", scratch.for_reading)
    for function in ("lstat", "readlink"):
        _map_argument(patches, os, function, 0, "path", functools.partial(scratch.for_reading, follow=False))
    _map_argument(patches, os, "mkdir", 0, "path", new_entry)
    _map_argument(patches, os, "symlink", 1, "dst", new_entry)
    _replace(patches, os, "link", lambda _, src, dst, **__: shutil.copyfile(src, dst))
    _replace(patches, os, "stat", stat)
    _replace(patches, os, "getcwd", lambda real: scratch.as_seen(real()))
    _replace(patches, shutil, "rmtree", delete_tree)


class _Entry:
    """Stands in for `os.DirEntry`, which cannot be built."""

    def __init__(self, folder: Any, name: str) -> None:
        self.name, self.path = name, os.path.join(os.fsdecode(folder), name)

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
        return (
            not isinstance(path, (int, bytes))
            and not scratch.is_unused()
            and scratch.is_layered(scratch.absolute(path))
        )

    def list_names(real: Callable[..., Any], path: Any = ".") -> Any:
        return scratch.names_in(scratch.absolute(path)) if is_layered(path) else real(scratch.for_reading(path))

    def scan(real: Callable[..., Any], path: Any = ".") -> Any:
        return (
            _Listing([_Entry(path, name) for name in os.listdir(path)])
            if is_layered(path)
            else real(scratch.for_reading(path))
        )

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
        return (
            path
            if os.fsdecode(path) in ("", ":memory:") or os.fsdecode(path).startswith("file:")
            else scratch.for_writing(path, keep=True)
        )

    overlay.after_import["safetensors"] = safetensors
    for name in ("sqlite3", "sqlite3.dbapi2"):
        overlay.after_import[name] = lambda module: _map_argument(patches, module, "connect", 0, "database", database)
        if name in sys.modules:
            overlay.after_import[name](sys.modules[name])


def _refuse_writes(scratch: Scratch, event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(args[0], str):
        scratch.note_opened(args[0])
    for index in AUDITED.get(event, (0,) if event == "open" and args[2] & WRITE_FLAGS else ()):
        path = args[index]
        if not isinstance(path, int) and not scratch.is_writable(os.path.abspath(os.fsdecode(path))):
            raise PermissionError(errno.EACCES, "safegrad cannot send this write to scratch space", path)
