"""The faults that can be found without running anything."""

import ast
from collections.abc import Iterable, Iterator

from ..source.text import SourceFile, Sources
from .checks import compiled, functions, leaks, lone_layers, loop_order, segments, weights
from .findings import Finding
from .flow.entries import runs_in, tolerating
from .flow.evidence import Sighting
from .flow.project import ModuleIndex

CHECKS_OF_A_RUN = (loop_order.sightings, leaks.sightings, segments.sightings)
CHECKS_OF_A_FILE = (functions.sightings, weights.sightings)


def static_findings(sources: Sources) -> list[Finding]:
    """The faults that the source makes certain."""
    found = _findings(sources, _sightings(ModuleIndex(sources)), certain=True)
    return [*found, *compiled.findings(sources)]


def suspicions(sources: Sources) -> list[Finding]:
    """The faults that depend on something unknown, such as a branch.

    Each has the code of the fault that it may be.
    """
    project = ModuleIndex(sources)
    called = _sightings(project)
    # What a caller shows of a write says more.
    known = {_write_of(evidence) for evidence in called}
    alone = [evidence for evidence in lone_layers.sightings(project) if _write_of(evidence) not in known]
    return _findings(sources, called + alone, certain=False)


def _sightings(project: ModuleIndex) -> list[Sighting]:
    found: list[Sighting] = []
    files = [file for file in project.sources.values() if "torch" in file.text]
    for run in runs_in(project, _calls_to_reach) if files else ():
        found += run.evidence
        for check in CHECKS_OF_A_RUN:
            with tolerating(run.scope.file):
                found += check(run)
    for check in CHECKS_OF_A_FILE:
        for file in files:
            with tolerating(file):
                found += check(file, project)
    return found


def _calls_to_reach(file: SourceFile) -> Iterator[ast.Call]:
    if "torch" in file.text:
        yield from loop_order.calls_to_reach(file)
        yield from segments.calls_to_reach(file)


def _write_of(evidence: Sighting) -> object:
    place = evidence.stacks.get("written")
    return place and place.node


def _findings(sources: Sources, sightings: Iterable[Sighting], certain: bool) -> list[Finding]:
    # Certain evidence comes first, so that a fault that is certain on one path is no suspicion too.
    distinct: dict[object, Sighting] = {}
    for evidence in sorted(sightings, key=lambda evidence: not evidence.certain):
        distinct.setdefault(evidence.identity(), evidence)

    by_place: dict[object, Finding] = {}
    for evidence in distinct.values():
        if evidence.certain == certain and (finding := evidence.to_finding(sources)):
            by_place[finding.code, finding.span] = finding
    return list(by_place.values())
