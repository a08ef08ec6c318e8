"""Stands in for what `os.scandir` gives, which cannot be built."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any

from .errors import naming
from .scratch import origin_of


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
