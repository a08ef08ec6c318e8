"""A layer over the file system that takes a run's writes and deletions. It lives on disk, so processes share it.

What is written to `/a/b` goes to `<upper>/a/b`. A real file that is deleted stays, and is hidden by a *tombstone*.
A real file that is moved is not copied: the layer gets a *placeholder*, a link to it that the program never sees.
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

from ..protocol import EVERY_FILE, Plan
from .gates import error, mode_of, real
from .writable import KERNEL_FOLDERS, SHARED_MEMORY, Writable, is_within

MOST_LINKS = 40  # in one path, as on Linux
# The target of a placeholder starts like this, and that of a program's own link does not.
PLACEHOLDER = "/././././."


class FileEntry(NamedTuple):
    """What the program finds at a path."""

    name: str  # absolute and without links, so that one file has one name
    place: str  # where it is, or would be
    mode: int  # 0 if there is nothing
    is_hidden: bool = False  # whether a tombstone covers what the disk has there
    origin: str = ""  # the real file, if the place has a placeholder

    @property
    def source(self) -> str:
        """Where its contents are."""
        return self.origin or self.place

    @property
    def is_layered(self) -> bool:
        return self.place != self.name

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Scratch:
    def __init__(self, plan: Plan) -> None:
        self.folder = plan["scratch"]
        self.upper = os.path.join(self.folder, "files")
        self.deleted = os.path.join(self.folder, "deleted")
        self.writable = Writable(plan)
        self.notes = self.writable.notes
        self.updated = plan["updated"]
        self.layered: dict[str, str] = {}  # by the name of each, and by that of its contents
        self.opened: set[str] = set()  # of those

    def lay(self, files: dict[str, str | None]) -> None:
        """Starts the layer with other contents for some files, and without others. A run's first process does it."""
        is_first = self.is_unused()
        for path, contents in files.items():
            self.layered[path] = path
            if contents is not None:
                self.layered[os.path.realpath(contents)] = path
        if not is_first:
            return
        for path, contents in files.items():
            if contents is None:
                self.hide(path)
            else:
                self._put_placeholder(path, os.path.realpath(contents))

    def _put_placeholder(self, name: str, origin: str) -> None:
        self._cover_folder(os.path.dirname(name))
        real.symlink(PLACEHOLDER + origin, self.upper + name)

    def note_opened(self, path: str) -> None:
        if self.layered:
            name = self.as_seen(os.path.abspath(path))
            if name in self.layered:
                self.opened.add(self.layered[name])

    def is_unused(self) -> bool:
        return not mode_of(self.upper)

    def as_seen(self, path: str) -> str:
        """The name that the program knows a place by."""
        if not is_within(path, self.upper):
            return path
        return path[len(self.upper) :] or os.sep

    def find(self, path: Any, follow: bool = True) -> FileEntry:
        """Walks a path as the kernel would. Its last part is resolved only with `follow`, or before a slash."""
        name = os.fsdecode(path)
        if not name:
            raise error(errno.ENOENT, name)
        whole = name if os.path.isabs(name) else os.path.join(real.getcwd(), name)

        root = FileEntry(os.sep, os.sep if self.is_unused() else self.upper, stat.S_IFDIR)
        trail = [root]
        pending = _last_part_first(self.as_seen(whole))
        links = 0
        while pending:
            entry = trail[-1]
            # Their links, such as /dev/stdout, lead to no path.
            if entry.name in KERNEL_FOLDERS and os.path.join(entry.name, pending[-1]) != SHARED_MEMORY:
                rest = os.sep.join([entry.name, *reversed(pending)])
                return FileEntry(rest, rest, mode_of(rest))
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

    def _child(self, parent: FileEntry, part: str) -> FileEntry:
        name = os.path.join(parent.name, part)
        if parent.is_layered and (name in KERNEL_FOLDERS or not self.writable.has(name)):
            is_hidden = parent.is_hidden or self._has_tombstone(name)
            mode = mode_of(self.upper + name)
            if stat.S_ISLNK(mode) and (origin := origin_of(self.upper + name)):
                return FileEntry(name, self.upper + name, mode_of(origin), is_hidden, origin)
            if mode or is_hidden:
                return FileEntry(name, self.upper + name, mode, is_hidden)
        return FileEntry(name, name, mode_of(name))

    def _tombstone(self, name: str) -> str:
        return os.path.join(self.deleted, hashlib.sha256(os.fsencode(name)).hexdigest())

    def _has_tombstone(self, name: str) -> bool:
        return bool(mode_of(self._tombstone(name)))

    def hide(self, name: str) -> None:
        """Hides what the disk has under a name, and below it."""
        if self.writable.has(name) or not mode_of(name):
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
        return entry.source

    def borrow(self, path: Any) -> str | None:
        """The real file to read in place of a copy. None if there is nothing to copy, or the run will write to it."""
        entry = self.find(path)
        is_real = entry.origin or not (entry.is_layered or self.writable.has(entry.name))
        if not is_real or not stat.S_ISREG(entry.mode) or is_updated(entry.source, self.updated):
            return None
        if not real.stat(entry.source).st_size:
            return None
        self.notes.add("borrowed", entry.source)
        return entry.source

    def for_entering(self, path: Any) -> str:
        """A folder that the disk has too is entered there, where C libraries and other programs find its files."""
        entry = self.find(path)
        is_on_disk = not entry.is_hidden and stat.S_ISDIR(mode_of(entry.name))
        return entry.name if is_on_disk else entry.place

    def for_writing(self, path: Any, keep: bool, follow: bool = True, may_add: bool = True) -> str:
        """`keep` says that what the file holds matters, as when it is appended to.

        Without `may_add`, a new file goes to the layer even in a cache.
        """
        return self._own(self.find(path, follow), keep, may_add)

    def for_creating(self, path: Any) -> str:
        entry = self.find(path, follow=False)
        if entry.mode:
            raise error(errno.EEXIST, path)
        return self._own(entry, keep=False)

    def _own(self, entry: FileEntry, keep: bool, may_add: bool = True) -> str:
        """The place at which the run may change an entry."""
        if entry.origin:
            self._copy_file(entry, keep)
        if entry.is_layered or self.writable.has(entry.name):
            return entry.place
        if may_add and not entry.mode and self.writable.claim(entry.name):
            return entry.name
        self._cover_folder(os.path.dirname(entry.name))
        place = self.upper + entry.name
        # Another rank may be quicker.
        with contextlib.suppress(FileExistsError):
            if entry.is_folder:
                self._cover_folder(entry.name)
            elif stat.S_ISLNK(entry.mode):
                real.symlink(real.readlink(entry.name), place)
            elif stat.S_ISREG(entry.mode):
                self._copy_file(entry, keep)
            elif entry.mode:  # a pipe or a socket, which has no contents to copy
                return entry.name
        return place

    def _cover_folder(self, name: str) -> None:
        """Makes a folder's twin in the layer."""
        if mode_of(self.upper + name):
            return
        if name != os.sep:
            self._cover_folder(os.path.dirname(name))
        with contextlib.suppress(FileExistsError):
            real.mkdir(self.upper + name)
        if mode := mode_of(name):
            real.chmod(self.upper + name, stat.S_IMODE(mode) | stat.S_IRWXU)

    def _copy_file(self, entry: FileEntry, keep: bool) -> None:
        """Another process may open the copy at any moment, so it gets its name only once it is whole."""
        if self.notes.has("borrowed", entry.source):
            self.notes.add("updated", entry.source)
        part = os.path.join(self.folder, f"part-{os.getpid()}-{threading.get_ident()}")
        _copy(entry.source, part, keep)
        try:
            if origin_of(entry.place):
                real.replace(part, entry.place)
            else:
                real.link(part, self.upper + entry.name)
        finally:
            with contextlib.suppress(FileNotFoundError):
                real.remove(part)

    def entries_in(self, folder: FileEntry) -> list[os.DirEntry[str]]:
        found = {entry.name: entry for entry in _scan(folder.place)}
        if not folder.is_layered or folder.is_hidden or not mode_of(folder.name):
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
        if entry.is_layered or self.writable.has(entry.name):
            remove = real.rmdir if is_folder else real.remove
            remove(entry.place)

    def _check_replaceable(self, entry: FileEntry, by_folder: bool) -> None:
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
        if is_within(target.name, source.name):
            raise error(errno.EINVAL, source.name)
        if is_within(source.name, target.name):
            raise error(errno.ENOTEMPTY, source.name)
        if target.mode:
            self._check_replaceable(target, source.is_folder)

        # Only what is really in a cache or in safegrad's own folders can really be added to a cache.
        nothing = target._replace(mode=0, origin="")
        new_place = self._own(nothing, keep=False, may_add=self.writable.has(source.name))
        old_place = self._own_tree(source, stays_in_layer=is_within(new_place, self.upper))
        _move(old_place, new_place)
        self.hide(target.name)
        self.hide(source.name)

    def _own_tree(self, entry: FileEntry, stays_in_layer: bool) -> str:
        if self.writable.has(entry.name):
            return entry.place
        if entry.is_folder:
            for member in self.entries_in(entry):
                self._own_tree(self._child(entry, member.name), stays_in_layer)
        elif stays_in_layer and stat.S_ISREG(entry.mode):
            if not entry.is_layered:
                self._put_placeholder(entry.name, entry.name)
            return self.upper + entry.name
        return self._own(entry, keep=True)


