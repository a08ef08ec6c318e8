"""Notices the files that are saved while safegrad runs. A run reads unpatched files from the disk."""

from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Self

from .discovery import read
from .errors import InputError
from .notebook import Notebook
from .text import SourceFile, Sources, shown

# What tells one save of a file from the next, or None if it is gone.
Stamp = tuple[int, int, int] | None


class DiskState:
    """The files as they are now, to be compared with the disk later.

    As a context, it names a change in place of any error, since a change can cause one.
    """

    def __init__(self, *versions: Sources) -> None:
        self.files = {path: file for sources in versions for path, file in sources.items()}
        self.stamps = {path: _stamp(path) for path in self.files}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        if isinstance(error, Exception):
            refuse_changed(self.changed())

    def changed(self) -> list[Path]:
        return [path for path, file in self.files.items() if self._has_changed(file)]

    def _has_changed(self, file: SourceFile) -> bool:
        # An edit that was taken back leaves the same text, though a run may have read the other.
        # A notebook is never run from the disk, and Jupyter saves it for each new output.
        if not isinstance(file, Notebook) and _stamp(file.path) != self.stamps[file.path]:
            return True
        try:
            return read(file.path).text != file.text
        except InputError:
            return True


def refuse_changed(paths: Iterable[Path]) -> None:
    names = ", ".join(map(shown, paths))
    if names:
        consequence = "there is no verdict, and nothing was written; run it again"
        raise InputError(f"{names} changed while safegrad ran, so {consequence}") from None


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
