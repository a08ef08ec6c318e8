"""The repair loop.

It proposes a patch for a finding, keeps it if it helps, and goes on until the judge is content.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from ..analysis.findings import Finding
from ..codemods.candidate import Candidate, Treatment
from ..codemods.registry import candidates
from ..faults.compiled.rule import COMPILED_JVP
from ..faults.diagnosis import findings
from ..probe.protocol import STEPS_PAST_FAULT
from ..source.diffs import Hunk, hunks, span_before, undo
from ..source.text import Sources, Span, apply_edits, changed_files
from ..verification.comparing.agreement import agree
from ..verification.judge import Judge
from ..verification.oracles.references import Reference
from ..verification.running.experiments import Experiment
from ..verification.running.runs import Horizon, Run
from ..verification.trial import Trial
from ..verification.verdicts import Verdict
from . import log
from .examine import findings_of
from .explanation import joined_titles
from .selection import selected
from .settings import Progress, Settings

MOST_REFUSALS = 40
MOST_FINDINGS_TRIED = 3
# Where the reference takes longer, a candidate first runs only until just past the faults.
LONG_RUN_SECONDS = 3.0


@dataclass(frozen=True)
class Fix:
    finding: Finding  # with its places in the unpatched program
    title: str
    sources: Sources  # with this fix and those before it


@dataclass(frozen=True)
class Patch:
    sources: Sources
    verdict: Verdict
    remaining: list[Finding]
    fixes: tuple[Fix, ...] = ()

    @property
    def is_complete(self) -> bool:
        return _is_complete(self.verdict)

    @property
    def lacks_evidence(self) -> bool:
        """Nothing refutes it, and no word from the user would verify it."""
        return self.verdict.status == "unverified" and not self.is_complete


@dataclass(frozen=True)
class Refusal:
    title: str
    verdict: Verdict


class Search:
    """For a patch that gives one reference's gradients."""

    def __init__(self, judge: Judge, reference: Reference, settings: Settings, progress: Progress) -> None:
        self.judge = judge
        self.reference = reference.completed()
        self.settings = settings
        self.progress = progress
        self.original = judge.examination.sources

        self.refusals: list[Refusal] = []
        self.unverified: Patch | None = None
        self.seen: set[object] = set()

    def run(self, start: Sources) -> Patch | None:
        """A verified patch, else one that nothing refutes, else None."""
        log.search(self.reference)
        first = self._rewritten(start) if self.reference.rewrites else self._assess(start)
        patch = first and self._extend(first)
        if patch is None:
            return self.unverified
        return self._minimised(patch, start)

    def _rewritten(self, start: Sources) -> Patch | None:
        """The reference's own program, unless the patch for another program has changed the same files."""
        files = changed_files(self.original, self.reference.sources)
        found = findings_of(self.judge.examination)
        if not found or any(start[file.path] != self.original[file.path] for file in files):
            return None

        sources = {**start, **{file.path: file for file in files}}
        title = joined_titles(self.reference.rewrites)
        log.candidate(title, start, sources)
        patch = replace(self._assess(sources), fixes=(Fix(found[0], title, sources),))
        log.outcome(title, patch.verdict)
        if patch.lacks_evidence:
            self.unverified = patch
        return patch

    def _extend(self, patch: Patch) -> Patch | None:
        """Adds fixes, depth first, until the patch is complete."""
        if patch.is_complete:
            return patch
        for finding in patch.remaining[:MOST_FINDINGS_TRIED]:
            for candidate, sources in candidates(finding, patch.sources):
                reason = self._reason_to_skip(candidate, sources)
                if reason:
                    log.candidate(candidate.title, patch.sources, sources)
                    log.outcome(candidate.title, f"not tried: {reason}")
                    continue
                complete = self._try(patch, finding, candidate.title, sources)
                if complete:
                    return complete
        return None

    def _reason_to_skip(self, candidate: Candidate, sources: Sources) -> str | None:
        if len(self.refusals) >= MOST_REFUSALS:
            return "too many candidates have been refused"
        changes = tuple(changed_files(self.original, sources))
        if changes in self.seen:
            return "an earlier candidate gave the same program"
        self.seen.add(changes)
        if candidate.gives not in _treatments(self.reference):
            return "it cannot give the gradients of this reading"
        return None

    def _try(self, patch: Patch, finding: Finding, title: str, sources: Sources) -> Patch | None:
        """The complete patch that this candidate leads to, or None if it is refused."""
        self.progress(f"trying: {title}")
        log.candidate(title, patch.sources, sources)
        fix = Fix(self._in_original(finding, patch.sources), title, sources)
        trial = replace(self._assess(sources), fixes=(*patch.fixes, fix))
        log.outcome(title, trial.verdict)

        if trial.lacks_evidence:
            self.unverified = self.unverified or trial
        elif self._helped(finding, patch, trial):
            if trial.remaining:
                log.outcome(title, "kept for now, since it removes its own finding")
            complete = self._extend(trial)
            if complete:
                return complete
            if trial.remaining:
                log.outcome(title, "dropped, since no further fix completes it")
        self.refusals.append(Refusal(title, trial.verdict))
        return None

    def _assess(self, sources: Sources) -> Patch:
        """A screening run refutes most candidates, and spares the judge's runs."""
        screened = self._aided(sources, self._screening_horizon())

        def refuted(reason: str, remaining: list[Finding]) -> Patch:
            verdict = Verdict("refuted", screened.run.device, reason, obligation="evidence")
            return Patch(sources, verdict, remaining)

        if not screened.run.succeeded:
            return refuted(f"the patched program {screened.run.problem}", [])
        if not self.reference.is_by_slope:
            # With the same aids, a sound part of a patch changes no gradient.
            proof = agree(self.reference.experiment, screened).proof
            if proof:
                return refuted(proof.text, [])
        plain = self.judge.examination.plain if sources is self.original else None
        remaining = self._findings(sources, _showing_faults(screened), plain)
        if remaining:
            return refuted("a fault remains", remaining)

        verdict = self.judge.against(sources, self.reference)
        if verdict.status != "refuted":
            return Patch(sources, verdict, [])
        # The fault may lie past the screening horizon, or show only in a plain run.
        aided = _showing_faults(self._aided(sources, self.reference.experiment.extent))
        return Patch(sources, verdict, self._findings(sources, aided, self._plain(sources)))

    def _screening_horizon(self) -> Horizon:
        run = self.reference.run
        extent = self.reference.experiment.extent
        if run.seconds > LONG_RUN_SECONDS:
            return Horizon(min(run.last_fault + STEPS_PAST_FAULT, extent.steps))
        return extent

    def _aided(self, sources: Sources, horizon: Horizon) -> Experiment:
        if sources == self.reference.sources:
            return self.reference.experiment
        return self.reference.experiment.of(sources).varied(horizon=horizon, is_tentative=False)

    def _plain(self, sources: Sources) -> Run:
        trial = Trial(self.judge.examination, self.reference, self.judge.patched(sources))
        return trial.deciding.run

    def _findings(self, sources: Sources, aided: Run, plain: Run | None) -> list[Finding]:
        return selected(findings(sources, aided, plain), sources, self.settings)

    def _helped(self, finding: Finding, before: Patch, after: Patch) -> bool:
        if finding.kind == COMPILED_JVP and after.remaining:
            # A jvp that has been cured is still a jvp in compiled code.
            return self._plain(before.sources).problem != self._plain(after.sources).problem
        key = self._key(finding, before.sources)
        return self._count(key, after) < self._count(key, before)

    def _count(self, key: Hashable, patch: Patch) -> int:
        return sum(self._key(finding, patch.sources) == key for finding in patch.remaining)

    def _key(self, finding: Finding, sources: Sources) -> Hashable:
        """Names a finding by its lines in the unpatched program."""
        lines = []
        for stack in finding.stacks.values():
            span = span_before(stack[0], self.original, sources)
            lines.append((span.path, span.line))
        return finding.kind, tuple(lines)

    def _in_original(self, finding: Finding, sources: Sources) -> Finding:
        def moved(span: Span) -> Span:
            return span_before(span, self.original, sources)

        stacks = {role: tuple(map(moved, stack)) for role, stack in finding.stacks.items()}
        return replace(finding, span=moved(finding.span), stacks=stacks)

    def _minimised(self, patch: Patch, start: Sources) -> Patch:
        """Takes back each change that a later one has made needless."""
        changes: list[Hunk] = []
        for hunk in hunks(start, patch.sources):
            changes += hunk.parts()
        if len(patch.fixes) <= 1 or len(changes) <= 1:
            return patch

        title = "take back a change that may be needless"
        for change in changes:
            smaller = apply_edits(patch.sources, [undo(change, start, patch.sources)])
            if not smaller[change.path].parses():
                continue
            log.candidate(title, patch.sources, smaller)
            verdict = self.judge.against(smaller, self.reference)
            log.outcome(title, verdict)
            if _is_complete(verdict):
                return self._minimised(replace(patch, sources=smaller, verdict=verdict), start)
        return patch


def _showing_faults(experiment: Experiment) -> Run:
    """A replay leaves no outdated graph to be found."""
    return experiment.varied(aids=experiment.setup.aids - {"replay"}).run


def _is_complete(verdict: Verdict) -> bool:
    return verdict.is_accepted or verdict.awaits_choice


def _treatments(reference: Reference) -> set[Treatment]:
    """What a candidate may do to the graph, if it is to give this reference's gradients."""
    setup = reference.experiment.setup
    if reference.is_by_slope:
        return {"same", "reconnected"}
    if "create-graph" in setup.aids:
        return {"same", "connected"}
    if "replay" not in setup.aids:
        return {"same", "detached"}
    is_mixed = setup.constants or setup.aids & {"cut", "cut-state"}
    if is_mixed:
        return {"same", "recomputed", "detached"}
    return {"same", "recomputed"}
