"""Refutes most wrong candidates in one short run, which spares them the judge's runs, and says why."""

import math
from dataclasses import dataclass, replace

from ...analysis.findings import Finding
from ...analysis.wording import quote
from ...faults.diagnosis import findings, findings_for
from ...faults.registry import SYMPTOMS
from ...probe.protocol import DEFAULT_STEPS, STEPS_PAST_FAULT
from ...probe.vocabulary import Intervention, Role
from ...source.text import Sources
from ...verification.comparing.agreement import agree, departure
from ...verification.comparing.aliases import first_cut_alias
from ...verification.judge import Judge
from ...verification.readings.references import Reference
from ...verification.running.experiments import Experiment
from ...verification.running.runs import Horizon, Run
from ...verification.trial import Trial
from ...verification.verdicts import Verdict
from ..selection import selected
from ..settings import Settings

# Where the reference takes longer, a candidate first runs only until just past the faults.
LONG_RUN_SECONDS = 3.0
# These tell one reading from another. Without them, one run of a candidate serves every reading.
OF_A_READING: frozenset[Intervention] = frozenset(("cut", "cut-state", "replay", "create-graph"))


@dataclass(frozen=True)
class Assessment:
    verdict: Verdict
    remaining: list[Finding]
    differs: bool = False  # whether it ran, and trained in another way than the reference


class Screen:
    """For the candidates that are to give one reference's gradients."""

    def __init__(self, judge: Judge, reference: Reference, settings: Settings) -> None:
        self.judge = judge
        self.reference = reference
        self.settings = settings
        self.horizon = self._horizon()
        self.faulty = reference.origin or reference.experiment

    def _horizon(self) -> Horizon:
        run = self.reference.run
        extent = self.reference.experiment.extent
        past_faults = min(run.last_fault + STEPS_PAST_FAULT, extent.steps)
        is_long = run.seconds > LONG_RUN_SECONDS or run.iterations > past_faults + DEFAULT_STEPS
        # A full run is also the judge's, and costs little more if most of it lies before the fault.
        is_late = 2 * self.judge.examination.plain.seconds > run.seconds
        if is_long and not is_late and past_faults < run.iterations:
            return Horizon(past_faults)
        return extent

    def first_run(self, sources: Sources, may_cure_all: bool) -> Experiment:
        """A candidate that cures everything needs no intervention, so its run is the one that the judge observes."""
        experiment = self.faulty
        if sources == self.reference.sources:
            return self._showing_faults(experiment)
        interventions = (
            frozenset({"snapshot"})
            if may_cure_all
            else experiment.setup.interventions - OF_A_READING - experiment.setup.aimed
        )
        first = experiment.of(sources).varied(interventions=interventions, horizon=self.horizon, is_tentative=True)
        is_long = self.reference.run.seconds > LONG_RUN_SECONDS
        if may_cure_all and is_long and not self.reference.is_by_slope:
            return first.following(self.reference.run)
        return first

    def deciding(self, sources: Sources) -> Experiment:
        return Trial(self.judge.examination, self.reference, self.judge.patched(sources)).deciding

    def findings_left(self, sources: Sources, may_cure_all: bool) -> Assessment | None:
        """What can be said under any reading. None if the candidate runs, and shows no fault."""
        run = self._surviving(sources, may_cure_all).run
        if not run.succeeded:
            return self._refuted(f"the patched program {run.problem}", [])
        examination = self.judge.examination
        plain = examination.plain if sources is examination.sources else None
        remaining = self._findings(sources, run, plain)
        return self._refuted(remaining_fault(remaining[0], sources), remaining) if remaining else None

    def _surviving(self, sources: Sources, may_cure_all: bool) -> Experiment:
        first = self.first_run(sources, may_cure_all)
        # A run that parts from the reference is refuted by that, whatever faults it has further on.
        if first.run.shows("parted") and not first.run.faults and self._difference(first):
            return first
        # A candidate that needs an intervention which the reference does not has brought a fault of its own.
        return first.varied(expected=()).surviving(
            within=self.reference.experiment.setup.interventions | self.faulty.setup.interventions
        )

    def unsound_part(self, sources: Sources) -> Assessment | None:
        """With the reference's interventions for the faults that it leaves, a sound part changes no gradient."""
        if self.reference.origin:
            # Its interventions name places in the unpatched program.
            return None
        observed = self.reference.experiment.of(sources).varied(horizon=self.horizon, is_tentative=False)
        if not observed.run.succeeded:
            return self._refuted(f"the patched program {observed.run.problem}", [])
        difference = self._difference(observed)
        return self._differing(difference) if difference else None

    def judged(self, sources: Sources, may_cure_all: bool) -> Assessment:
        """For a candidate whose first run showed no fault that raises."""
        first = self._surviving(sources, may_cure_all)
        # A fault that only compiled code minds, or a silent one, may still need the reference's interventions.
        if first.run.faults and sources != self.reference.sources:
            refutation = self.unsound_part(sources)
            if refutation:
                return refutation
        elif not first.run.faults and (difference := self._difference(first)):
            return self._differing(difference)

        verdict = self.judge.against(sources, self.reference)
        if verdict.status != "refuted":
            return Assessment(verdict, [])
        plain = self.deciding(sources).run
        return Assessment(verdict, self._findings(sources, self._explaining(first, plain), plain))

    def _explaining(self, first: Experiment, plain: Run) -> Run:
        """An observed run in which the faults of the plain run show."""
        if first.sources == self.reference.sources:
            return first.run
        failed_at = plain.failure["iteration"] if plain.failure else math.inf
        has_reached = not first.run.stopped or failed_at <= first.run.iterations
        # What compiled code makes of a spent graph shows only with the reference's interventions.
        if has_reached and not first.run.compiled:
            return first.run
        return self._showing_faults(self.faulty.again().of(first.sources)).run

    def _difference(self, experiment: Experiment) -> str | None:
        if self.reference.is_by_slope:
            return None
        proof = agree(self.reference.experiment, experiment, replace(self.reference.scope, readouts=False)).proof
        return proof.text if proof else None

    def _showing_faults(self, experiment: Experiment) -> Experiment:
        """A replay leaves no outdated graph to be found."""
        return experiment.varied(interventions=experiment.setup.interventions - {"replay"})

    def _findings(self, sources: Sources, observed: Run, plain: Run | None) -> list[Finding]:
        return selected(findings(sources, observed, plain), sources, self.settings)

    def _differing(self, difference: str) -> Assessment:
        return replace(self._refuted(difference, []), differs=True)

    def _refuted(self, reason: str, remaining: list[Finding]) -> Assessment:
        verdict = Verdict("refuted", self.reference.run.device, reason, obligation="evidence")
        return Assessment(verdict, remaining)


