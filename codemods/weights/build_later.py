"""Builds the optimizer after the model has its final layers."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, dotted
from ..candidate import Candidate, Project
from ..editing.order import in_one_scope, move_before, siblings
from ..editing.statements import insert_after, remove, source_of_each


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, built, assigned in in_one_scope(project, finding.stack("built"), finding.stack("assigned")):
        pair = siblings(syntax, built, assigned)
        if pair is None or pair[1] not in syntax.following(pair[0]):
            continue
        building, assigning = pair
        moved = _with_dependants(syntax, building, assigning)
        removals = [remove(syntax, [statement]) for statement in moved]
        insertion = insert_after(syntax, assigning, source_of_each(syntax, moved))
        yield Candidate("build the optimizer after the layer", (*removals, insertion), 10)
        yield Candidate("add the layer before the optimizer is built", move_before(syntax, assigning, building), 12)


def _with_dependants(syntax: Syntax, building: ast.stmt, last: ast.stmt) -> list[ast.stmt]:
    """The statement that builds the optimizer, and those before `last` that use it, as a scheduler's does."""
    moved = [building]
    following = syntax.following(building)
    for statement in following[: following.index(last)]:
        made = {dotted(target) for each in moved for target in getattr(each, "targets", ())} - {""}
        if any(dotted(node) in made for node in ast.walk(statement)):
            moved.append(statement)
    return moved
