"""Gives a graph to the gradients from which a loss is computed."""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import called_name, is_true, keyword
from ...faults.stale_graph.rule import SPENT
from ..candidate import Candidate, Project
from ..editing.expressions import set_keyword


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    is_spent = finding.kind == SPENT
    spans = finding.stack("spent")[:1] if is_spent else [site.span for site in finding.expressions("cuts")]
    edits = tuple(
        set_keyword(syntax, call, "create_graph", "True")
        for syntax, call in dict.fromkeys(project.calls(spans, "grad", "backward"))
        if called_name(call) in ("grad", "backward") and not is_true(keyword(call, "create_graph"))
    )
    if edits:
        yield Candidate("create the gradient's graph", edits, 10, "connected" if is_spent else "reconnected")
