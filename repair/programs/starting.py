"""Finds the way in which each program starts, and makes a note of a script that has none."""

from dataclasses import dataclass, replace
from pathlib import Path

from ...probe.protocol import Failure
from ...probe.vocabulary import NO_CUDA, OTHER
from ...source.notebook import Notebook
from ...source.text import Sources, shown
from ...verification.examination import Examination
from ...verification.running.runner import Runner
from ...verification.running.runs import Horizon, Program, Run, Setup
from ..report import Result
from ..wording.refused import refused
from .entry_points import EntryPoint

IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")
# A line that reads one of these, and raises, lacks what the user would have passed.
ARGUMENTS = ("argv", "environ")


@dataclass(frozen=True)
class Start:
    program: Program
    is_named: bool
    notes: tuple[str, ...] = ()  # on how it is run, for its result


def starts(runner: Runner, entries: list[EntryPoint], sources: Sources) -> tuple[list[Start], Sources]:
    """Also returns the sources, with each notebook's cells in the order in which they run.

    Only a program that can start in two ways costs a run here.
    """
    found = []
    for entry in entries:
        program = _first_that_starts(runner, entry.ways, sources)
        sources, notes = in_working_order(runner, program, sources)
        found.append(Start(program, entry.is_named, notes))
    return found, sources


def _first_that_starts(runner: Runner, ways: tuple[Program, ...], sources: Sources) -> Program:
    if len(ways) == 1:
        return ways[0]
    past_imports = []
    for program in ways:
        run = _plain_run(runner, program, sources, Horizon(1))
        if run.has_backward or not _fails_by_itself(run):
            return program
        if not _is_import_error(run.failure):
            past_imports.append(program)
    return (past_imports or ways)[0]


def in_working_order(runner: Runner, program: Program, sources: Sources) -> tuple[Sources, tuple[str, ...]]:
    """Follows a notebook's execution counts if it fails from top to bottom, and says so."""
    notebook = _notebook_of(program, sources)
    counted = notebook and notebook.in_counted_order()
    if counted is None:
        return sources, ()
    as_saved = _plain_run(runner, program, sources, runner.horizon)
    if not _fails_by_itself(as_saved):
        return sources, ()

    reordered = {**sources, counted.path: counted}
    as_counted = _plain_run(runner, program, reordered, runner.horizon)
    name = shown(counted.path)
    if _fails_by_itself(as_counted) and as_counted.iterations <= as_saved.iterations:
        return sources, (f"{name} was run from top to bottom; in the order of its execution counts it fails too",)
    order = ", ".join(map(str, counted.cells))
    how = f"its cells were run in the order of their execution counts: {order}"
    return reordered, (f"{name} fails from top to bottom, so {how}",)


def _notebook_of(program: Program, sources: Sources) -> Notebook | None:
    for word in program.command:
        if word.endswith(".ipynb"):
            file = sources.get((program.folder / word).resolve())
            return file if isinstance(file, Notebook) else None
    return None


def _plain_run(runner: Runner, program: Program, sources: Sources, horizon: Horizon) -> Run:
    run = runner.run(program, sources, Setup(horizon))
    if run.lacks_cuda:
        return runner.run(replace(program, cuda_on_cpu=True), sources, Setup(horizon))
    return run


def _fails_by_itself(run: Run) -> bool:
    """Whether it ends in an error that is neither autograd's nor the compiler's."""
    if run.succeeded or run.code is None or run.crashed:
        return False
    if run.failure is None:
        return True
    return run.failure["kind"] in (OTHER, NO_CUDA) and not run.failure["in_compiler"]


def with_notes(found: list[Start], outcomes: list[tuple[Examination, Result]]) -> list[Result]:
    """A script that nobody asked for, and that cannot start, is only a note if another one trained."""
    has_trained = any(each.plain.has_backward or each.has_fault for each, _ in outcomes)
    results = []
    for start, (examination, result) in zip(found, outcomes, strict=True):
        if has_trained and not start.is_named and _cannot_start(examination):
            cause = f"it {examination.plain.problem}"
            result = Result("clean", f"note: `{start.program}` cannot start, and was left out: {cause}")
        details = (*result.details, *start.notes, *refused(examination))
        results.append(replace(result, details=details, program=str(start.program)))
    return results


def _cannot_start(examination: Examination) -> bool:
    """Whether it lacks a module or its arguments."""
    run = examination.plain
    if run.has_backward or examination.has_fault or not _fails_by_itself(run):
        return False
    if run.failure is None:
        # It chose to exit, as a parser of arguments does.
        return True
    return _is_import_error(run.failure) or _reads_arguments(run.failure, examination.sources)


def _is_import_error(failure: Failure | None) -> bool:
    return failure is not None and failure["message"].startswith(IMPORT_ERRORS)


def _reads_arguments(failure: Failure, sources: Sources) -> bool:
    for path, line, *_ in failure["stack"]:
        file = sources.get(Path(path))
        if file:
            text = "".join(file.lines[line - 1 : line])
            return any(name in text for name in ARGUMENTS)
    return False
