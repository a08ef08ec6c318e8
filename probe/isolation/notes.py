"""What the processes of a run tell each other, and safegrad, about the isolation.

A note is a symbolic link whose target is the note's text. One system call makes it, so it is whole at once, and it
outlasts a process that is killed.
"""

from __future__ import annotations

import contextlib
import hashlib
import os

from ..protocol import NOTES, Note
from .gates import mode_of, real

LONGEST_TEXT = 1000  # bytes: macOS has no longer links
TICK = 0.02  # seconds, by which a file's time may lag behind the clock


class Notes:
    def __init__(self, scratch: str) -> None:
        self.folder = os.path.join(scratch, NOTES)

    def add(self, kind: Note, text: str) -> None:
        """A note that is made again takes the later time."""
        path = self._path(kind, text)
        for folder in (self.folder, os.path.dirname(path)):
            if not mode_of(folder):
                with contextlib.suppress(FileExistsError):
                    real.mkdir(folder)
        try:
            real.symlink(os.fsencode(text)[:LONGEST_TEXT], path)
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                real.utime(path, follow_symlinks=False)

    def discard(self, kind: Note, text: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            real.remove(self._path(kind, text))

    def has(self, kind: Note, text: str) -> bool:
        return bool(mode_of(self._path(kind, text)))

    def all(self, kind: Note) -> list[str]:
        return [real.readlink(link) for link in self._links(kind)]

    def has_since(self, kind: Note, moment: float) -> bool:
        return any(real.lstat(link).st_mtime >= moment - TICK for link in self._links(kind))

    def _links(self, kind: Note) -> list[str]:
        folder = os.path.join(self.folder, kind)
        if not mode_of(folder):
            return []
        return [os.path.join(folder, name) for name in real.listdir(folder)]

    def _path(self, kind: Note, text: str) -> str:
        return os.path.join(self.folder, kind, hashlib.sha256(os.fsencode(text)).hexdigest())
