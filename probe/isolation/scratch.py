"""A layer over the file system that takes a run's writes and deletions. It lives on disk, so processes share it.

What is written to `/a/b` goes to `<upper>/a/b`. A real file that is deleted stays, and is hidden by a *tombstone*.
"""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import stat
from typing import Any

# The real functions: `redirect` replaces those in `os`.
_stat, _lstat, _mkdir, _listdir, _open = os.stat, os.lstat, os.mkdir, os.listdir, os.open
_remove, _rmdir, _rename = os.remove, os.rmdir, os.replace
_readlink, _getcwd, _symlink = os.readlink, os.getcwd, os.symlink
MOST_LINKS = 40  # in one path, as on Linux


def _mode(path: str) -> int:
    """0 for a path that does not exist."""
    try:
        return _lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _last_part_first(path: str) -> list[str]:
    return path.split(os.sep)[::-1]


class Scratch:
    def __init__(self, folder: str, writable: list[str]) -> None:
        self.upper = os.path.join(folder, "files")
        self.deleted = os.path.join(folder, "deleted")
        self.writable = tuple(path.rstrip(os.sep) + os.sep for path in writable)
        self.layered: set[str] = set()
        self.opened: set[str] = set()  # of those

    def lay(self, files: dict[str, str | None]) -> None:
        """Starts the layer with other contents for some files, and without others. A run's first process does it."""
        self.layered = set(files)
        if not self.is_unused():
            return
        for path, contents in files.items():
            self._make_folders(self.upper + os.path.dirname(path))
            if contents is not None:
                shutil.copy(contents, self.upper + path)
            elif _mode(path):
                self.delete(path, folder=False)

    def note_opened(self, path: str) -> None:
        if self.layered and self.as_seen(path) in self.layered:
            self.opened.add(self.as_seen(path))

    def is_unused(self) -> bool:
        return not _mode(self.upper)

    def is_writable(self, path: str) -> bool:
        return (path + os.sep).startswith(self.writable)

    def as_seen(self, path: str) -> str:
        """The name that the program knows a place by."""
        if not (path + os.sep).startswith(self.upper + os.sep):
            return path
        return path[len(self.upper) :] or os.sep

    def absolute(self, path: Any, follow: bool = True) -> str:
        """Without links, so that one file has one name. The last part is resolved only with `follow`."""
        name = os.fsdecode(path)
        if not name:
            raise _error(errno.ENOENT, name)
        whole = name if os.path.isabs(name) else os.path.join(_getcwd(), name)

        pending = _last_part_first(self.as_seen(whole))
        resolved = os.sep
        links = 0
        while pending:
            part = pending.pop()
            if part == "..":
                resolved = os.path.dirname(resolved)
            elif part not in ("", "."):
                resolved = os.path.join(resolved, part)
            if (pending or follow) and self._is_link_to_follow(resolved):
                links += 1
                if links > MOST_LINKS:
                    raise _error(errno.ELOOP, name)
                target = os.path.join(os.path.dirname(resolved), _readlink(self.current(resolved)))
                pending += _last_part_first(target)
                resolved = os.sep
        return resolved

    def _is_link_to_follow(self, path: str) -> bool:
        # Links under /proc and /dev, such as /dev/stdout, lead to no path.
        return not self.is_writable(path) and stat.S_ISLNK(_mode(self.current(path)))

    def _tombstone(self, path: str) -> str:
        return os.path.join(self.deleted, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_deleted(self, path: str) -> bool:
        while _mode(self.deleted) and path != os.sep:
            if _mode(self._tombstone(path)):
                return True
            path = os.path.dirname(path)
        return False

    def current(self, path: str) -> str:
        """Where an absolute path's contents are now."""
        if self.is_writable(path):
            return path
        mode = _mode(self.upper + path)
        if stat.S_ISDIR(mode) and stat.S_ISDIR(_mode(path)) and not self._is_deleted(path):
            return path
        if mode or self._is_deleted(path):
            return self.upper + path
        return path

    def for_reading(self, path: Any, follow: bool = True) -> Any:
        if isinstance(path, int) or self.is_unused():
            return path
        name = self.absolute(path, follow)
        found = self.current(name)
        # An untouched file keeps the name that it was given, unless that name leads through scratch space.
        if found != name or _getcwd().startswith(self.upper):
            return found
        return path if _mode(os.fsdecode(path)) else found

    def for_writing(self, path: Any, keep: bool, follow: bool = True) -> Any:
        """`keep` says that what the file holds matters, as when it is appended to."""
        if isinstance(path, int):
            return path
        name = self.absolute(path, follow)
        if self.is_writable(name):
            return name
        parent = os.path.dirname(name)
        if not stat.S_ISDIR(_mode(self.current(parent))):
            raise _error(errno.ENOENT, os.fsdecode(path))
        self._make_folders(self.upper + parent)
        is_on_disk = self.current(name) == name and _mode(name)
        if is_on_disk and not _mode(self.upper + name):
            self._copy_up(name, keep)
        return self.upper + name

    def _make_folders(self, path: str) -> None:
        if not _mode(path):
            self._make_folders(os.path.dirname(path.rstrip(os.sep)))
            try:
                _mkdir(path)
            except FileExistsError:  # Another rank made it.
                return

    def _copy_up(self, path: str, keep: bool) -> None:
        mode = _mode(path)
        if stat.S_ISDIR(mode):
            self._make_folders(self.upper + path)
        elif stat.S_ISLNK(mode):
            _symlink(_readlink(path), self.upper + path)
        else:
            copy = _open(self.upper + path, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(mode) | stat.S_IWUSR)
            original = _open(path if keep else os.devnull, os.O_RDONLY)
            with os.fdopen(original, "rb") as source, os.fdopen(copy, "wb") as target:
                shutil.copyfileobj(source, target)

    def is_layered(self, path: str) -> bool:
        """Whether anything below a folder has been written or deleted."""
        return not self.is_writable(path) and bool(_mode(self.upper + path))

    def names_in(self, path: str) -> list[str]:
        found = _listdir(self.current(path))
        if not self.is_layered(path):
            return found
        merged = dict.fromkeys([*found, *_listdir(self.upper + path)])
        return [name for name in merged if _mode(self.current(os.path.join(path, name)))]

    def delete(self, path: str, folder: bool) -> None:
        mode = _mode(self.current(path))
        if not mode:
            raise _error(errno.ENOENT, path)
        if stat.S_ISDIR(mode) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.names_in(path):
            raise _error(errno.ENOTEMPTY, path)

        own = path if self.is_writable(path) else self.upper + path
        if _mode(own):
            remove = _rmdir if folder else _remove
            remove(own)
        if own != path and _mode(path):
            self._make_folders(self.deleted)
            self._make_folders(self.upper + os.path.dirname(path))
            os.close(_open(self._tombstone(path), os.O_WRONLY | os.O_CREAT))

    def delete_tree(self, path: str) -> None:
        is_folder = stat.S_ISDIR(_mode(self.current(path)))
        if is_folder:
            for name in self.names_in(path):
                self.delete_tree(os.path.join(path, name))
        self.delete(path, is_folder)

    def move(self, source: str, target: str) -> None:
        mode = _mode(self.current(source))
        if not mode:
            raise _error(errno.ENOENT, source)
        if source == target:
            return
        if stat.S_ISDIR(mode):
            self._make_folders(self.for_writing(target, keep=False, follow=False))
            for name in self.names_in(source):
                self.move(os.path.join(source, name), os.path.join(target, name))
        else:
            old = self.for_writing(source, keep=True, follow=False)
            new = self.for_writing(target, keep=False, follow=False)
            _rename(old, new)
        if _mode(self.current(source)):
            self.delete(source, stat.S_ISDIR(mode))
