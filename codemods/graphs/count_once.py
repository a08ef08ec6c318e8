"""Drops one of two backward passes through the same loss."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Loop, Syntax
from ...source.text import Edit, Span
from ..candidate import Candidate, OwnReading, Project
from ..editing.statements import move_after, remove


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    earlier = finding.spans("repeated")
    later = list(finding.stack("read")[:1])
    yield from _dropping(earlier, later, project, "last-backward")
    if earlier and set(earlier).isdisjoint(later):
        yield from _dropping(later, earlier, project, "first-backward")


def _dropping(dropped: list[Span], kept: list[Span], project: Project, reading: OwnReading) -> Iterator[Candidate]:
    calls = dict.fromkeys(project.calls(dropped, "backward"))
    kept_calls = {call for _, call in project.calls(kept, "backward")}
    edits: list[Edit] = []
    for syntax, call in calls:
        statement = syntax.parents[call]
        if not isinstance(statement, ast.Expr):
            return
        if call in kept_calls:
            edits += _after_its_loop(syntax, statement)
        else:
            edits.append(remove(syntax, [statement]))
    if edits:
        yield Candidate("run the backward once", tuple(edits), 10, reading)


def _after_its_loop(syntax: Syntax, backward: ast.stmt) -> list[Edit]:
    """Where both passes are one call, as in `for ...: total += loss; total.backward()`, moves it after the loop."""
    loop = syntax.parents[backward]
    if not isinstance(loop, Loop):
        return []
    return list(move_after(syntax, backward, loop))
