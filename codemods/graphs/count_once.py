"""Drops one of two backward passes through the same loss."""

import ast
from collections.abc import Iterator

from ...analysis.syntax import Loop, Syntax
from ...source.text import Edit, Span
from ..candidate import Candidate, Project
from ..editing.statements import insert_after, remove, source_of


def propose(dropped: list[Span], kept: list[Span], project: Project) -> Iterator[Candidate]:
    calls = dict.fromkeys(project.calls(dropped, "backward"))
    kept_calls = {call for _, call in project.calls(kept, "backward")}
    edits: list[Edit] = []
    for syntax, call in calls:
        statement = syntax.parents[call]
        if not isinstance(statement, ast.Expr):
            return
        edits += _after_its_loop(syntax, statement) if call in kept_calls else [remove(syntax, [statement])]
    if edits:
        yield Candidate("run the backward once", tuple(edits), 10)


def _after_its_loop(syntax: Syntax, backward: ast.stmt) -> list[Edit]:
    """One call can be both passes, if it stands in the loop that sums its loss."""
    loop = syntax.parents[backward]
    if not isinstance(loop, Loop):
        return []
    return [remove(syntax, [backward]), insert_after(syntax, loop, source_of(syntax, [backward]))]
