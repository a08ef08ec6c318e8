"""One patch against one reference: the runs and comparisons on which the checks draw, each made on demand."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..probe.protocol import STEPS_PAST_FAULT, Record
from ..probe.vocabulary import Intervention
from .comparing.agreement import Agreement, OutputDifference, agree, output_difference
from .comparing.compare import Comparison
from .comparing.pairs import Aspect
from .examination import Examination
from .readings import slopes
from .readings.references import Reference
from .running.experiments import Experiment
from .running.runs import Horizon, Run

GRADIENT_BYTES = 2**30  # that one run may keep on disk for another


@dataclass
class Trial:
    examination: Examination
    reference: Reference
    patched: Experiment  # with no intervention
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
        if self.reference.is_by_slope and (obstacle := self._obstacle_to_training()):
            return Agreement(Comparison(None), obstacle)
        return agree(*self.compared, self.reference.scope)

    @cached_property
    def compared(self) -> tuple[Experiment, Experiment]:
        """The reference and the patched program, as they train side by side.

        Where finite differences judge the gradients, the unpatched program lacks them, and is given the patched one's.
        """
        original = self.reference.experiment
        if not self.reference.is_by_slope:
            return original, self.observed
        horizon = self._horizon_for_gradients()
        name = f"{hash((self.patched.program, frozenset(self.patched.sources.values()), self.observed.setup)):x}"
        keeping = self.observed.varied("keep-gradients", gradients=name, horizon=horizon)
        taking = original.varied("take-gradients", gradients=name, horizon=horizon, is_tentative=False)
        return taking, keeping

    def _horizon_for_gradients(self) -> Horizon:
        """As far as the reference went, unless the gradients of so many steps would crowd the disk."""
        extent = self.reference.experiment.extent
        size = max(map(_bytes_in_an_iteration, self.observed.run.records.values()), default=0)
        steps = self.observed.setup.window + GRADIENT_BYTES // max(size, 1)
        steps = max(steps, self.last_fault + STEPS_PAST_FAULT)
        return extent if steps >= self.reference.run.iterations else Horizon(steps)

    def _obstacle_to_training(self) -> str | None:
        if obstacle := slopes.obstacle(self.reference.run, self.observed.run):
            return obstacle
        taking, keeping = self.compared
        if not keeping.run.succeeded:
            return f"while its gradients are kept, the patched program {keeping.run.problem}"
        if not taking.run.succeeded:
            return f"given the patched program's gradients, your program {taking.run.problem}"
        return None

    @cached_property
    def output_difference(self) -> OutputDifference | None:
        """In what the two print and save. That means something only once they are known to train alike."""
        if not self.agreement.is_equal:
            return None
        return output_difference(*(self.agreement.widened or self.compared), self.reference.scope)

    def proof(self, aspect: Aspect) -> str | None:
        """The difference that proves the patch wrong, if there is one and it is of this aspect."""
        difference = self.agreement.proof
        if difference and difference.aspect == aspect:
            return difference.text
        return None

    @cached_property
    def slopes(self) -> list[slopes.SlopeCheck] | slopes.Unmeasurable:
        try:
            return slopes.checks(self.reference.experiment, self.observed)
        except slopes.Unmeasurable as error:
            return error

    @property
    def faulty_runs(self) -> list[Run]:
        """A rewritten reference has lost the faults that the rewrite cured."""
        return [self.examination.observed or self.reference.run, self.reference.run]

    @property
    def last_fault(self) -> int:
        return max(run.last_fault for run in self.faulty_runs)

    @property
    def is_partial(self) -> bool:
        """Whether the program goes on beyond what was compared."""
        run = self.reference.run
        return run.is_cut_short or self.agreement.comparison.noisy_from <= run.iterations

    def briefly(self, intervention: Intervention) -> tuple[Experiment, Experiment]:
        """The reference and the patched program with one more intervention, until just past the faults."""
        steps = min(self.last_fault + STEPS_PAST_FAULT, self.reference.experiment.extent.steps)
        before = self.reference.experiment.varied(intervention, horizon=Horizon(steps), is_tentative=False)
        after = self.observed.varied(intervention, horizon=Horizon(steps))
        return before, after


def _bytes_in_an_iteration(record: Record) -> int:
    """Of the gradients after each of its backward passes, in float32."""
    weights = {step["optimizer"]: step["parameters"] for step in record["steps"]}
    count = sum(math.prod(weight["shape"]) for each in weights.values() for weight in each)
    backwards = math.ceil(len(record["backwards"]) / max(len(record["steps"]), 1)) * len(weights)
    return 4 * count * backwards
