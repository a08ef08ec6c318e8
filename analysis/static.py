"""The faults that can be found without running anything."""

from ..source.text import Sources
from .findings import Finding
from .flow.compiled import compiled_steps
from .flow.entries import evidence_in
from .flow.evidence import Sighting


def static_findings(sources: Sources) -> list[Finding]:
    """The faults that the source makes certain."""
    return [*_findings(sources, certain=True), *compiled_steps(sources)]


def suspicions(sources: Sources) -> list[Finding]:
    """The faults that depend on something unknown, such as a branch.

    Each has the code of the fault that it may be.
    """
    return _findings(sources, certain=False)


def _findings(sources: Sources, certain: bool) -> list[Finding]:
    # Certain evidence comes first, so that a fault that is certain on one path is no suspicion too.
    distinct: dict[object, Sighting] = {}
    for evidence in sorted(evidence_in(sources), key=lambda evidence: not evidence.certain):
        distinct.setdefault(evidence.identity(), evidence)

    by_place: dict[object, Finding] = {}
    for evidence in distinct.values():
        if evidence.certain == certain and (finding := evidence.to_finding(sources)):
            by_place[finding.code, finding.span] = finding
    return list(by_place.values())
