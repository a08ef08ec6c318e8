"""Gives a graph to the gradients from which a loss is computed."""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import called_name, is_true, keyword
from ...faults.stale_graph.rule import SPENT
from ..candidate import Candidate, Project, Treatment
from ..editing.expressions import set_keyword

BACKWARD_CALLS = ("grad", "backward")


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    treatment: Treatment
    if finding.kind == SPENT:
        spans = finding.stack("spent")[:1]
        treatment = "connected"
    else:
        spans = finding.spans("cuts")
        treatment = "reconnected"

    edits = []
    for syntax, call in dict.fromkeys(project.calls(spans, *BACKWARD_CALLS)):
        if called_name(call) in BACKWARD_CALLS and not is_true(keyword(call, "create_graph")):
            edits.append(set_keyword(syntax, call, "create_graph", "True"))
    if edits:
        yield Candidate("create the gradient's graph", tuple(edits), 10, treatment)
