"""Adds a missing `zero_grad`, or moves one that clears too early."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Loop, Syntax, called_name
from ..candidate import Candidate, Project
from ..editing.expressions import atom
from ..editing.order import enclosing, in_one_scope, move_before, optimizer_of, siblings, statements_at
from ..editing.statements import end_of_step, insert_after, insert_before, move_after, remove

BEFORE = "clear the gradients before the backward"
AFTER = "clear the gradients after the step"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    steps = finding.stack("step")
    if finding.span in steps:
        yield from _added(finding, project)
        return

    for syntax, clearing, backward in in_one_scope(project, finding.stack("cleared"), finding.stack("backward")):
        pair = siblings(syntax, clearing, backward)
        if pair and pair[0] in syntax.following(pair[1]):
            yield Candidate(BEFORE, move_before(syntax, clearing, pair[1]), 10)
        for loop in _loops_without(syntax, backward, finding, project):
            yield Candidate("clear the gradients once for all micro-batches", move_before(syntax, clearing, loop), 12)
    for syntax, clearing, step in in_one_scope(project, finding.stack("cleared"), steps):
        yield Candidate(AFTER, move_after(syntax, clearing, end_of_step(syntax, step)), 14)

    # The two may stand in different functions, or another call may do the work already.
    for syntax, clearing in statements_at(project, finding.stack("cleared")[:1]):
        yield Candidate("drop the early `zero_grad`", (remove(syntax, [clearing]),), 16)
        for candidate in _added(finding, project):
            yield Candidate(candidate.title, (remove(syntax, [clearing]), *candidate.edits), candidate.rank + 10)


def _loops_without(syntax: Syntax, backward: ast.stmt, finding: Finding, project: Project) -> list[Loop]:
    """The outermost loop that repeats the backward and not the step, if the two share a function."""
    steps = [step for _, _, step in in_one_scope(project, [syntax.span(backward)], finding.stack("step"))]
    loops = [outer for outer in enclosing(syntax, backward) if isinstance(outer, Loop)]
    return [loop for loop in loops if steps and loop not in enclosing(syntax, steps[0])][-1:]


def _added(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, call in project.calls(finding.stack("step")[:1], "step"):
        optimizer = optimizer_of(call) if called_name(call) == "step" else None
        if optimizer is None:
            continue
        step = syntax.statement(call)
        text = f"{atom(syntax.text(optimizer))}.zero_grad()"
        for _, backward, _ in in_one_scope(project, finding.stack("backward"), finding.stack("step")[:1]):
            pair = siblings(syntax, backward, step)
            # A step under a condition of its own may wait for several backward passes.
            if pair:
                yield Candidate(BEFORE, (insert_before(syntax, pair[0], text),), 10 if pair[1] is step else 14)
        yield Candidate(AFTER, (insert_after(syntax, end_of_step(syntax, step), text),), 12)
