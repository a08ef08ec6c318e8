"""Refuses the writes that Python knows of, and that have got past the redirection."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable
from typing import Any

from ..patches import Patches
from .gates import path_of
from .scratch import Scratch
from .system_calls import WRITE_FLAGS

# For each audited event: which of its arguments are written to.
AUDITED = {
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.mkdir": (0,),
    "os.truncate": (0,),
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
    "os.chmod": (0,),
    "os.utime": (0,),
    "os.chown": (0,),
}
# These change a file through a descriptor that need not be open for writing.
NEED_NO_ACCESS = ("os.chmod", "os.chown")


class Audit:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        # For further events. A second hook would slow down every `id` and every look at a frame.
        self.checks: dict[str, Callable[..., None]] = {}
        self.is_on = False

    def install(self, patches: Patches) -> None:
        """Python cannot remove an audit hook, so undoing it only switches it off."""
        sys.addaudithook(self._hook)
        patches.replace(self, "is_on", True)

    def _hook(self, event: str, args: tuple[Any, ...]) -> None:
        if not self.is_on:
            return
        if event == "open":
            self._check_opening(args[0], args[2])
        elif event in self.checks:
            self.checks[event](*args)
        for index in AUDITED.get(event, ()):
            target = args[index]
            if not isinstance(target, int):
                self.require_writable(target)
            elif event in NEED_NO_ACCESS:
                self.require_writable(path_of(target))

    def _check_opening(self, path: Any, flags: int) -> None:
        if isinstance(path, int):  # a file that is open already
            return
        self.scratch.note_opened(os.fsdecode(path))
        if flags & WRITE_FLAGS:
            self.require_writable(path)

    def require_writable(self, path: Any) -> None:
        name = os.path.abspath(os.fsdecode(path))
        if self.scratch.writable.claim(name):
            return
        # The program may catch the error.
        self.scratch.notes.add("write", name)
        raise PermissionError(errno.EACCES, "safegrad cannot send this write to scratch space", path)
