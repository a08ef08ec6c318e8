"""Watches the real training of a kernel, cell by cell."""

from __future__ import annotations

import ast
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ... import places
from ...protocol import LIVE_VARIABLE, PLAN_VARIABLE, Incident
from ..live.stint import Stint
from ..live.watch import LiveWatch
from .definitions import as_run
from .holdings import TRAINED, call_where_built


def is_watched() -> bool:
    """As under `safegrad run`, or inside `safegrad.watch()`."""
    return LiveWatch.current is not None or not os.environ.keys().isdisjoint((LIVE_VARIABLE, PLAN_VARIABLE))


class KernelWatch(LiveWatch):
    def __init__(self, on_silent: Callable[[Incident], None]) -> None:
        super().__init__(on_silent)
        self.patches.replace(places, "project_folders", [*places.project_folders, os.path.realpath(os.curdir)])

    def begin_cell(self, namespace: dict[str, Any], reads: Iterable[str], filenames: list[str]) -> None:
        """`filenames` are those of the cells so far, the latest first."""
        # The cell has no frame yet, and those of the kernel must not pass for the program's.
        places.floor = sys._getframe()
        try:
            self.expect_new_run()
            if self.stint:
                self.shield.charged(_adopt, self.stint, namespace, reads, filenames)
        finally:
            places.floor = None

    def project_files(self) -> list[str]:
        """The project's files that the cells have imported."""
        return places.loaded_project_files()


def _adopt(stint: Stint, namespace: dict[str, Any], reads: Iterable[str], filenames: list[str]) -> None:
    def place(optimizer: Any) -> None:
        if optimizer in stint.recorder.optimizers:
            for observer in stint.tracker.observers:
                observer.adopt(optimizer)

    stint.session.adopt(value for value in map(namespace.get, reads) if issubclass(type(value), TRAINED))
    call_where_built(place, namespace, _statements(filenames))


def _statements(filenames: list[str]) -> Iterator[tuple[str, ast.stmt]]:
    for filename in filenames:
        yield from ((filename, statement) for statement in reversed(_statements_of(filename)))


@functools.lru_cache(maxsize=1024)
def _statements_of(filename: str) -> list[ast.stmt]:
    """A cell's statements. They can be cached, since IPython names a cell's code after its text."""
    try:
        return as_run(filename).body
    except (SyntaxError, ValueError):
        return []
