"""`%%safegrad`: diagnoses, patches and verifies a cell, in copies of the kernel."""

import contextlib
import gc
import math
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import typer

from ...repair.programs.examine import allowances, horizon, unrelated_problems
from ...repair.report import Result
from ...repair.search.project import repair_programs
from ...repair.selection import static_findings
from ...repair.settings import Settings, resolve
from ...repair.wording.refused import refused
from ...source import ipython
from ...source.errors import InputError
from ...source.notebook import Cells
from ...source.text import Sources
from ...verification.running.kernel import CannotCopy, KernelRunner
from ...verification.running.runs import Program
from ..commands import application, options_from
from ..output import text
from ..output.terminal import ASIDE, PASSING, UNSURE, Line
from ..output.verbose import log_shown
from . import host
from .history import Cell, CellHistory, names_of
from .live import Live
from .printing import show
from .updating import Offers

MAGIC = "%%safegrad"
# In place of the magic, so that the lines below keep the numbers that the user sees.
FIRST_LINE = f"# {MAGIC}\n"
NOT_RUN_AGAIN = (
    "note: what earlier cells have built is not built again; "
    "for a patch to a constructor or an optimizer, build the model and the optimizer in this cell"
)
# The options of `safegrad fix` that make sense for a cell.
FLAGS = (
    "steps",
    "seconds",
    "until_failure",
    "timeout",
    "allow_network",
    "allow_unconfined",
    "prefer",
    "select",
    "ignore",
    "unsafe_fixes",
    "verbose",
)
# Typer does not export this class, which is Click's in some of its versions and its own in others.
UsageError: Any = typer.BadParameter.__base__


def repair_cell(shell: Any, line: str, body: str, live: Live, offers: Offers) -> None:
    command = _fix_command()
    words = _words(line)
    if "--help" in words:
        show(command.get_help(typer.Context(command, info_name=MAGIC)).splitlines())
        return
    try:
        flags = command.make_context(MAGIC, words).params
    except UsageError as error:
        raise InputError(f"{error.format_message().rstrip('.')}; `{MAGIC} --help` lists the flags") from None
    is_verbose = flags.pop("verbose")
    # The project's command has no part in a cell.
    settings = replace(resolve(Path.cwd(), options_from(flags, ())), run=())
    _repair(shell, body, settings, is_verbose, live, offers)


def _fix_command() -> Any:
    """A fresh copy of `safegrad fix`, which only reads the flags."""
    group: Any = typer.main.get_command(application(["fix"]))
    command = group.commands["fix"]
    command.params = [option for option in command.params if option.name in FLAGS]
    command.help = "Diagnose, patch and verify this cell, and offer the patched cell. Nothing is written."
    return command


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError as error:
        raise InputError(f"the flags cannot be read: {error}") from None


def _repair(shell: Any, body: str, settings: Settings, is_verbose: bool, live: Live, offers: Offers) -> None:
    source = FIRST_LINE + body.rstrip()
    # A class that was defined anew lingers in a cycle, and its old cell would seem to matter still.
    gc.collect()
    history = CellHistory(shell)
    earlier = history.behind(source)
    cells = Cells.of({**{cell.number: cell.source for cell in earlier}, history.running: source})
    sources = {cells.path: cells}
    try:
        result = _repaired(_kernel(shell, source, earlier, live), history.running, sources, settings, is_verbose)
    except CannotCopy as obstacle:
        show([Line(f"the kernel's state cannot be copied, so the cell was not run: {obstacle}", UNSURE)])
        show(_diagnosis(sources, settings, live.last_crash_of(body)))
        return

    details = (*map(_for_a_cell, result.details), *_lines_not_run(cells, history.running))
    has_noted_fault = any(detail.startswith("note: SG") and "--prefer" in detail for detail in details)
    if earlier and not result.after and (result.findings or has_noted_fault):
        details += (NOT_RUN_AGAIN,)
    show(text.result_lines(replace(result, details=details), sources, with_changes=True))
    if patched := result.after.get(cells.path):
        assert isinstance(patched, Cells)
        changed = {number: each for number, each in patched.cells.items() if each != cells.cells[number]}
        changed.pop(history.running, None)
        offers.offer(changed, patched.cells[history.running].replace(FIRST_LINE, "", 1))


def _kernel(shell: Any, source: str, earlier: list[Cell], live: Live) -> Any:
    def leave() -> None:
        _mute(shell)
        live.stop()

    names = names_of(source)
    history_file = os.path.realpath(shell.history_manager.hist_file)
    return host("holdings").Kernel(
        namespace=shell.user_global_ns,
        filenames={cell.number: cell.filename for cell in earlier},
        reads=names.reads if names else (),
        flags=shell.compile.flags,
        own_files=[history_file + suffix for suffix in ("", "-journal", "-wal")],
        leave=leave,
    )


def _repaired(kernel: Any, number: int, sources: Sources, settings: Settings, is_verbose: bool) -> Result:
    is_endless = settings.until_failure and "timeout" not in settings.origins
    timeout = math.inf if is_endless else settings.timeout
    program = Program(("cell", str(number)), Path.cwd())
    progress = partial(_show_progress, is_verbose)
    log = log_shown() if is_verbose else contextlib.nullcontext()
    runner = KernelRunner(sources, kernel, horizon(settings), timeout, settings.until_failure, allowances(settings))
    with runner, log:
        [(judge, result)] = repair_programs(runner, [program], sources, settings, progress)

    details = [*result.details, *refused(judge.examination)]
    if result.after:
        details += [f"the cell still {problem}" for problem in unrelated_problems(judge.examination)]
    if not result.is_settled:
        details += map(_about_spent_graph, runner.copy.spent)
    return replace(result, details=tuple(details))


def _show_progress(is_verbose: bool, message: str) -> None:
    if is_verbose or not message.startswith(PASSING):
        show([Line(message, ASIDE)], sys.stderr)


def _about_spent_graph(name: str) -> str:
    return f"note: `{name}` holds a graph that an earlier cell has spent; if this cell needs it, build it afresh"


def _for_a_cell(detail: str) -> str:
    return detail.replace("`safegrad fix", f"`{MAGIC}")


def _lines_not_run(cells: Cells, number: int) -> Iterator[str]:
    for line in cells.extents[number]:
        if ipython.HIDDEN in cells.lines[line - 1]:
            yield f"note: {cells.place(line)} is IPython's own, and was not run"


def _diagnosis(sources: Sources, settings: Settings, last_crash: list[Line]) -> Iterator[Line]:
    yield from last_crash
    found = static_findings(sources, settings)
    if found:
        summary = "that is what the source of the cells shows; no patch was tried"
    else:
        summary = "the source of the cells alone shows no fault"
    yield from text.result_lines(Result("found", summary, tuple(found)), sources)
    yield Line("to verify a patch, save the notebook and run `safegrad fix` on its file")


def _mute(shell: Any) -> None:
    """Keeps a fork of the kernel from printing in the front end.

    Loggers and progress bars hold on to the stream objects, so it changes those and not `sys.stdout`.
    """
    if not hasattr(shell, "kernel"):
        # A terminal's streams are descriptors, which the fork has replaced.
        return
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "pub_thread"):
            vars(stream).update(write=_write, flush=_drop)
    shell.display_pub.publish = _drop
    shell.display_pub.clear_output = _drop
    # Widgets send their own messages.
    vars(shell.kernel.session)["send"] = _drop


def _write(text: str) -> int:
    os.write(2, text.encode(errors="backslashreplace"))
    return len(text)


def _drop(*_: Any, **__: Any) -> None:
    """Takes what was meant for the front end."""
