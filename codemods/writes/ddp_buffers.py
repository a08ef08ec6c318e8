"""Stops DistributedDataParallel from rewriting buffers that a layer such as BatchNorm has saved."""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import set_keyword


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("writer") == "broadcast":
        for syntax, call in project.calls(finding.stack("module")[:1], "DistributedDataParallel", "DDP"):
            yield Candidate("stop broadcasting buffers", (set_keyword(syntax, call, "broadcast_buffers", "False"),), 35)
