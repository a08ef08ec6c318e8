"""Lines up the steps of each optimizer: the gradients that it consumed, its settings, and the weights that it left."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from ...probe.protocol import Record, Sketch, Step
from .pairs import FLOAT32, ZERO, Divergence, Entry, Pair, Process, Scope, largest_norm, take_counterpart, value_pair


@dataclass(frozen=True)
class OptimizerSteps:
    """The steps that one optimizer took in each of the two runs."""

    expected: list[Step]
    found: list[Step]

    def side_by_side(self) -> Iterator[tuple[Step, Step]]:
        return zip(self.expected, self.found, strict=False)


def paired_optimizers(process: Process, scope: Scope) -> list[OptimizerSteps]:
    expected = _steps_by_optimizer(process.expected, process.limit, scope)
    found = _steps_by_optimizer(process.found, process.limit, scope)
    return [OptimizerSteps(*sides) for sides in zip_longest(expected, found, fillvalue=[])]


def _steps_by_optimizer(record: Record, limit: float, scope: Scope) -> list[list[Step]]:
    """Each optimizer's own steps, so that the order in which two optimizers take turns does not matter."""
    by_optimizer: dict[int, list[Step]] = {}
    settings: dict[int, dict[str, float]] = {}
    for step in record["steps"]:
        optimizer = step["optimizer"]
        # A recorded step holds only the settings that changed.
        if step["settings"] or optimizer not in settings:
            settings[optimizer] = {**settings.get(optimizer, {}), **step["settings"]}

        taken = by_optimizer.setdefault(optimizer, [])
        is_skippable = scope.gradients and _is_idle(step, taken)
        if step["iteration"] <= limit and not is_skippable:
            taken.append({**step, "settings": settings[optimizer]})
    return [taken for _, taken in sorted(by_optimizer.items()) if taken]


def _is_idle(step: Step, earlier: list[Step]) -> bool:
    """Whether a step had no gradient and moved nothing, which is the same as not taking it."""
    gradients = _gradients(step)
    if any(gradient and gradient[0] != 0 for gradient in gradients):
        return False
    if not earlier:
        # No earlier weights show whether a zero gradient moved these, as weight decay would.
        return not any(gradients)
    return _weights(step) == _weights(earlier[-1])


def step_entries(process: Process, steps: OptimizerSteps, scope: Scope) -> Iterator[Entry]:
    optimizer = f"an optimizer{process.where}"
    for expected, found in steps.side_by_side():
        if scope.any_order:
            expected, found = _aligned(expected, found)
        if _shapes(expected) != _shapes(found):
            yield Divergence(f"{optimizer} holds other parameters than expected")
            return
        if scope.gradients:
            yield from _gradient_pairs(process, expected, found)
        if not scope.any_order:
            # Otherwise the groups need not match, and the weights show what their settings do.
            yield from _setting_pairs(process, expected, found)
        yield from _weight_pairs(process, expected, found)

    # Two runs that were both stopped may end on either side of this optimizer's step.
    are_both_stopped = process.expected["stopped"] and process.found["stopped"]
    slack = 1 if are_both_stopped else 0
    if abs(len(steps.expected) - len(steps.found)) > slack:
        yield Divergence(f"{optimizer} takes {len(steps.found)} steps, not {len(steps.expected)}")


def _aligned(expected: Step, found: Step) -> tuple[Step, Step]:
    """Both with the weights that have a gradient, in the reference's order."""
    trained = [parameter for parameter in expected["parameters"] if parameter["grad"]]
    unmatched = [parameter for parameter in found["parameters"] if parameter["grad"]]
    counterparts = [take_counterpart(parameter, unmatched) for parameter in trained]
    in_order = [counterpart for counterpart in counterparts if counterpart]
    return {**expected, "parameters": trained}, {**found, "parameters": in_order + unmatched}


def _gradient_pairs(process: Process, expected: Step, found: Step) -> Iterator[Pair]:
    scale = largest_norm(_gradients(expected))
    for index, parameter in enumerate(expected["parameters"]):
        counterpart = found["parameters"][index]
        if not (parameter["grad"] or counterpart["grad"]):
            continue
        yield Pair(
            key=(*_key(process, expected), index),
            iteration=expected["iteration"],
            step=expected["step"],
            what=f"the gradient of `{parameter['name']}`{process.where}",
            expected=parameter["grad"] or ZERO,
            found=counterpart["grad"] or ZERO,
            epsilon=parameter["epsilon"],
            scale=scale,
            aspect="gradient",
            parameter=(process.name, expected["optimizer"], index),
        )


def _setting_pairs(process: Process, expected: Step, found: Step) -> Iterator[Pair]:
    if expected["settings"] == found["settings"]:
        return
    for name in sorted(expected["settings"].keys() & found["settings"].keys()):
        yield Pair(
            key=(*_key(process, expected), name),
            iteration=expected["iteration"],
            step=expected["step"],
            what=f"the {name}{process.where}",
            expected=[expected["settings"][name]],
            found=[found["settings"][name]],
            epsilon=FLOAT32,
        )


def _weight_pairs(process: Process, expected: Step, found: Step) -> Iterator[Pair]:
    for index, parameter in enumerate(expected["parameters"]):
        yield value_pair(
            parameter,
            found["parameters"][index],
            key=(*_key(process, expected), "value", index),
            iteration=expected["iteration"],
            step=expected["step"],
            what=f"the updated `{parameter['name']}`{process.where}",
        )


def _key(process: Process, step: Step) -> tuple[str, int, int]:
    return process.name, step["optimizer"], step["step"]


def _shapes(step: Step) -> list[list[int]]:
    return [parameter["shape"] for parameter in step["parameters"]]


def _gradients(step: Step) -> list[Sketch | None]:
    return [parameter["grad"] for parameter in step["parameters"]]


def _weights(step: Step) -> list[Sketch | None]:
    return [parameter["value"] for parameter in step["parameters"]]
