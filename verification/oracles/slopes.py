"""The finite-difference reference: a reconnected gradient must be the slope of the loss that the program computes.

Every run here is in float64, with one optimizer's parameters moved along a random direction.
"""

import math
from dataclasses import dataclass

from ...faults.left_graph.rule import DISCONNECTING
from ...probe.protocol import Slope, Step
from ..running.experiments import Experiment
from ..running.runs import Horizon, Run

SIZE = 1e-7
TOLERANCE = 1e-5
LATER = 2  # steps after the fault at which the patched program is checked against its own slope


class Unmeasurable(Exception):
    pass


@dataclass(frozen=True)
class Check:
    step: int
    loss: float
    slope: float
    gradient: float

    @property
    def holds(self) -> bool:
        return math.isclose(self.slope, self.gradient, rel_tol=TOLERANCE, abs_tol=_resolution(self.loss))

    @property
    def is_flat(self) -> bool:
        return abs(self.slope) <= _resolution(self.loss)


def _resolution(loss: float) -> float:
    """Rounding errors in the loss hide a smaller slope."""
    return 100 * math.ulp(loss) / SIZE


def checks(original: Experiment, patched: Experiment) -> list[Check]:
    """At the fault against the original's slope, and later against the patched program's own. Ends at a failure."""
    steps = _steps_from_fault(original.run, patched.run)
    found = [_check(original, patched, steps[0])]
    later = {(step["optimizer"], step["step"]): step for step in (*steps[LATER : LATER + 1], *_last_of_each(steps[1:]))}
    for step in later.values():
        if found[-1].holds:
            found.append(_check(patched, patched, step))
    return found


def is_flat(original: Experiment) -> bool:
    """Whether the loss at the fault is known not to depend on the weights."""
    try:
        return _check(original, None, _steps_from_fault(original.run, original.run)[0]).is_flat
    except Unmeasurable:
        return False


def _steps_from_fault(original: Run, run: Run) -> list[Step]:
    first = min((fault["iteration"] for fault in original.faults if fault["kind"] in DISCONNECTING), default=1)
    records = [record for record in run.records.values() if record["backwards"]]
    steps = [step for record in records for step in record["steps"] if step["iteration"] >= first]
    if len(records) != 1 or not steps:
        raise Unmeasurable("finite differences need one process with an optimizer")
    return steps


def _last_of_each(steps: list[Step]) -> list[Step]:
    lasts = list({step["optimizer"]: step for step in steps}.values())
    return lasts[:LATER] + lasts[LATER:][-1:]


def _check(for_slope: Experiment, for_gradient: Experiment | None, step: Step) -> Check:
    above, below = (_loss(_nudged(for_slope, step, size)) for size in (SIZE, -SIZE))
    gradient = _nudged(for_gradient, step, 0.0)["gradient"] if for_gradient else 0.0
    return Check(step["step"], (above + below) / 2, (above - below) / (2 * SIZE), gradient)


def _nudged(experiment: Experiment, step: Step, size: float) -> Slope:
    nudge, horizon = (step["optimizer"], step["step"], size), Horizon(step["iteration"] + 1)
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
