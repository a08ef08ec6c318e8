"""Gives a tensor that cannot be written to memory of its own, where it is made."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import call_on


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("made")[:1]):
        if isinstance(node, ast.Call):
            yield Candidate(
                "copy the tensor before it is written to", (call_on(syntax, node, "clone"),), 12, keeps_values=True
            )
    for syntax, node, _ in list(project.expressions(finding.expressions("reads")))[:3]:
        yield Candidate("copy the tensor before it is written to", (call_on(syntax, node, "clone"),), 55)
