"""Which real files a run may change: those in safegrad's own folders, devices, and what it has added to a cache.

Paths are absolute, and have no links in them.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from functools import cache

from ..protocol import Plan
from .gates import mode_of, real
from .notes import Notes

KERNEL_FOLDERS = ("/dev", "/proc")
# Semaphores and shared tensors are files here, and so are some people's data sets and checkpoints.
SHARED_MEMORY = "/dev/shm"


class Writable:
    def __init__(self, plan: Plan) -> None:
        self.folders = plan["writable"]
        self.caches = [SHARED_MEMORY, *plan["caches"]]
        self.notes = Notes(plan["scratch"])

    def has(self, path: str) -> bool:
        if is_within_any(path, self.folders) or is_kernels(path):
            return True
        while is_within_any(path, self.caches):
            if self.notes.has("added", path):
                return True
            path = os.path.dirname(path)
        return False

    def claim(self, path: str) -> bool:
        """Whether the run may write at a path. A free name in a cache becomes the run's own."""
        if self.has(path):
            return True
        if not is_within_any(path, self.caches) or mode_of(path):
            return False
        if not real.access(os.path.dirname(path), os.W_OK):
            return False
        self.notes.add("added", path)
        return True

    def release(self, path: str) -> None:
        """For a name that the run deletes. A data loader uses a new one for each tensor."""
        if is_within(path, SHARED_MEMORY):
            self.notes.discard("added", path)

    def free_shared_memory(self) -> None:
        """A run that is cut short cleans nothing up, and the next one has to start from the same state."""
        for path in self.notes.all("added"):
            if is_within(path, SHARED_MEMORY):
                shutil.rmtree(path, ignore_errors=True)
                with contextlib.suppress(OSError):
                    real.remove(path)


def existing_entries(caches: list[str], writable: list[str], most: int) -> list[str]:
    """Paths that together cover what the caches hold. A folder stands for its files once there are too many."""
    covering = []
    pending = [member for folder in caches for member in _members(folder)]
    while pending:
        entry = pending.pop(0)
        if entry.path in writable:
            continue
        if entry.is_dir(follow_symlinks=False):
            members = _members(entry.path)
            has_room = len(covering) + len(pending) + len(members) <= most
            if has_room or any(is_within(folder, entry.path) for folder in writable):
                pending += members
                continue
        covering.append(entry.path)
    return covering


def _members(folder: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), real.scandir(folder) as entries:
        return list(entries)
    return []


def is_kernels(path: str) -> bool:
    """Whether it names a device or a process, and no file."""
    return is_within_any(path, KERNEL_FOLDERS) and not is_within(path, SHARED_MEMORY)


def is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)


def is_within_any(path: str, folders: Iterable[str]) -> bool:
    return (path + os.sep).startswith(_prefixes(*folders))


@cache
def _prefixes(*folders: str) -> tuple[str, ...]:
    """Each part of each path that a run opens is checked against them."""
    return tuple(folder + os.sep for folder in folders)
