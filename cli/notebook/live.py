"""Explains a crash under the cell that has failed, and warns of each silent fault."""

import os
import sys
from collections import deque
from pathlib import Path
from typing import Any

from ...explain.incidents import explained
from ...probe.protocol import Incident
from ...repair.settings import Options, resolve
from ...source.cells import Cells
from ...source.discovery import load
from ..output import incidents
from ..output.terminal import Line
from .history import Cell, History, execution_counts, same_code
from .host import host
from .names import names_of
from .printing import guarded, show
from .relocating import paths_in, relocated

MOST_CRASHES = 32  # that are remembered
ADVICE = "to repair it and verify the patch, put `%%safegrad` on the cell's first line, and run it again"


class Live:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.watch: Any = None
        self.source = ""  # of the running cell
        self.crash: tuple[BaseException, Incident | None] | None = None  # in that cell
        self.crashes: deque[tuple[str, list[Line]]] = deque(maxlen=MOST_CRASHES)
        self.events = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}

    def start(self) -> None:
        if host("watch").is_watched():
            return
        self.watch = host("watch").KernelWatch(self._warn)
        for event, callback in self.events.items():
            self.shell.events.register(event, callback)
        self.show_traceback = self.shell.showtraceback
        self.watch.patches.replace(self.shell, "showtraceback", self._show_traceback)
        self.watch.start()

    def stop(self) -> None:
        if self.watch is None:
            return
        for event, callback in self.events.items():
            self.shell.events.unregister(event, callback)
        self.watch.stop()
        self.watch = None

    def last_crash_of(self, source: str) -> list[Line]:
        """Its explanation, if a cell with this code has crashed."""
        return next((lines for crashed, lines in reversed(self.crashes) if same_code(crashed, source)), [])

    def _before_cell(self, info: Any) -> None:
        self.source = info.raw_cell
        self.crash = None
        with guarded():
            names = names_of(self.source)
            reads = sorted(names.reads if names else ())
            counts = execution_counts(self.shell)
            latest_first = sorted(counts, key=counts.__getitem__, reverse=True)
            self.watch.begin_cell(self.shell.user_global_ns, reads, latest_first)

    def _show_traceback(self, *args: Any, **kwargs: Any) -> Any:
        """The watch takes its own frames out of an exception, and has to see it before the user does."""
        if error := sys.exception():
            with guarded():
                self._note_crash(error)
        return self.show_traceback(*args, **kwargs)

    def _note_crash(self, error: BaseException) -> Incident | None:
        if self.crash is None or self.crash[0] is not error:
            self.crash = (error, self.watch.crash(error))
        return self.crash[1]

    def _after_cell(self, result: Any) -> None:
        if self.watch is None:
            return
        with guarded():
            error = result and result.error_in_exec
            incident = error and self._note_crash(error)
            if incident and (lines := self._lines(incident)):
                self.crashes.append((self.source, lines))
                show([*lines, ADVICE], sys.stderr)
        self.crash = None
        with guarded():
            self.watch.review()

    def _warn(self, incident: Incident) -> None:
        with guarded():
            if lines := self._lines(incident):
                show([*lines, ADVICE], sys.stderr)

    def _lines(self, incident: Incident) -> list[Line]:
        """Empty if the user ignores the finding."""
        used = self._cells_of(incident)
        cells = Cells.of({cell.number: cell.source for cell in used})
        files, _ = load([Path(file) for file in self.watch.project_files() if os.path.isfile(file)])
        sources = {**files, cells.path: cells}
        explanation = explained(relocated(incident, used, cells), sources, resolve(Path.cwd(), Options()))
        if explanation is None:
            return []
        return list(incidents.lines(explanation))

    def _cells_of(self, incident: Incident) -> list[Cell]:
        history = History(self.shell)
        paths = set(paths_in(incident))
        named = [filename for filename in history.numbers if os.path.realpath(filename) in paths]
        running = history.cells(named).get(history.running) or Cell(history.running, "", self.source)
        return [*history.behind(running.source, named), running]
