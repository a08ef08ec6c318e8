"""Gives a tensor that cannot be written to memory of its own, where it is made."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import call_on

TITLE = "copy the tensor before it is written to"
MOST_READS = 3


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("made")[:1]):
        if isinstance(node, ast.Call):
            yield Candidate(TITLE, (call_on(syntax, node, "clone"),), 12, is_clone=True)

    reads = list(project.expressions(finding.expressions("reads")))
    for syntax, node, _ in reads[:MOST_READS]:
        yield Candidate(TITLE, (call_on(syntax, node, "clone"),), 55)
