"""One patch against one reference: the runs and comparisons on which the obligations draw, each made on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..probe.protocol import STEPS_PAST_FAULT, Aid
from .comparing.agreement import Agreement, agree
from .examination import Examination
from .oracles import slopes
from .oracles.references import Reference
from .running.experiments import Experiment
from .running.runs import Horizon, Run


@dataclass
class Trial:
    examination: Examination
    reference: Reference
    patched: Experiment  # with no aid
    must_be_opened: tuple[Path, ...] = ()  # the changed files that are not Python
    # The observed runs of the project's other programs, without the patch and with it. They may reach other lines.
    elsewhere: Callable[[], tuple[list[Run], list[Run]]] = lambda: ([], [])

    @cached_property
    def deciding(self) -> Experiment:
        """The patched program as the user would run it: compiled, and with autograd's own checks on."""
        return self.patched.varied(horizon=self.patched.setup.horizon.at_least(self.reference.experiment.extent.steps))

    @cached_property
    def observed(self) -> Experiment:
        return self.patched.varied("snapshot", horizon=self.reference.experiment.extent)

    @cached_property
    def agreement(self) -> Agreement:
        if not self.reference.is_by_slope:
            return agree(self.reference.experiment, self.observed, self.reference.scope)
        # The reference lacks gradients, so the two can only be compared while neither learns.
        before, after = self.reference.experiment.again("undo-steps"), self.observed.varied("undo-steps")
        agreement = agree(before, after, self.reference.scope)
        if failed := next((run for run in (before.run, after.run) if not run.succeeded), None):
            return Agreement(agreement.comparison, f"with its weights held still, the program {failed.problem}")
        return agreement

    @cached_property
    def slopes(self) -> list[slopes.Check] | slopes.Unmeasurable:
        try:
            return slopes.checks(self.reference.experiment, self.observed)
        except slopes.Unmeasurable as error:
            return error

    @property
    def faulty_runs(self) -> list[Run]:
        """A rewritten reference has lost the faults that the rewrite cured."""
        return [self.examination.aided or self.reference.run, self.reference.run]

    @property
    def last_fault(self) -> int:
        return max(run.last_fault for run in self.faulty_runs)

    @property
    def is_partial(self) -> bool:
        """Whether the program goes on beyond what was compared."""
        return self.reference.run.stopped or self.agreement.comparison.noisy_from <= self.reference.run.iterations

    def briefly(self, aid: Aid) -> tuple[Experiment, Experiment]:
        """The reference and the patched program with one more aid, until just past the faults."""
        steps = min(self.last_fault + STEPS_PAST_FAULT, self.reference.experiment.extent.steps)
        before = self.reference.experiment.varied(aid, horizon=Horizon(steps), is_tentative=False)
        return before, self.observed.varied(aid, horizon=Horizon(steps))
