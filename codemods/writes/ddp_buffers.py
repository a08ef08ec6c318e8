"""Stops DistributedDataParallel from rewriting buffers that a layer such as BatchNorm has saved."""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import set_keyword


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("writer") != "broadcast":
        return
    constructed = finding.stack("module")[:1]
    for syntax, call in project.calls(constructed, "DistributedDataParallel", "DDP"):
        edit = set_keyword(syntax, call, "broadcast_buffers", "False")
        yield Candidate("stop broadcasting buffers", (edit,), 35)
