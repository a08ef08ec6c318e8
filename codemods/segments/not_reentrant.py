"""Passes `use_reentrant=False`, under which a segment is a part of the graph like any other code."""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import set_keyword
from ..editing.flags import set_by_caller

TITLE = "checkpoint without re-entering autograd"
CHECKPOINTS = ("checkpoint", "checkpoint_sequential")


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for edit in set_by_caller(project, finding.stack("segment"), "use_reentrant", "False"):
        yield Candidate(TITLE, (edit,), 9)
    for syntax, call in project.calls(finding.stack("segment")[:1], *CHECKPOINTS):
        yield Candidate(TITLE, (set_keyword(syntax, call, "use_reentrant", "False"),), 10)
