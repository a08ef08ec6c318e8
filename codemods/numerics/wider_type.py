"""Computes in float64 from the operation that saturates to the one that brings its value back."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, end_of, insert_at, start_of
from ..editing.operands import application


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    edits: list[Edit] = []
    for syntax, node in project.find(finding.spans("sources")):
        if applied := application(syntax, node):
            edits += _converted(syntax, applied.operands[0], "double")
    for syntax, node in project.find(finding.stack("used")[:1]):
        if edits and isinstance(node, ast.expr):
            yield Candidate("compute it in float64", (*edits, *_converted(syntax, node, "float")), 15)


def _converted(syntax: Syntax, node: ast.expr, method: str) -> list[Edit]:
    """Insertions only, since one of the expressions may hold the other."""
    if atom(syntax.text(node)) == syntax.text(node):
        return [insert_at(syntax, end_of(syntax, node), f".{method}()")]
    return [insert_at(syntax, start_of(syntax, node), "("), insert_at(syntax, end_of(syntax, node), f").{method}()")]
