"""The finite-difference reference: a reconnected gradient must be the slope of the loss that the program computes.

Every run here is in float64, with one optimizer's parameters moved along a random direction.
"""

import math
from dataclasses import dataclass

from ...faults.registry import SYMPTOMS
from ...probe.protocol import Slope, Step
from ..running.experiments import Experiment
from ..running.runs import Horizon, Run
from .names import FINITE_DIFFERENCES

SIZE = 1e-7  # how far the parameters are moved, each way
TOLERANCE = 1e-5  # relative, between the slope and the gradient
LATER = 2  # steps after the fault at which the patched program is checked against its own slope
FIRST_OPTIMIZERS = 2  # whose last steps are checked too, besides the last optimizer's


class Unmeasurable(Exception):
    """Why finite differences cannot judge this program."""


@dataclass(frozen=True)
class SlopeCheck:
    step: int
    loss: float
    slope: float
    gradient: float

    @property
    def holds(self) -> bool:
        resolution = _resolution(self.loss)
        return math.isclose(self.slope, self.gradient, rel_tol=TOLERANCE, abs_tol=resolution)

    @property
    def is_flat(self) -> bool:
        return abs(self.slope) <= _resolution(self.loss)


def _resolution(loss: float) -> float:
    """Rounding errors in the loss hide a smaller slope."""
    return 100 * math.ulp(loss) / SIZE


def checks(original: Experiment, patched: Experiment) -> list[SlopeCheck]:
    """At the fault against the original's slope, and later against the patched program's own. Ends at a failure."""
    steps = _steps_from_fault(original.run, patched.run)
    found = [_check(original, patched, steps[0])]
    for step in _later_steps(steps):
        if not found[-1].holds:
            break
        found.append(_check(patched, patched, step))
    return found


def _later_steps(steps: list[Step]) -> list[Step]:
    """One soon after the fault, and the last ones, each once."""
    chosen = steps[LATER : LATER + 1] + _last_of_each(steps[1:])
    distinct = {(step["optimizer"], step["step"]): step for step in chosen}
    return list(distinct.values())


def is_flat(original: Experiment) -> bool:
    """Whether the loss at the fault is known not to depend on the weights."""
    try:
        at_fault = _steps_from_fault(original.run, original.run)[0]
        return _check(original, None, at_fault).is_flat
    except Unmeasurable:
        return False


def obstacle(original: Run, patched: Run) -> str | None:
    """What is known, without a further run, to keep finite differences from judging the patch."""
    try:
        _steps_from_fault(original, patched)
    except Unmeasurable as error:
        return str(error)
    return None


def _steps_from_fault(original: Run, run: Run) -> list[Step]:
    faults = [fault for fault in original.faults if SYMPTOMS[fault["kind"]].leaves_graph]
    faults += [
        violation for violation in original.violations if SYMPTOMS[violation["kind"]].reading == FINITE_DIFFERENCES
    ]
    first = min((fault["iteration"] for fault in faults), default=1)
    training = [record for record in run.records.values() if record["backwards"]]
    if len(training) == 1:
        steps = [step for step in training[0]["steps"] if step["iteration"] >= first]
        if steps:
            return steps
    raise Unmeasurable("finite differences need one process with an optimizer")


def _last_of_each(steps: list[Step]) -> list[Step]:
    """Of a few optimizers only, for each check costs three runs."""
    by_optimizer = {step["optimizer"]: step for step in steps}
    lasts = list(by_optimizer.values())
    if len(lasts) <= FIRST_OPTIMIZERS:
        return lasts
    return [*lasts[:FIRST_OPTIMIZERS], lasts[-1]]


def _check(for_slope: Experiment, for_gradient: Experiment | None, step: Step) -> SlopeCheck:
    above = _loss(_nudged(for_slope, step, SIZE))
    below = _loss(_nudged(for_slope, step, -SIZE))
    gradient = _nudged(for_gradient, step, 0.0)["gradient"] if for_gradient else 0.0
    slope = (above - below) / (2 * SIZE)
    return SlopeCheck(step["step"], loss=(above + below) / 2, slope=slope, gradient=gradient)


def _nudged(experiment: Experiment, step: Step, size: float) -> Slope:
    nudge = (step["optimizer"], step["step"], size)
    horizon = Horizon(step["iteration"] + 1)
    run = experiment.varied("float64", nudge=nudge, horizon=horizon, is_tentative=False).run
    if not run.succeeded:
        raise Unmeasurable(f"in float64, the program {run.problem}")

    slope = next((record["slope"] for record in run.records.values() if record["slope"]), None)
    if slope is None or not slope["losses"] or None in slope["losses"]:
        raise Unmeasurable(f"step {step['step']} has no scalar loss")
    if not slope["is_alone"]:
        raise Unmeasurable("finite differences cannot tell apart optimizers that take turns")
    return slope


def _loss(slope: Slope) -> float:
    return sum(loss or 0.0 for loss in slope["losses"])
