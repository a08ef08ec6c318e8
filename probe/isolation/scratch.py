"""A layer over the file system that takes a run's writes and deletions. It lives on disk, so processes share it.

What is written to `/a/b` goes to `<upper>/a/b`. A real file that is deleted stays, and is hidden by a *tombstone*.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import threading
from typing import Any, NamedTuple

from .errors import error
from .gates import real

MOST_LINKS = 40  # in one path, as on Linux
# Their links, such as /dev/stdout, lead to no path.
KERNEL_FOLDERS = ("/dev", "/proc")


class Entry(NamedTuple):
    """What the program finds at a path."""

    name: str  # absolute and without links, so that one file has one name
    place: str  # where it is, or would be
    mode: int  # 0 if there is nothing
    is_hidden: bool = False  # whether a tombstone covers what the disk has there

    @property
    def is_layered(self) -> bool:
        return self.place != self.name

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Scratch:
    def __init__(self, folder: str, writable: list[str]) -> None:
        self.folder = folder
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
            if contents is None:
                self.hide(path)
            else:
                self._cover_folder(os.path.dirname(path))
                shutil.copy(contents, self.upper + path)

    def note_opened(self, path: str) -> None:
        if self.layered:
            name = self.as_seen(os.path.abspath(path))
            self.opened.update(self.layered.intersection([name]))

    def is_unused(self) -> bool:
        return not _mode(self.upper)

    def is_writable(self, path: str) -> bool:
        return (path + os.sep).startswith(self.writable)

    def as_seen(self, path: str) -> str:
        """The name that the program knows a place by."""
        if not _is_within(path, self.upper):
            return path
        return path[len(self.upper) :] or os.sep

    def find(self, path: Any, follow: bool = True) -> Entry:
        """Walks a path as the kernel would. Its last part is resolved only with `follow`, or before a slash."""
        name = os.fsdecode(path)
        if not name:
            raise error(errno.ENOENT, name)
        whole = name if os.path.isabs(name) else os.path.join(real.getcwd(), name)

        root = Entry(os.sep, os.sep if self.is_unused() else self.upper, stat.S_IFDIR)
        trail = [root]
        pending = _last_part_first(self.as_seen(whole))
        links = 0
        while pending:
            entry = trail[-1]
            if entry.name in KERNEL_FOLDERS:
                rest = os.sep.join([entry.name, *reversed(pending)])
                return Entry(rest, rest, _mode(rest))
            is_new_folder = not entry.mode and not any(pending)
            if not entry.is_folder and not is_new_folder:
                raise error(errno.ENOTDIR if entry.mode else errno.ENOENT, name)

            part = pending.pop()
            if part == "..":
                trail = trail[:-1] or [root]
            elif part not in ("", "."):
                trail.append(self._child(entry, part))
            if (pending or follow) and stat.S_ISLNK(trail[-1].mode):
                links += 1
                if links > MOST_LINKS:
                    raise error(errno.ELOOP, name)
                target = real.readlink(trail.pop().place)
                pending += _last_part_first(target)
                if os.path.isabs(target):
                    trail = [root]
        return trail[-1]

    def _child(self, parent: Entry, part: str) -> Entry:
        name = os.path.join(parent.name, part)
        if parent.is_layered and not self.is_writable(name):
            is_hidden = parent.is_hidden or self._has_tombstone(name)
            mode = _mode(self.upper + name)
            if mode or is_hidden:
                return Entry(name, self.upper + name, mode, is_hidden)
        return Entry(name, name, _mode(name))

    def _tombstone(self, name: str) -> str:
        return os.path.join(self.deleted, hashlib.sha256(os.fsencode(name)).hexdigest())

    def _has_tombstone(self, name: str) -> bool:
        return bool(_mode(self._tombstone(name)))

    def hide(self, name: str) -> None:
        """Hides what the disk has under a name, and below it."""
        if self.is_writable(name) or not _mode(name):
            return
        parent = os.path.dirname(name)
        self._cover_folder(parent)
        with contextlib.suppress(FileExistsError):
            real.mkdir(self.deleted)
        os.close(real.open(self._tombstone(name), os.O_WRONLY | os.O_CREAT))
        # The import system lists a folder again only if its time has changed.
        real.utime(self.upper + parent)

    def for_reading(self, path: Any, follow: bool = True) -> Any:
        """An untouched file keeps the name that it was given, unless that name leads there through scratch space."""
        if self.is_unused():
            return path
        entry = self.find(path, follow)
        is_untouched = entry.mode and not entry.is_layered
        if is_untouched and _identity(path, follow) == _identity(entry.place, follow):
            return path
        return entry.place

    def for_entering(self, path: Any) -> str:
        """A folder that the disk has too is entered there, where C libraries and other programs find its files."""
        entry = self.find(path)
        is_on_disk = not entry.is_hidden and stat.S_ISDIR(_mode(entry.name))
        return entry.name if is_on_disk else entry.place

    def for_writing(self, path: Any, keep: bool, follow: bool = True) -> str:
        """`keep` says that what the file holds matters, as when it is appended to."""
        return self._own(self.find(path, follow), keep)

    def for_creating(self, path: Any) -> str:
        entry = self.find(path, follow=False)
        if entry.mode:
            raise error(errno.EEXIST, path)
        return self._own(entry, keep=False)

    def _own(self, entry: Entry, keep: bool) -> str:
        """The place at which the run may change an entry."""
        if entry.is_layered or self.is_writable(entry.name):
            return entry.place
        self._cover_folder(os.path.dirname(entry.name))
        place = self.upper + entry.name
        # Another rank may be quicker.
        with contextlib.suppress(FileExistsError):
            if entry.is_folder:
                self._cover_folder(entry.name)
            elif stat.S_ISLNK(entry.mode):
                real.symlink(real.readlink(entry.name), place)
            elif stat.S_ISREG(entry.mode):
                self._copy_file(entry.name, keep)
            elif entry.mode:  # a pipe or a socket, which has no contents to copy
                return entry.name
        return place

    def _cover_folder(self, name: str) -> None:
        """Makes a folder's twin in the layer."""
        if _mode(self.upper + name):
            return
        if name != os.sep:
            self._cover_folder(os.path.dirname(name))
        with contextlib.suppress(FileExistsError):
            real.mkdir(self.upper + name)
        if mode := _mode(name):
            real.chmod(self.upper + name, stat.S_IMODE(mode) | stat.S_IRWXU)

    def _copy_file(self, name: str, keep: bool) -> None:
        """Another process may open the copy at any moment, so it gets its name only once it is whole."""
        status = real.stat(name)
        part = os.path.join(self.folder, f"part-{os.getpid()}-{threading.get_ident()}")
        with real.open_file(name if keep else os.devnull, "rb") as source, real.open_file(part, "wb") as target:
            shutil.copyfileobj(source, target)
        real.chmod(part, stat.S_IMODE(status.st_mode))
        real.utime(part, ns=(status.st_atime_ns, status.st_mtime_ns))
        try:
            real.link(part, self.upper + name)
        finally:
            real.remove(part)

    def entries_in(self, folder: Entry) -> list[os.DirEntry[str]]:
        found = {entry.name: entry for entry in _scan(folder.place)}
        if not folder.is_layered or folder.is_hidden or not _mode(folder.name):
            return list(found.values())
        on_disk = {}
        for entry in _scan(folder.name):
            if not self._has_tombstone(entry.path):
                on_disk[entry.name] = entry
        return list({**on_disk, **found}.values())

    def delete(self, path: Any, is_folder: bool) -> None:
        entry = self.find(path, follow=False)
        if not entry.mode:
            raise error(errno.ENOENT, path)
        self._check_replaceable(entry, is_folder)
        self.hide(entry.name)
        if entry.is_layered or self.is_writable(entry.name):
            remove = real.rmdir if is_folder else real.remove
            remove(entry.place)

    def _check_replaceable(self, entry: Entry, by_folder: bool) -> None:
        if entry.is_folder != by_folder:
            raise error(errno.ENOTDIR if by_folder else errno.EISDIR, entry.name)
        if by_folder and self.entries_in(entry):
            raise error(errno.ENOTEMPTY, entry.name)

    def move(self, old_path: Any, new_path: Any) -> None:
        source = self.find(old_path, follow=False)
        target = self.find(new_path, follow=False)
        if not source.mode:
            raise error(errno.ENOENT, source.name)
        if source.name == target.name:
            return
        if _is_within(target.name, source.name):
            raise error(errno.EINVAL, source.name)
        if _is_within(source.name, target.name):
            raise error(errno.ENOTEMPTY, source.name)
        if target.mode:
            self._check_replaceable(target, source.is_folder)

        nothing = target._replace(mode=0)
        real.replace(self._own_tree(source), self._own(nothing, keep=False))
        self.hide(target.name)
        self.hide(source.name)

    def _own_tree(self, entry: Entry) -> str:
        if entry.is_folder and not self.is_writable(entry.name):
            for member in self.entries_in(entry):
                self._own_tree(self._child(entry, member.name))
        return self._own(entry, keep=True)


def _mode(path: str) -> int:
    """0 for a path that does not exist."""
    try:
        return real.lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def _identity(path: Any, follow: bool) -> tuple[int, int] | None:
    try:
        status = real.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _scan(folder: str) -> list[os.DirEntry[str]]:
    with real.scandir(folder) as entries:
        return list(entries)


def _is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)


def _last_part_first(path: str) -> list[str]:
    return path.split(os.sep)[::-1]