def is_updated(path: str, updated: list[str]) -> bool:
    return path in updated or EVERY_FILE in updated


def origin_of(place: str) -> str:
    """The real file behind a placeholder. Empty for anything else."""
    with contextlib.suppress(OSError):
        target = real.readlink(place)
        if target.startswith(PLACEHOLDER):
            return target[len(PLACEHOLDER) :]
    return ""


def _copy(source: str, target: str, keep: bool = True) -> None:
    status = real.stat(source)
    with real.open_file(source if keep else os.devnull, "rb") as reading, real.open_file(target, "wb") as writing:
        shutil.copyfileobj(reading, writing)
    real.chmod(target, stat.S_IMODE(status.st_mode))
    real.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _move(source: str, target: str) -> None:
    """A cache and the layer may be on two file systems, though the program sees one folder."""
    try:
        real.replace(source, target)
    except OSError as raised:
        if raised.errno != errno.EXDEV or stat.S_ISDIR(mode_of(source)):
            raise
        with contextlib.suppress(FileNotFoundError):
            real.remove(target)
        if stat.S_ISLNK(mode_of(source)):
            real.symlink(real.readlink(source), target)
        else:
            _copy(source, target)
        real.remove(source)


def _identity(path: Any, follow: bool) -> tuple[int, int] | None:
    try:
        status = real.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _scan(folder: str) -> list[os.DirEntry[str]]:
    with real.scandir(folder) as entries:
        return list(entries)


def _last_part_first(path: str) -> list[str]:
    return path.split(os.sep)[::-1]
