"""`safegrad check`: the findings that source alone makes certain."""

from collections.abc import Sequence
from pathlib import Path

from ..source.discovery import Exclusion, read_all
from ..source.errors import Problems
from ..source.parsing import syntax_errors
from ..source.text import Sources
from ..source.writing import half_written
from ..verification.verdicts import plural
from .report import Report, Result, as_notes
from .selection import static_findings
from .settings import Settings
from .wording.causes import one_for_each_cause


def check(paths: Sequence[Path], settings: Settings) -> Report:
    sources, problems = _load(paths, settings.exclusion)
    found = static_findings(sources, settings)
    files = plural(len(sources), "file")
    if found:
        count = plural(len(one_for_each_cause(found)), "finding")
        result = Result("found", f"{count} in {files}", tuple(found))
    else:
        result = Result("clean", f"no fault in the source of {files}")
    return Report((result, *as_notes(half_written(sources))), sources, sources, tuple(problems.values()))


def _load(paths: Sequence[Path], exclusion: Exclusion | None) -> tuple[Sources, Problems]:
    """As `load`, but keeps no trees: the analysis needs few of them, and they are large."""
    files, problems = read_all(paths, exclusion)
    errors = syntax_errors(list(files.values()))
    sources = {}
    for (path, file), error in zip(files.items(), errors, strict=True):
        if error:
            problems[path] = error
        else:
            sources[path] = file
    return sources, problems
