"""Lines up what else training changes: buffers, weights outside the optimizers, and optimizer state."""

from collections.abc import Iterator

from ...probe.protocol import Tensor
from .pairs import OPTIMIZER_STATE, Entry, Gap, Pair, Process, Scope, largest_norm, take_counterpart, value_pair
from .steps import OptimizerSteps


def state_entries(process: Process, optimizers: list[OptimizerSteps], scope: Scope) -> Iterator[Entry]:
    yield from _at_each_iteration(process, optimizers, scope)

    expected, found = process.expected, process.found
    last = expected["iterations"]
    yield from _state_pairs(process, scope, expected["state"], found["state"], last, "final ")

    # As many new names as missing ones may be a renaming.
    added = set(found["state_names"]) - set(expected["state_names"])
    missing = sorted(set(expected["state_names"]) - set(found["state_names"]))
    if len(missing) > len(added) and last <= process.limit:
        yield Gap(f"the {missing[0]} is gone")


def _at_each_iteration(process: Process, optimizers: list[OptimizerSteps], scope: Scope) -> Iterator[Pair]:
    """With several optimizers, a moved step sees the buffers at another moment. One of the moments has to agree."""
    moments: dict[int, list[list[Pair]]] = {}
    for steps in optimizers:
        for expected, found in steps.side_by_side():
            iteration = expected["iteration"]
            pairs = _state_pairs(process, scope, expected["state"], found["state"], iteration)
            moments.setdefault(iteration, []).append(list(pairs))
    for of_one_iteration in moments.values():
        yield from min(of_one_iteration, key=_total_distance)


def _total_distance(pairs: list[Pair]) -> float:
    return sum(pair.distance for pair in pairs)


def _state_pairs(
    process: Process,
    scope: Scope,
    expected: list[Tensor],
    found: list[Tensor],
    iteration: int,
    label: str = "",
) -> Iterator[Pair]:
    found_by_name = {tensor["name"]: tensor for tensor in found}
    expected_names = {tensor["name"] for tensor in expected}
    renamed = [tensor for tensor in found if tensor["name"] not in expected_names]
    scales = _largest_norm_by_group(expected)

    for tensor in expected:
        name = tensor["name"]
        is_optimizer_state = name.startswith(OPTIMIZER_STATE)
        if is_optimizer_state and (scope.any_order or not scope.gradients):
            continue

        counterpart = found_by_name.get(name)
        is_gone = counterpart is None and name not in process.found["state_names"]
        if is_gone and not is_optimizer_state:
            counterpart = take_counterpart(tensor, renamed)
        if counterpart is None:
            continue

        # Optimizer state is made of gradients, and shares their rounding errors.
        scale = scales[_group(name)] if is_optimizer_state else 0.0
        key = (label, iteration, name)
        what = f"the {label}{name}"
        yield value_pair(tensor, counterpart, key, iteration, iteration, what, scale)


def _largest_norm_by_group(tensors: list[Tensor]) -> dict[str, float]:
    largest: dict[str, float] = {}
    for tensor in tensors:
        group = _group(tensor["name"])
        largest[group] = max(largest.get(group, 0.0), largest_norm([tensor["value"]]))
    return largest


def _group(name: str) -> str:
    """What one kind of an optimizer's state has in common for all its parameters."""
    return name.partition(":")[0]
