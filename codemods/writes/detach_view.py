"""Detaches a view that is made under `no_grad`: it still shares its memory, and can be written to."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import call_on


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("made")[:1]):
        if isinstance(node, ast.expr):
            edit = call_on(syntax, node, "detach")
            yield Candidate("detach the view that is made under `no_grad`", (edit,), 8)
