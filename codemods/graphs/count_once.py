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
    if earlier == later and (callers := _where_they_part(finding.stack("spent"), finding.stack("read"))):
        earlier, later = callers
    yield from _dropping(earlier, later, project, "last-backward")
    if earlier and set(earlier).isdisjoint(later):
        yield from _dropping(later, earlier, project, "first-backward")


def _where_they_part(first: tuple[Span, ...], second: tuple[Span, ...]) -> tuple[list[Span], list[Span]] | None:
    """The two calls of a helper that runs the backward for both, such as `optimizer.backward(loss)`."""
    return next((([one], [other]) for one, other in zip(first, second, strict=False) if one != other), None)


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
            edits.append(remove(syntax, [_with_its_context(syntax, statement)]))
    if edits:
        yield Candidate("run the backward once", tuple(edits), 10, reading)


def _with_its_context(syntax: Syntax, statement: ast.stmt) -> ast.stmt:
    """A `with` that holds nothing else goes too."""
    parent = syntax.parents[statement]
    if isinstance(parent, ast.With) and parent.body == [statement]:
        return _with_its_context(syntax, parent)
    return statement


def _after_its_loop(syntax: Syntax, backward: ast.stmt) -> list[Edit]:
    """Where both passes are one call, as in `for ...: total += loss; total.backward()`, moves it after the loop."""
    loop = syntax.parents[backward]
    if not isinstance(loop, Loop):
        return []
    return list(move_after(syntax, backward, loop))
