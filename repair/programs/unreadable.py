"""Tells which of the files that cannot be read or parsed matter. The others are only notes."""

from collections.abc import Sequence
from pathlib import Path

from ...source.errors import Problems
from ...source.text import MOST_CODE_BYTES
from ...verification.examination import Examination
from ..report import Result, as_notes
from ..settings import Settings

SIGNS_OF_TRAINING = (b"torch", b"backward")


def errors_and_notes(
    problems: Problems, paths: Sequence[Path], examinations: Sequence[Examination], settings: Settings
) -> tuple[list[str], list[Result]]:
    """With no run, the source is all that there is to look at, and each file matters."""
    named = {path.resolve() for path in paths}
    errors, notes = [], []
    for path, problem in problems.items():
        is_wanted = path in named or path.is_dir() or not examinations
        may_be_script = not settings.run and _may_train(path)
        if is_wanted or may_be_script or any(_may_load(examination, path) for examination in examinations):
            errors.append(problem)
        else:
            notes.append(f"left out, since no run loaded it: {problem}")
    return errors, as_notes(notes)


def _may_train(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            start = stream.read(MOST_CODE_BYTES)
    except OSError:
        return True
    return any(sign in start for sign in SIGNS_OF_TRAINING)


def _may_load(examination: Examination, path: Path) -> bool:
    if path.name in str(examination.program):
        return True
    runs = [run for run in (examination.plain, examination.observed) if run]
    # A SyntaxError names its file. A newer Python than safegrad's may parse the file, and then it has run.
    return any(run.ran(path) or (not run.succeeded and path.name in run.problem + run.output) for run in runs)
