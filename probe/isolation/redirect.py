"""Sends the file operations of Python's standard library to scratch space."""

from __future__ import annotations

import abc
import contextlib
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..patches import Patches
from . import borrowing, gates
from .gates import PATH_TYPES, naming, path_of, real
from .scratch import Scratch, origin_of
from .system_calls import WRITE_FLAGS

EXCLUSIVE = os.O_CREAT | os.O_EXCL


def redirect_files(patches: Patches, scratch: Scratch) -> None:
    gates.install(patches)
    patches.replace(sys, "dont_write_bytecode", True)
    for name, redirected in _Redirection(scratch).functions().items():
        if name in gates.GATES:
            patches.replace(gates.GATES[name], "target", redirected)
    patches.replace(io, "FileIO", _redirected_file_class(scratch))


class _Redirection:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch

    def functions(self) -> dict[str, Callable[..., Any]]:
        """What runs behind each gate."""
        return {
            **{name: partial(self._read, name) for name in gates.READING},
            **{name: partial(self._change, name) for name in gates.CHANGING},
            **{name: partial(self._create, name) for name in gates.CREATING},
            **{name: partial(self._delete, name == "rmdir") for name in gates.REMOVING},
            **dict.fromkeys(gates.MOVING, self._move),
            "chdir": self._enter,
            "getcwd": lambda: self.scratch.as_seen(real.getcwd()),
            "link": self._link,
            "listdir": self._list,
            "lstat": partial(self._read, "stat", follow_symlinks=False),
            "open": self._open_descriptor,
            "open_file": self._open_file,
            "readlink": self._read_link,
            "scandir": self._scan,
            "symlink": self._make_symlink,
        }

    def _open_file(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, PATH_TYPES):
            return real.open_file(file, mode, *args, **kwargs)
        given = os.fspath(file)
        with naming(given):
            if opener := kwargs.get("opener"):
                # The opener's own calls are redirected. The audit hook would refuse the name before they are made.
                kwargs["opener"] = lambda _, flags: opener(given, flags)
                stream = real.open_file(os.devnull, mode, *args, **kwargs)
            elif "r" in mode and "+" in mode and (borrowed := self.scratch.borrow(given)):
                stream = borrowing.opened(self.scratch.notes, borrowed, mode, *args, **kwargs)
            else:
                stream = real.open_file(place_for_mode(self.scratch, given, mode), mode, *args, **kwargs)
        buffer = getattr(stream, "buffer", stream)
        getattr(buffer, "raw", buffer).name = given
        return stream

    def _open_descriptor(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        follow = not flags & os.O_NOFOLLOW
        with naming(path):
            name = _joined(dir_fd, path)
            if flags & EXCLUSIVE == EXCLUSIVE:
                place = self.scratch.for_creating(name)
            elif flags & WRITE_FLAGS:
                place = self.scratch.for_writing(name, not flags & os.O_TRUNC, follow)
            else:
                place = self.scratch.for_reading(name, follow)
            return real.open(place, flags, mode)

    def _read(self, function: str, path: Any = ".", *args: Any, dir_fd: int | None = None, **options: Any) -> Any:
        read = getattr(real, function)
        if not isinstance(path, PATH_TYPES):
            return read(path, *args, **options)
        with naming(path):
            try:
                place = self.scratch.for_reading(_joined(dir_fd, path), options.get("follow_symlinks", True))
            except OSError:
                if function == "access":
                    return False
                raise
            return read(place, *args, **options)

    def _read_link(self, path: Any, *, dir_fd: int | None = None) -> Any:
        with naming(path):
            target = real.readlink(self.scratch.for_reading(_joined(dir_fd, path), follow=False))
        return os.fsencode(target) if isinstance(path, bytes) else target

    def _change(self, function: str, path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
        change = getattr(real, function)
        if isinstance(path, int):
            # A descriptor that is open only for reading can still change a real file's mode and times.
            name = path_of(path)
            if function == "truncate" or not os.path.isabs(name) or self.scratch.writable.has(name):
                change(path, *args, **options)
                return
            path = name
        follow = options.get("follow_symlinks", function != "lchown")
        with naming(path):
            change(self.scratch.for_writing(_joined(dir_fd, path), True, follow), *args, **options)

    def _create(self, function: str, path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
        with naming(path):
            getattr(real, function)(self.scratch.for_creating(_joined(dir_fd, path)), *args, **options)

    def _make_symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
        with naming(src, dst):
            real.symlink(src, self.scratch.for_creating(_joined(dir_fd, dst)))

    def _link(
        self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, follow_symlinks: bool = True
    ) -> None:
        """To the copy in scratch space: a write through a link to the real file would reach it."""
        with naming(src, dst):
            source = _joined(src_dir_fd, src)
            os.stat(source, follow_symlinks=follow_symlinks)
            target = self.scratch.for_creating(_joined(dst_dir_fd, dst))
            real.link(self.scratch.for_writing(source, True, follow_symlinks), target, follow_symlinks=False)

    def _delete(self, is_folder: bool, path: Any, *, dir_fd: int | None = None) -> None:
        with naming(path):
            self.scratch.delete(_joined(dir_fd, path), is_folder)

    def _move(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        with naming(src, dst):
            self.scratch.move(_joined(src_dir_fd, src), _joined(dst_dir_fd, dst))

    def _enter(self, path: Any) -> None:
        with naming(path):
            real.chdir(self.scratch.for_entering(_name_of(path)))

    def _list(self, path: Any = None) -> list[Any]:
        return [entry.name for entry in self._scan(path)]

    def _scan(self, path: Any = None) -> Listing:
        """Also where nothing is written yet: the program may write before it asks an entry for its size."""
        given = "." if path is None else path
        if not isinstance(given, int):
            given = os.fspath(given)
        with naming(given):
            folder = self.scratch.find(_name_of(given))
            return Listing([DirEntry(entry, given, folder.name) for entry in self.scratch.entries_in(folder)])


def place_for_mode(scratch: Scratch, path: Any, mode: str) -> Any:
    """`mode` is as for `open`."""
    if "x" in mode:
        return scratch.for_creating(path)
    if any(letter in mode for letter in "wa+"):
        return scratch.for_writing(path, keep="w" not in mode)
    return scratch.for_reading(path)


def _redirected_file_class(scratch: Scratch) -> type:
    plain = io.FileIO

    class PassesForFileIO(abc.ABCMeta):
        """The files that `open` gives are still of the real class."""

        def __instancecheck__(cls, instance: Any) -> bool:
            return issubclass(type(instance), plain if cls is FileIO else cls)

    class FileIO(plain, metaclass=PassesForFileIO):
        def __init__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            place = place_for_mode(scratch, file, mode) if isinstance(file, PATH_TYPES) else file
            super().__init__(place, mode, *args, **kwargs)
            self.name = file

    return FileIO


def _name_of(folder: Any) -> Any:
    return path_of(folder) if isinstance(folder, int) else folder


def _joined(dir_fd: int | None, path: Any) -> Any:
    return path if dir_fd is None else os.path.join(path_of(dir_fd), os.fsdecode(path))


class DirEntry:
    def __init__(self, found: os.DirEntry[str], given: Any, folder: str) -> None:
        """`given` is the folder as the program named it, and `folder` its absolute name."""
        self._found = found
        self._is_placeholder = found.is_symlink() and bool(origin_of(found.path))
        self._absolute = os.path.join(folder, found.name)
        self.name: Any = os.fsencode(found.name) if isinstance(given, bytes) else found.name
        self.path = self.name if isinstance(given, int) else os.path.join(given, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self.is_symlink():
            return stat.S_ISDIR(self._mode_behind_link())
        return self._found.is_dir(follow_symlinks=False)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self.is_symlink():
            return stat.S_ISREG(self._mode_behind_link())
        return self._is_placeholder or self._found.is_file(follow_symlinks=False)

    def _mode_behind_link(self) -> int:
        try:
            return self.stat().st_mode
        except FileNotFoundError:
            return 0

    def is_symlink(self) -> bool:
        return self._found.is_symlink() and not self._is_placeholder

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        with naming(self.path):
            return os.stat(self._absolute, follow_symlinks=follow_symlinks)


class Listing(contextlib.AbstractContextManager):
    def __init__(self, entries: list[DirEntry]) -> None:
        self.entries = iter(entries)

    def __iter__(self) -> Iterator[DirEntry]:
        return self

    def __next__(self) -> DirEntry:
        return next(self.entries)

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        self.entries = iter(())
