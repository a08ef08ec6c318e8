"""A reference is one reading of a faulty program, together with the run that follows it."""

from dataclasses import dataclass, replace

from ...probe.protocol import RecordedDoubt
from ...source.text import Sources
from ..comparing.pairs import Scope
from ..running.blaming import is_our_failure
from ..running.experiments import Experiment
from ..running.runs import Run
from ..verdicts import ObligationName
from .names import FINITE_DIFFERENCES, as_run, kinds


@dataclass(frozen=True)
class Doubt:
    """Why another reading is plausible too."""

    reason: str
    other_reading: str | None = None  # that reading; if it trains the same, the doubt falls
    concerns_output: bool = False  # whether that reading must also print the same
    is_evidence: bool = True  # False if all that it says is that the other reading exists
    is_about_the_program: bool = False  # whether it speaks against every reading of the stale values alike


@dataclass(frozen=True)
class Flaw:
    """Why a reading cannot be a reference at all."""

    obligation: ObligationName
    reason: str
    is_ours: bool = False  # whether safegrad cannot follow it, which does not rule it out


@dataclass(frozen=True)
class Reference:
    name: str
    experiment: Experiment
    doubts: tuple[Doubt, ...] = ()
    flaw: Flaw | None = None
    origin: Experiment | None = None  # which shows the faults, where its interventions remove them
    assumptions: tuple[str, ...] = ()  # the defaults by which other readings were set aside
    described: str | None = None  # how it runs the program, in the program's own terms
    leeway: Scope = Scope(readouts=True)  # how a patch is compared with it

    @property
    def run(self) -> Run:
        return self.experiment.run

    @property
    def sources(self) -> Sources:
        return self.experiment.sources

    @property
    def is_sound(self) -> bool:
        return not self.doubts and self.flaw is None

    @property
    def is_by_slope(self) -> bool:
        """Whether its run has the right losses only, and finite differences give the gradients."""
        return FINITE_DIFFERENCES in kinds(self.name)

    @property
    def scope(self) -> Scope:
        if self.is_by_slope:
            return Scope(gradients=False, losses=True, readouts=True)
        return self.leeway

    def doubted(self, *doubts: Doubt) -> "Reference":
        distinct = dict.fromkeys((*self.doubts, *doubts))
        return replace(self, doubts=tuple(distinct))

    def assuming(self, default: str) -> "Reference":
        return replace(self, assumptions=(*self.assumptions, default))

    @property
    def program(self) -> str:
        """What the user reads for it."""
        return f"your program {self.described or as_run(self.name)}"

    def completed(self) -> "Reference":
        experiment = self.experiment.completed()
        return replace(self, experiment=experiment, flaw=self.flaw or flaw_of(experiment.run))


def reference_from(name: str, experiment: Experiment) -> Reference:
    """With what its own run holds against it."""
    experiment = experiment.surviving()
    run = experiment.run
    doubts = tuple(_doubt(each) for each in run.doubts if each["kind"] == "other_reading")
    return Reference(name, experiment, doubts, flaw_of(run))


def _doubt(doubt: RecordedDoubt) -> Doubt:
    other_reading = doubt["other_reading"]
    return Doubt(doubt["reason"], other_reading, concerns_output=other_reading == "reset")


def flaw_of(run: Run) -> Flaw | None:
    for doubt in run.doubts:
        if doubt["kind"] == "accounting":
            return Flaw("accounting", doubt["reason"])
        if doubt["kind"] == "unrunnable":
            return Flaw("evidence", doubt["reason"], is_ours=True)
    if not run.succeeded:
        is_ours = run.code is None or run.crashed or is_our_failure(run)
        return Flaw("evidence", f"with it, the program {run.problem}", is_ours)
    return None
