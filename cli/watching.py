"""`safegrad.watch()`: what `safegrad run` does, for a block of Python."""

import os
import sys
from pathlib import Path
from types import TracebackType
from typing import Self

from ..probe import places
from ..probe.interruptions import is_interruption
from ..probe.protocol import LIVE_VARIABLE, PLAN_VARIABLE, Incident


class SilentFaultError(RuntimeError):
    """Raised under `watch(stop=True)`, at the step that shows the fault."""


class watch:  # noqa: N801
    """Explains a crash in the block, in a note on its exception, and warns once on stderr about each silent fault.

    With `stop`, a silent fault raises `SilentFaultError` instead. With `trace`, every step is followed.
    """

    def __init__(self, *, stop: bool = False, trace: bool = False) -> None:
        self.stop = stop
        self.trace = trace
        self.warnings: list[str] = []  # the text of each
        self._root = Path.cwd().resolve()
        self._watch = None

    def __enter__(self) -> Self:
        from ..probe.hosts.live.watch import LiveWatch

        # Under `safegrad run`, `fix` or another watch, the training is being watched already.
        if LiveWatch.current is None and os.environ.keys().isdisjoint((LIVE_VARIABLE, PLAN_VARIABLE)):
            places.project_folders.append(str(self._root))
            self._watch = LiveWatch(self._warn, self.trace)
            self._watch.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        watching, self._watch = self._watch, None
        if watching is None:
            return
        # One exception is enough.
        self.stop = self.stop and error is None
        try:
            incident = error and watching.crash(error)
        finally:
            watching.stop()
        if error and incident and (text := describe(incident, self._root, _command())[0]):
            error.add_note(f"\n{text}")

    def _warn(self, incident: Incident) -> None:
        text, is_certain = describe(incident, self._root, _command())
        if not text:
            return
        self.warnings.append(text)
        if self.stop and is_certain:
            raise SilentFaultError(f"\n{text}")
        print(f"\n{text}", file=sys.stderr)


def describe(incident: Incident, root: Path, command: list[str]) -> tuple[str, bool]:
    """The text, and whether the fault is more than possible."""
    try:
        from .output.terminal import plain_text
        from .reporter import worded

        wording = worded(incident, places.loaded_project_files(), root, command)
        return plain_text(wording.lines), wording.is_certain
    except Exception as error:
        if is_interruption(error):
            raise
        return f"safegrad itself failed, and cannot word what it saw. {type(error).__name__}: {error}", False


def _command() -> list[str]:
    """The one that started this process, if it runs a program."""
    return ["python", *sys.orig_argv[1:]] if sys.argv[0] not in ("", "-", "-c") else []
