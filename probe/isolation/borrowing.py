"""Lets a run read a file in place, though it has opened it for update. Such a file is *borrowed*.

    data = np.memmap("tokens.bin")  # the default mode is "r+", and the file has 200 GB

A borrowed file is really open only for reading. If the run writes to it after all, that is noted, and safegrad repeats
the run with a copy. So every run that counts has seen what the program would see.
"""

from __future__ import annotations

import abc
import contextlib
import errno
import fcntl
import io
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from ..patches import Patches
from .gates import path_of, real
from .notes import Notes
from .scratch import Scratch
from .writable import SHARED_MEMORY

PlainFile = io.FileIO
PlainMap = mmap.mmap
# A function that names one of these, and none of the others, takes a file's descriptor to read it.
READERS = {"mmap", "fromfile", "fstat"}
WRITERS = {"write", "pwrite", "writev", "tofile", "ftruncate", "posix_fallocate", "sendfile"}
# It names `write` too, for a file that it has to lengthen, and calls that of the file.
NUMPY_MEMMAP = ("numpy.core.memmap", "numpy._core.memmap")
# Without it, Linux refuses a private map that is larger than the memory.
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
MAPS = "/proc/self/smaps"
CHUNK = 1 << 22  # bytes


class BorrowedFile(PlainFile):
    def __init__(self, notes: Notes, place: str) -> None:
        super().__init__(place)
        self._notes = notes
        self._place = place

    @property
    def mode(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return "rb+"

    def writable(self) -> bool:
        return True

    def write(self, *_: Any) -> NoReturn:
        self._notes.add("updated", self._place)
        raise OSError(errno.EBADF, "safegrad repeats this run with a copy of the file")

    truncate = write

    def fileno(self) -> int:
        """Nothing shows a write to the descriptor, so an unknown use counts as one."""
        if not _only_reads(sys._getframe(1)):
            self._notes.add("updated", self._place)
        return super().fileno()


def _only_reads(caller: FrameType) -> bool:
    if caller.f_globals.get("__name__") in NUMPY_MEMMAP:
        return True
    names = set(caller.f_code.co_names)
    return bool(names & READERS) and not names & WRITERS


def opened(notes: Notes, place: str, mode: str, buffering: int = -1, *args: Any, **options: Any) -> Any:
    """What `open` would give for the mode "r+"."""
    raw = BorrowedFile(notes, place)
    if buffering == 0:
        return raw
    buffer = io.BufferedRandom(raw)
    if "b" in mode:
        return buffer
    text_options = {name: options[name] for name in ("encoding", "errors", "newline") if name in options}
    text: Any = io.TextIOWrapper(buffer, *args[:3], **text_options)
    text.mode = mode
    return text


class BorrowedMap(PlainMap):
    """A private map in place of a shared one. Its pages show afterwards whether it was written to."""

    notes: Notes
    place: str
    offset: int

    def look_for_writes(self) -> None:
        if not self.closed and self._is_written():
            self.notes.add("updated", self.place)

    def _is_written(self) -> bool:
        if len(self) > CHUNK and os.path.exists(MAPS):
            return _has_private_pages(self.place)
        with real.open_file(self.place, "rb") as stream:
            stream.seek(self.offset)
            for start in range(0, len(self), CHUNK):
                mapped = self[start : start + CHUNK]
                if mapped != stream.read(len(mapped)):
                    return True
        return False

    def flush(self, *args: Any) -> None:
        self.look_for_writes()

    def close(self) -> None:
        self.look_for_writes()
        super().close()

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __del__(self) -> None:
        self.look_for_writes()

    def resize(self, newsize: int) -> None:
        self.notes.add("updated", self.place)
        super().resize(newsize)


def _has_private_pages(path: str) -> bool:
    """Linux counts the pages of each map that have been copied for a write."""
    with real.open_file(MAPS, "rb") as stream:
        _, *maps = stream.read().split(b" " + os.fsencode(path) + b"\n")
    for text in maps:
        for field in (b"\nAnonymous:", b"\nSwap:"):
            if int(text.partition(field)[2].split(maxsplit=1)[0]):
                return True
    return False


class Maps:
    """The maps of borrowed files in this process."""

    def __init__(self, scratch: Scratch, on_map: Callable[[], None]) -> None:
        self.scratch = scratch
        self.on_map = on_map
        self.open: weakref.WeakSet[BorrowedMap] = weakref.WeakSet()

    def install(self, patches: Patches) -> None:
        patches.replace(mmap, "mmap", self._map_class())
        if os.path.isdir(SHARED_MEMORY):
            self._redirect_shared_memory(patches)

    def look_for_writes(self) -> None:
        for each in list(self.open):
            each.look_for_writes()

    def _map_class(self) -> type:
        borrowed_map = self._borrowed_map

        class PassesForMap(abc.ABCMeta):
            """Makes `isinstance(m, mmap.mmap)` hold for ordinary maps too, which most still are."""

            def __instancecheck__(cls, instance: Any) -> bool:
                return issubclass(type(instance), PlainMap if cls is Map else cls)

        class Map(PlainMap, metaclass=PassesForMap):
            def __new__(cls, *args: Any, **kwargs: Any) -> Any:
                if cls is not Map:
                    return super().__new__(cls, *args, **kwargs)
                mapped = borrowed_map(*args, **kwargs)
                return PlainMap(*args, **kwargs) if mapped is None else mapped

        return Map

    def _borrowed_map(
        self,
        fileno: int,
        length: int,
        flags: int = mmap.MAP_SHARED,
        prot: int = mmap.PROT_READ | mmap.PROT_WRITE,
        access: int = mmap.ACCESS_DEFAULT,
        offset: int = 0,
        **_: Any,
    ) -> BorrowedMap | None:
        """None unless the map could write to a borrowed file."""
        is_shared = access == mmap.ACCESS_DEFAULT and flags & mmap.MAP_SHARED and prot & mmap.PROT_WRITE
        if fileno < 0 or not (is_shared or access == mmap.ACCESS_WRITE):
            return None
        if fcntl.fcntl(fileno, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            return None
        place = path_of(fileno)
        if not self.scratch.notes.has("borrowed", place):
            return None

        mapped = BorrowedMap(fileno, length, mmap.MAP_PRIVATE | NO_RESERVE, offset=offset)
        vars(mapped).update(notes=self.scratch.notes, place=place, offset=offset)
        self.open.add(mapped)
        self.on_map()
        return mapped

    def _redirect_shared_memory(self, patches: Patches) -> None:
        """`multiprocessing.shared_memory` opens a segment for update, also one that another program has filled."""

        def shm_open(path: str, flags: int, mode: int = 0o777) -> int:
            name = os.path.join(SHARED_MEMORY, path.lstrip("/"))
            if flags == os.O_RDWR and (borrowed := self.scratch.borrow(name)):
                return real.open(borrowed, os.O_RDONLY)
            return os.open(name, flags, mode)

        with contextlib.suppress(ImportError):
            import _posixshmem

            patches.replace(_posixshmem, "shm_open", shm_open)
            patches.replace(_posixshmem, "shm_unlink", lambda path: os.remove(f"{SHARED_MEMORY}/{path}"))
