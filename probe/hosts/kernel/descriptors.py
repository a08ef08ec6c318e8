"""A fork shares its parent's open files, their positions and its sockets. This gives it its own, or none."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
from collections.abc import Collection
from typing import NamedTuple

from ...isolation.notes import Notes
from ...isolation.scratch import is_updated
from ...protocol import Plan

KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND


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
    """What is written to them from now on goes to scratch space."""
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
    """A database or a memory map may be only read. If a write fails, the run is repeated with a copy."""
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
    """It also leads to a file that has been deleted."""
    return f"/proc/self/fd/{descriptor}"
