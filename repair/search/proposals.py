"""The next steps that a search can take, likeliest first, and the limit on how many it may run."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...analysis.findings import Finding
from ...codemods.candidate import Candidate, Treatment
from ...codemods.registry import candidates
from ...faults.registry import SYMPTOMS
from ...source.text import Edit, SourceFile, Sources, apply_edits, changed_files
from ...verification.readings.names import kinds
from ...verification.readings.references import Reference
from ..settings import Progress
from ..wording.explanation import joined_titles

MOST_FINDINGS_TRIED = 3  # one at a time


@dataclass(frozen=True)
class Fix:
    finding: Finding
    title: str
    sources: Sources  # with this fix and those before it


@dataclass(frozen=True)
class Proposal:
    """One candidate, or one for each of several findings."""

    fixes: tuple[Fix, ...]
    may_cure_all: bool  # whether it has a fix for every finding
    follows_the_reading: bool = False  # whether it does what the reading's interventions do, which may leave the fault

    @property
    def sources(self) -> Sources:
        return self.fixes[-1].sources

    @property
    def title(self) -> str:
        return joined_titles(fix.title for fix in self.fixes)


def proposals(findings: list[Finding], sources: Sources, reference: Reference) -> Iterator[Proposal]:
    """The codemods for a later finding run only once its proposals are asked for."""
    together = _together(findings, sources, reference)
    if together:
        yield together
    for finding in findings[:MOST_FINDINGS_TRIED]:
        for candidate, patched in _fitting(finding, sources, reference):
            fix = Fix(finding, candidate.title, patched)
            yield Proposal((fix,), len(findings) == 1, candidate.has_own_reading)


def _together(findings: list[Finding], sources: Sources, reference: Reference) -> Proposal | None:
    """The best candidate for each finding at once, so that many faulty places take one run."""
    separate = list(filter(_is_cured_on_its_own, findings))
    if len(separate) < 2:
        return None

    fixes: list[Fix] = []
    edits: list[Edit] = []
    covered = 0
    for finding in separate:
        cures = [candidate for candidate, _ in _fitting(finding, sources, reference)]
        if _is_covered(cures, edits):
            covered += 1
        elif cures and (patched := _applied(sources, [*edits, *cures[0].edits])):
            covered += 1
            edits += cures[0].edits
            fixes.append(Fix(finding, cures[0].title, patched))

    if not fixes or not all(file.parses() for file in changed_files(sources, fixes[-1].sources)):
        return None
    return Proposal(tuple(fixes), may_cure_all=covered == len(findings))


def _is_covered(cures: list[Candidate], edits: list[Edit]) -> bool:
    """Whether the edits hold a likely cure. A clone of another read of the same memory is not one."""
    likely = cures[:1] + [cure for cure in cures[1:] if not cure.is_clone]
    return any(set(cure.edits).issubset(edits) for cure in likely)


def _is_cured_on_its_own(finding: Finding) -> bool:
    """The cure for a graph that two losses share moves or merges statements, and so changes the other findings."""
    return not SYMPTOMS[finding.kind].is_old_graph or bool(finding.facts.get("carried"))


def _applied(sources: Sources, edits: list[Edit]) -> Sources | None:
    try:
        return apply_edits(sources, edits)
    except ValueError:  # They overlap.
        return None


def _fitting(finding: Finding, sources: Sources, reference: Reference) -> list[tuple[Candidate, Sources]]:
    allowed = _treatments(reference)
    found = candidates(finding, sources, kinds(reference.name))
    fitting = [each for each in found if each[0].has_own_reading or each[0].gives in allowed]
    if not {"detached", "recomputed"} <= allowed:
        return fitting
    # A mixed reading cuts some values and recomputes the others.
    unlikely = ("recomputed",) if _is_cut(finding, reference) else ("detached", "cut")
    return sorted(fitting, key=lambda each: each[0].gives in unlikely)


def _is_cut(finding: Finding, reference: Reference) -> bool:
    setup = reference.experiment.setup
    if finding.facts.get("carried") or finding.facts.get("constant") in setup.interventions:
        return True
    return "cut" in setup.interventions and bool(finding.stack("spent"))


def _treatments(reference: Reference) -> set[Treatment]:
    """What a candidate may do to the graph, if it is to give this reference's gradients."""
    setup = reference.experiment.setup
    if reference.is_by_slope:
        return {"same", "reconnected"}
    if "create-graph" in setup.interventions:
        return {"same", "connected"}
    cuts = "cut" in kinds(reference.name) or setup.interventions & {"cut", "cut-state"}
    if "replay" not in setup.interventions:
        return {"same", "detached", "cut"} if cuts else {"same", "detached"}
    if cuts:
        return {"same", "recomputed", "detached", "cut"}
    return {"same", "recomputed"}


MOST_CANDIDATES = 12
# A patch that has grown past this many fixes is getting somewhere, and each further one earns more candidates.
USUAL_FIXES = 3
EARNED_BY_A_FIX = 3
# One reading must not use up the candidates of those that are searched after it.
KEPT_FOR_A_READING = 2
MOST_READINGS_KEPT_FOR = 3

# The files that a candidate changes.
Changes = tuple[SourceFile, ...]


class Attempts:
    def __init__(self, original: Sources, progress: Progress) -> None:
        self.original = original
        self.progress = progress
        self.tried: set[Changes] = set()
        self.readings_to_come = 0
        self.is_exhausted = False  # whether a candidate had to be left untried

    def changes(self, sources: Sources) -> Changes:
        return tuple(changed_files(self.original, sources))

    def admits(self, sources: Sources, fixes_so_far: int) -> bool:
        """A program that has been run costs nothing to hold against another reading."""
        most = MOST_CANDIDATES + EARNED_BY_A_FIX * max(fixes_so_far - USUAL_FIXES, 0)
        most -= KEPT_FOR_A_READING * min(self.readings_to_come, MOST_READINGS_KEPT_FOR)
        if len(self.tried) < most or self.changes(sources) in self.tried:
            return True
        self.is_exhausted = True
        return False

    def note(self, sources: Sources, title: str, place: str) -> None:
        changes = self.changes(sources)
        if changes not in self.tried:
            self.tried.add(changes)
            self.progress(f"trying: {title} at {place}")
