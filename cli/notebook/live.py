"""Explains a crash under the cell that has failed, and warns of each silent fault.

An incident names places in the code that IPython has compiled, so they are first moved to the text of the cells.
"""

import linecache
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...explain.incidents import explained
from ...probe.protocol import Incident
from ...repair.settings import Options, resolve
from ...source.discovery import load
from ...source.notebook import Cells
from ..output.terminal import Line
from ..reporter import incident_lines
from . import host
from .history import Cell, CellHistory, execution_counts, names_of, same_code
from .printing import guarded, show

MOST_CRASHES = 32  # that are remembered
ADVICE = "to repair it and verify the patch, put `%%safegrad` on the cell's first line, and run it again"

PLACE_TYPES = [str, int, int, int, int]
# What `%%time` calls the rest of its cell.
TIMED = ("<timed exec>", "<timed eval>")
LEADING_BLANKS = re.compile(r"(?P<lines>(?:[ \t]*\n)*)(?P<indent>[ \t]*)")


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
        """The explanation of the latest crash of a cell with this code, if there was one."""
        return next((lines for crashed, lines in reversed(self.crashes) if same_code(crashed, source)), [])

    def _before_cell(self, info: Any) -> None:
        self.source = info.raw_cell
        self.crash = None
        with guarded():
            names = names_of(self.source)
            reads = names.reads if names else ()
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
        """The explanation of an incident. Empty if the user's settings ignore its rule."""
        used = self._cells_of(incident)
        cells = Cells.of({cell.number: cell.source for cell in used})
        files, _ = load([Path(file) for file in self.watch.project_files() if os.path.isfile(file)])
        sources = {**files, cells.path: cells}
        explanation = explained(_relocated(incident, used, cells), sources, resolve(Path.cwd(), Options()))
        if explanation is None:
            return []
        return list(incident_lines(explanation))

    def _cells_of(self, incident: Incident) -> list[Cell]:
        history = CellHistory(self.shell)
        paths = set(_paths_in(incident))
        named = [filename for filename in history.numbers if os.path.realpath(filename) in paths]
        running = history.cells(named).get(history.running) or Cell(history.running, "", self.source)
        return [*history.behind(running.source, named), running]


class Shift(NamedTuple):
    extent: range  # the cell's lines in the text
    lines: int
    columns: int


def _paths_in(value: Any) -> Iterator[str]:
    if _is_place(value):
        yield value[0]
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(member)


def _relocated(incident: Any, used: list[Cell], cells: Cells) -> Any:
    """The last of `used` is the running cell."""
    shifts = {}
    for cell in used:
        compiled = "".join(linecache.getlines(cell.filename))
        shifts[os.path.realpath(cell.filename)] = _shift(cells.extents[cell.number], cell.source, compiled)

    magic = re.match(r"\s*%%time\b.*\n", used[-1].source)
    if magic:
        body = used[-1].source[magic.end() :]
        shift = _shift(cells.extents[used[-1].number], body, body.lstrip())
        shift = shift._replace(lines=shift.lines + magic[0].count("\n"))
        shifts.update(dict.fromkeys(map(os.path.realpath, TIMED), shift))
    return _moved(incident, shifts, str(cells.path))


def _shift(extent: range, typed: str, compiled: str) -> Shift:
    """IPython drops the blank lines at the top of a cell, and an indentation of all of it."""
    before = LEADING_BLANKS.match(typed)
    after = LEADING_BLANKS.match(compiled)
    assert before and after
    dropped = before["lines"].count("\n") - after["lines"].count("\n")
    return Shift(extent, extent.start + dropped, len(before["indent"]) - len(after["indent"]))


def _moved(value: Any, shifts: dict[str, Shift], path: str) -> Any:
    if _is_place(value):
        return _moved_place(value, shifts[value[0]], path) if value[0] in shifts else value
    if isinstance(value, dict):
        return {key: _moved(member, shifts, path) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_moved(member, shifts, path) for member in value]
    return value


def _moved_place(place: Any, shift: Shift, path: str) -> Any:
    _, line, column, end_line, end_column = place
    if end_line + shift.lines not in shift.extent:
        return place
    columns = shift.columns if column >= 0 else 0
    return (path, line + shift.lines, column + columns, end_line + shift.lines, end_column + columns)


def _is_place(value: Any) -> bool:
    return isinstance(value, list | tuple) and list(map(type, value)) == PLACE_TYPES
