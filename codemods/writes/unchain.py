"""Rewrites a whole statement of writes, such as `x.exp_().mul_(2)`, of which no single one can be changed alone."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import call_on, end_of, insert_at, start_of
from .out_of_place import TITLE, has_twin, to_twin

COPY_TITLE = "compute out of place, and copy the result back"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, writer in project.find(finding.stack("written")[:1]):
        target, links = _chain(syntax, writer)
        if len(links) > 1 and dotted(target):
            assignment = insert_at(syntax, start_of(syntax, links[0]), f"{syntax.text(target)} = ")
            yield Candidate(TITLE, (assignment, *_twins(syntax, links)), 32)

    # A write that saves its own result has no read to clone, and other names may have to see it.
    if not finding.facts.get("output"):
        return
    for syntax, saver in project.find(finding.stack("saved")[:1]):
        target, links = _chain(syntax, saver)
        if not links or not isinstance(target, ast.expr):
            continue
        opening = insert_at(syntax, start_of(syntax, links[0]), f"{syntax.text(target)}.copy_(")
        closing = insert_at(syntax, end_of(syntax, links[0]), ")")
        edits = (opening, *_twins(syntax, links), closing)
        yield Candidate(COPY_TITLE, edits, 52)
        # Out of place, the operation may save its input instead.
        yield Candidate(COPY_TITLE, (call_on(syntax, target, "clone"), *edits), 53)


def _chain(syntax: Syntax, node: ast.AST) -> tuple[ast.AST, list[ast.Call]]:
    """What a statement writes to, and its calls, the last first. There are none unless all have a twin."""
    statement = syntax.statement(node)
    if not isinstance(statement, ast.Expr):
        return node, []
    target = statement.value
    links = []
    while isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):
        if not has_twin(called_name(target)) or syntax.qualified(target.func):
            return node, []
        links.append(target)
        target = target.func.value
    if not dotted(target) and not isinstance(target, ast.Subscript):
        return node, []
    return target, links


def _twins(syntax: Syntax, links: list[ast.Call]) -> list[Edit]:
    return [to_twin(syntax, link) for link in links]
