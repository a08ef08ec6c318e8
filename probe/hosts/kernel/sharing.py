"""A fork shares its parent's open files, sockets and shared memory. This gives it its own, or none.

Otherwise a run would move the position of a file that the kernel reads, or write through to a tensor of the kernel's
that is in `share_memory_` or a `numpy.memmap`.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import shutil
import stat
from collections.abc import Collection
from typing import Any, NamedTuple

from ...isolation.notes import Notes
from ...isolation.scratch import is_updated
from ...protocol import Plan

KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND

# From sys/mman.h.
MAP_FIXED = 0x10
MAP_NORESERVE = 0x4000
MOVE_TO_FIXED = 0b11  # MREMAP_MAYMOVE and MREMAP_FIXED
FAILED = ctypes.c_void_p(-1).value
READ_AND_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
DELETED = " (deleted)"


class OpenFile(NamedTuple):
    descriptor: int
    flags: int
    position: int


def disconnect(kept: int, unneeded: Collection[str]) -> list[OpenFile]:
    """Leads output, sockets and pipes to /dev/null. Returns the files, which each run has to `reopen`."""
    numbers = {int(name) for name in os.listdir("/proc/self/fd")}
    nowhere = os.open(os.devnull, os.O_RDWR)
    files = []
    for descriptor in sorted(numbers - {0, kept, nowhere}):
        try:
            mode = os.fstat(descriptor).st_mode
        except OSError:  # that of the listing itself
            continue
        if descriptor > 2 and _is_harmless(descriptor, mode):
            continue
        if descriptor > 2 and stat.S_ISREG(mode) and os.readlink(_link(descriptor)) not in unneeded:
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & KEPT_FLAGS
            files.append(OpenFile(descriptor, flags, os.lseek(descriptor, 0, os.SEEK_CUR)))
        else:
            # A number that was closed would be given out again, while its old owner still uses it.
            os.dup2(nowhere, descriptor, inheritable=descriptor <= 2)
    os.close(nowhere)
    return files


def _is_harmless(descriptor: int, mode: int) -> bool:
    """A folder, or a device such as /dev/urandom."""
    return stat.S_ISDIR(mode) or (stat.S_ISCHR(mode) and not os.isatty(descriptor))


def reopen(files: list[OpenFile], plan: Plan) -> None:
    """Opens the kernel's files again for one run. What is written to them from now on goes to scratch space."""
    for descriptor, flags, position in files:
        place = _link(descriptor)
        access = flags & os.O_ACCMODE
        if access == os.O_RDWR and _borrows(descriptor, plan):
            flags = os.O_RDONLY
        elif access != os.O_RDONLY:
            place = os.path.join(plan["scratch"], f"descriptor-{descriptor}")
            shutil.copyfile(_link(descriptor) if access == os.O_RDWR else os.devnull, place)
        own = os.open(place, flags)
        with contextlib.suppress(OSError):  # as in /proc
            os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, descriptor, inheritable=False)
        os.close(own)


def _borrows(descriptor: int, plan: Plan) -> bool:
    """Whether a file that is open for update can be opened read-only, with no copy.

    A database or a memory map often is only read. If a write fails, the run is repeated with a copy.
    """
    path = os.readlink(_link(descriptor))
    if is_updated(path, plan["updated"]) or not os.fstat(descriptor).st_size:
        return False
    with open("/proc/self/maps", "rb") as stream:
        is_mapped = os.fsencode(f" {path}\n") in stream.read()
    # A map keeps a descriptor that it never writes to.
    if not is_mapped or plan["updated"]:
        Notes(plan["scratch"]).add("unwatched", path)
    return True


def _link(descriptor: int) -> str:
    """The path by which to open a descriptor's file again. It works even if the file has been deleted."""
    return f"/proc/self/fd/{descriptor}"


def unshare_memory() -> None:
    with open("/proc/self/maps", "rb") as stream:
        mappings = os.fsdecode(stream.read()).split("\n")[:-1]
    for mapping in mappings:
        addresses, rights, offset, _, _, *name = mapping.split(maxsplit=5)
        if rights != "rw-s":
            continue
        start, end = (int(address, 16) for address in addresses.split("-"))
        path = "".join(name)
        if os.path.isfile(path):
            _map_privately(start, end - start, path, int(offset, 16))
        elif path.endswith(DELETED):  # as Linux also names memory that never had a file
            _replace_by_copy(start, end - start)


def _map_privately(address: int, size: int, path: str, offset: int) -> None:
    """A data set may be larger than the memory, and this copies only the pages that are written to."""
    with open(path, "rb") as stream:
        flags = mmap.MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE
        _call("mmap", address, size, READ_AND_WRITE, flags, stream.fileno(), offset)


def _replace_by_copy(address: int, size: int) -> None:
    copy = _call("mmap", 0, size, READ_AND_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    ctypes.memmove(copy, address, size)
    _call("mremap", copy, size, size, MOVE_TO_FIXED, address)


def _call(name: str, *arguments: int) -> int:
    function: Any = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = ctypes.c_void_p
    address = function(*map(ctypes.c_long, arguments))
    if address == FAILED:
        raise OSError(ctypes.get_errno(), f"shared memory cannot be copied: {os.strerror(ctypes.get_errno())}")
    return address
