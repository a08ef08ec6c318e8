"""One patch against one reference: the runs and comparisons on which the obligations draw, each made on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..probe.protocol import STEPS_PAST_FAULT
from ..probe.vocabulary import Aid
from .comparing.agreement import Agreement, agree
from .comparing.pairs import Aspect
from .examination import Examination
from .readings import slopes
from .readings.references import Reference
from .running.experiments import Experiment
from .running.runs import Horizon, Run, first_failed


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
        steps = self.reference.experiment.extent.steps
        return self.patched.varied(horizon=self.patched.setup.horizon.at_least(steps))

    @cached_property
    def observed(self) -> Experiment:
        """The patched program, eager and with snapshots, for as far as the reference went."""
        return self.patched.varied("snapshot", horizon=self.reference.experiment.extent)

    def experiments(self) -> list[Experiment]:
        """Those that a right patch is sure to need."""
        if self.reference.flaw:
            return []
        needed = [self.deciding, self.observed]
        if self.reference.run.is_cut_short and not self.reference.is_by_slope:
            needed += self.briefly("sample-aliases")
        return needed

    @cached_property
    def agreement(self) -> Agreement:
        if not self.reference.is_by_slope:
            return agree(self.reference.experiment, self.observed, self.reference.scope)

        # The reference lacks gradients, so the two can only be compared while neither learns.
        before = self.reference.experiment.again("undo-steps")
        after = self.observed.varied("undo-steps")
        agreement = agree(before, after, self.reference.scope)
        failed = first_failed(before.run, after.run)
        if failed:
            doubt = f"with its weights held still, the program {failed.problem}"
            return Agreement(agreement.comparison, doubt)
        return agreement

    def proof(self, aspect: Aspect) -> str | None:
        """The difference that proves the patch wrong, if there is one and it is of this aspect."""
        difference = self.agreement.proof
        if difference and difference.aspect == aspect:
            return difference.text
        return None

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
        run = self.reference.run
        return run.is_cut_short or self.agreement.comparison.noisy_from <= run.iterations

    def briefly(self, aid: Aid) -> tuple[Experiment, Experiment]:
        """The reference and the patched program with one more aid, until just past the faults."""
        steps = min(self.last_fault + STEPS_PAST_FAULT, self.reference.experiment.extent.steps)
        before = self.reference.experiment.varied(aid, horizon=Horizon(steps), is_tentative=False)
        after = self.observed.varied(aid, horizon=Horizon(steps))
        return before, after
