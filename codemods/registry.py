"""Runs the codemods that a finding's rule names.

Each has a `propose(finding, project)` that yields candidates.
"""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from importlib import import_module

import libcst as cst

from ..analysis.findings import Finding
from ..faults.registry import SYMPTOMS
from ..source.text import SourceFile, Sources, apply_edits, changed_files
from .candidate import Candidate, Project
from .editing.statements import NotApplicable


def candidates(
    finding: Finding, sources: Sources, readings: Container[str] = ()
) -> Iterator[tuple[Candidate, Sources]]:
    """Each distinct patch that parses, with the patched sources, in the order to try them.

    One that changes what the program does is among them only if it follows one of these readings, and then comes first.
    """
    found = []
    for name in SYMPTOMS[finding.kind].codemods:
        codemod = import_module(f".{name}", __package__)
        found += _proposed(partial(codemod.propose, finding, Project(sources)))
    return _patches([each for each in found if not each.has_own_reading or each.gives in readings], sources)


def _proposed(propose: Callable[[], Iterable[Candidate]]) -> list[Candidate]:
    """A codemod that gives up keeps the candidates that it has yielded until then."""
    found = []
    # libcst recurses over long sums, and may not know the newest syntax.
    with contextlib.suppress(NotApplicable, RecursionError, cst.ParserSyntaxError):
        for candidate in propose():
            found.append(candidate)
    return found


def _patches(found: list[Candidate], sources: Sources) -> Iterator[tuple[Candidate, Sources]]:
    seen: set[tuple[SourceFile, ...]] = set()
    for candidate in sorted(found, key=lambda candidate: (not candidate.has_own_reading, candidate.rank)):
        try:
            patched = apply_edits(sources, candidate.edits)
        except ValueError:  # Its edits overlap.
            continue
        files = tuple(changed_files(sources, patched))
        if files and files not in seen and all(file.parses() for file in files):
            seen.add(files)
            yield candidate, patched
