"""A reference is one reading of a faulty program, together with the run that follows it."""

from dataclasses import dataclass, replace

from ...probe.protocol import Objection
from ...source.text import Sources
from ..comparing.pairs import Scope
from ..running.experiments import Experiment
from ..running.runs import Run
from ..verdicts import ObligationName
from .names import FINITE_DIFFERENCES, kinds


@dataclass(frozen=True)
class Doubt:
    """Why another reading is plausible too."""

    reason: str
    rival: str | None = None  # that reading; if it trains the same, the doubt falls
    concerns_output: bool = False  # whether the rival must also print the same


@dataclass(frozen=True)
class Flaw:
    """Why a reading cannot be a reference at all."""

    obligation: ObligationName
    reason: str


@dataclass(frozen=True)
class Reference:
    name: str
    experiment: Experiment
    doubts: tuple[Doubt, ...] = ()
    flaw: Flaw | None = None
    rewrites: tuple[str, ...] = ()  # what was done to the program, where no aid can follow the reading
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

    def completed(self) -> "Reference":
        experiment = self.experiment.completed()
        return replace(self, experiment=experiment, flaw=self.flaw or _flaw(experiment.run))


def reference_from(name: str, experiment: Experiment) -> Reference:
    """With what its own run holds against it."""
    experiment = experiment.surviving()
    run = experiment.run
    doubts = tuple(_doubt(each) for each in run.objections if each["kind"] == "rival")
    return Reference(name, experiment, doubts, _flaw(run))


def _doubt(objection: Objection) -> Doubt:
    rival = objection["rival"]
    return Doubt(objection["reason"], rival, concerns_output=rival == "reset")


def _flaw(run: Run) -> Flaw | None:
    for objection in run.objections:
        if objection["kind"] == "accounting":
            return Flaw("accounting", objection["reason"])
        if objection["kind"] == "unrunnable":
            return Flaw("evidence", objection["reason"])
    if not run.succeeded:
        return Flaw("evidence", f"with it, the program {run.problem}")
    return None
