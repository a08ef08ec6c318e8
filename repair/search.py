"""The repair loop: propose a patch for a finding, keep it if it helps, and go on until the judge is content."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace

from ..analysis.findings import Finding
from ..codemods.candidate import Treatment
from ..codemods.registry import candidates
from ..faults.compiled.rule import COMPILED_JVP
from ..faults.diagnosis import findings
from ..probe.protocol import STEPS_PAST_FAULT
from ..source.diffs import hunks, span_before, undo
from ..source.text import Sources, apply_edits, changed_files
from ..verification.comparing.agreement import agree
from ..verification.judge import Judge
from ..verification.oracles.references import Reference
from ..verification.running.experiments import Experiment
from ..verification.running.runs import Horizon, Run
from ..verification.trial import Trial
from ..verification.verdicts import Verdict
from .selection import selected
from .settings import Progress, Settings

MOST_REFUSALS = 40
MOST_FINDINGS_TRIED = 3
LONG = 3.0  # seconds; where the reference takes more, a candidate first runs only until just past the faults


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


@dataclass(frozen=True)
class Refusal:
    title: str
    verdict: Verdict


class Search:
    """For a patch that gives one reference's gradients."""

    def __init__(self, judge: Judge, reference: Reference, settings: Settings, progress: Progress) -> None:
        self.judge, self.reference, self.settings, self.progress = judge, reference.completed(), settings, progress
        self.original = judge.examination.sources
        self.refusals: list[Refusal] = []
        self.unverified: Patch | None = None
        self.seen: set[object] = set()

    def run(self, start: Sources) -> Patch | None:
        """A verified patch, else one that nothing refutes, else None."""
        first = self._rewritten(start) if self.reference.rewrites else self._assess(start)
        patch = first and self._extend(first)
        return self._minimised(patch, start) if patch else self.unverified

    def _rewritten(self, start: Sources) -> Patch | None:
        """The reference's own program, unless the patch for another program has changed the same files."""
        files = changed_files(self.original, self.reference.sources)
        examination = self.judge.examination
        found = findings(self.original, examination.aided, examination.plain)
        if not found or any(start[file.path] != self.original[file.path] for file in files):
            return None
        sources = {**start, **{file.path: file for file in files}}
        title = ", and ".join(dict.fromkeys(self.reference.rewrites))
        patch = replace(self._assess(sources), fixes=(Fix(found[0], title, sources),))
        if patch.verdict.status == "unverified" and not patch.is_complete:
            self.unverified = patch
        return patch

    def _extend(self, patch: Patch) -> Patch | None:
        if patch.is_complete:
            return patch
        for finding in patch.remaining[:MOST_FINDINGS_TRIED]:
            for candidate, sources in candidates(finding, patch.sources):
                if len(self.refusals) >= MOST_REFUSALS or not self._is_worth_trying(candidate.gives, sources):
                    continue
                self.progress(f"trying: {candidate.title}")
                fix = Fix(self._in_original(finding, patch.sources), candidate.title, sources)
                trial = replace(self._assess(sources), fixes=(*patch.fixes, fix))
                if trial.verdict.status == "unverified" and not trial.is_complete:
                    self.unverified = self.unverified or trial
                elif self._helped(finding, patch, trial) and (done := self._extend(trial)):
                    return done
                self.refusals.append(Refusal(candidate.title, trial.verdict))
        return None

    def _assess(self, sources: Sources) -> Patch:
        def refuted(reason: str, remaining: list[Finding]) -> Patch:
            return Patch(sources, Verdict("refuted", screened.run.device, reason, obligation="evidence"), remaining)

        screened = self._aided(sources, self._screening_horizon())
        if not screened.run.succeeded:
            return refuted(f"the patched program {screened.run.problem}", [])
        # With the same aids, a sound part of a patch changes no gradient.
        if not self.reference.is_by_slope and (proof := agree(self.reference.experiment, screened).proof):
            return refuted(proof.text, [])
        plain = self.judge.examination.plain if sources is self.original else None
        if remaining := self._findings(sources, _showing_faults(screened), plain):
            return refuted("a fault remains", remaining)
        verdict = self.judge.against(sources, self.reference)
        if verdict.status != "refuted":
            return Patch(sources, verdict, [])
        aided = _showing_faults(self._aided(sources, self.reference.experiment.extent))
        return Patch(sources, verdict, self._findings(sources, aided, self._plain(sources)))

    def _screening_horizon(self) -> Horizon:
        run, extent = self.reference.run, self.reference.experiment.extent
        return Horizon(min(run.last_fault + STEPS_PAST_FAULT, extent.steps)) if run.seconds > LONG else extent

    def _aided(self, sources: Sources, horizon: Horizon) -> Experiment:
        if sources == self.reference.sources:
            return self.reference.experiment
        return self.reference.experiment.of(sources).varied(horizon=horizon, is_tentative=False)

    def _plain(self, sources: Sources) -> Run:
        return Trial(self.judge.examination, self.reference, self.judge.patched(sources)).deciding.run

    def _findings(self, sources: Sources, aided: Run, plain: Run | None) -> list[Finding]:
        return selected(findings(sources, aided, plain), sources, self.settings)

    def _is_worth_trying(self, gives: Treatment, sources: Sources) -> bool:
        key = tuple(changed_files(self.original, sources))
        is_new = key not in self.seen
        self.seen.add(key)
        return is_new and gives in _treatments(self.reference)

    def _helped(self, finding: Finding, before: Patch, after: Patch) -> bool:
        if finding.kind == COMPILED_JVP and after.remaining:
            # A jvp that has been cured is still a jvp in compiled code.
            return self._plain(before.sources).problem != self._plain(after.sources).problem
        had, has = (Counter(self._key(f, patch.sources) for f in patch.remaining) for patch in (before, after))
        key = self._key(finding, before.sources)
        return has[key] < had[key]

    def _key(self, finding: Finding, sources: Sources) -> Hashable:
        """Names a finding by its lines in the unpatched program."""
        spans = (span_before(stack[0], self.original, sources) for stack in finding.stacks.values())
        return finding.kind, tuple((span.path, span.line) for span in spans)

    def _in_original(self, finding: Finding, sources: Sources) -> Finding:
        stacks = {
            role: tuple(span_before(s, self.original, sources) for s in stack) for role, stack in finding.stacks.items()
        }
        return replace(finding, span=span_before(finding.span, self.original, sources), stacks=stacks)

    def _minimised(self, patch: Patch, start: Sources) -> Patch:
        """Takes back each change that a later one has made needless."""
        found = [part for hunk in hunks(start, patch.sources) for part in hunk.parts()]
        for hunk in found if len(patch.fixes) > 1 and len(found) > 1 else ():
            smaller = apply_edits(patch.sources, [undo(hunk, start, patch.sources)])
            if smaller[hunk.path].parses():
                verdict = self.judge.against(smaller, self.reference)
                if _is_complete(verdict):
                    return self._minimised(replace(patch, sources=smaller, verdict=verdict), start)
        return patch


def _showing_faults(experiment: Experiment) -> Run:
    """A replay leaves no outdated graph to be found."""
    return experiment.varied(aids=experiment.setup.aids - {"replay"}).run


def _is_complete(verdict: Verdict) -> bool:
    return verdict.is_accepted or verdict.awaits_choice


def _treatments(reference: Reference) -> set[Treatment]:
    setup = reference.experiment.setup
    if reference.is_by_slope:
        return {"same", "reconnected"}
    if "create-graph" in setup.aids:
        return {"same", "connected"}
    if "replay" not in setup.aids:
        return {"same", "detached"}
    is_mixed = setup.constants or setup.aids & {"cut", "cut-state"}
    return {"same", "recomputed", "detached"} if is_mixed else {"same", "recomputed"}