class ViolationScreen(Screen):
    """An intervention may hide what it cures, so a candidate's violations are looked for without any."""

    def first_run(self, sources: Sources, may_cure_all: bool) -> Experiment:
        return Trial(self.judge.examination, self.reference, self.judge.patched(sources)).observed

    def findings_left(self, sources: Sources, may_cure_all: bool) -> Assessment | None:
        remaining = self._remaining(sources)
        if remaining:
            return self._refuted(remaining_fault(remaining[0], sources), remaining)
        run = self.first_run(sources, may_cure_all).run
        return None if run.succeeded else self._refuted(f"the patched program {run.problem}", [])

    def _remaining(self, sources: Sources) -> list[Finding]:
        survey = self.judge.examination.survey
        left = list(survey.violations)
        if sources != self.judge.examination.sources:
            observed = self.first_run(sources, may_cure_all=True)
            left = survey.left_in(observed.run)
            if any(SYMPTOMS[violation["kind"]].is_lead for violation in left):
                closer = observed.varied(*self.reference.experiment.setup.aimed)
                left = survey.left_in(closer.run) or left
        return selected(findings_for(sources, left, None), sources, self.settings)

    def judged(self, sources: Sources, may_cure_all: bool) -> Assessment:
        if difference := self._difference(self.first_run(sources, may_cure_all)):
            return self._differing(difference)
        verdict = self.judge.against(sources, self.reference)
        observed = self.first_run(sources, may_cure_all)
        if verdict.status == "refuted" and observed.run.has_silent_fault:
            # While the gradients were NaN, nothing could show that a write changes them.
            deciding = self.deciding(sources)
            silent = self._findings(sources, observed.run, deciding.run)
            if silent and deciding.run.succeeded and departure(observed, deciding):
                return self._refuted(remaining_fault(silent[0], sources), [])
        return Assessment(verdict, [])


# What can be to blame for a fault, and how that is worded. The first that is known counts.
CULPRITS: tuple[tuple[Role, str], ...] = (
    ("stepped", "the step is"),
    ("spent", "the earlier backward is"),
    ("written", "the write is"),
)


def remaining_fault(finding: Finding, sources: Sources) -> str:
    """It quotes code and gives no place, for the lines are those of a patch that the user does not see."""
    when = f" at step {finding.step}" if finding.step else ""
    reason = f"a fault remains{when}: {finding.message}"
    for role, words in CULPRITS:
        span = next((span for span in finding.stack(role) if span.path in sources), None)
        if span and span != finding.span:
            return f"{reason}; {words} {quote(span, sources)}"
    return reason


def cut_alias(judge: Judge, reference: Reference, finding: Finding, patched: Sources) -> str | None:
    """The alias that a refuted patch for a write takes that write from.

    This costs a short run of each version, so it is only for a refusal that is shown.
    """
    if not finding.stack("written") or reference.is_by_slope:
        return None
    trial = Trial(judge.examination, reference.completed(), judge.patched(patched))
    before, after = trial.briefly("sample-aliases")
    return first_cut_alias(before.run, after.run)
