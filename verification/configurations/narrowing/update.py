"""Finds what differs after the backward: writes to gradients and weights, the optimizers, and buffers."""

import math
from collections.abc import Iterator

from ....probe.comparing.format import Operation
from ....probe.protocol import Stack
from .spots import MOST_SPOTS, Flows, Location, Spot, spot_at

SAME_STATE = 1e-3  # relatively


def writes(flows: Flows, target: str, are_alike_too: bool = False) -> tuple[Spot, ...]:
    """The lines that write to the gradients or the weights, unless both runs do just the same there."""
    lines: list[dict[object, list[tuple[Operation, Stack]]]] = [{}, {}]
    for side, flow in enumerate(flows):
        for operation, stack in flow.operations():
            lines[side].setdefault(tuple(stack[0][:2]) if stack else None, []).append((operation, stack))

    def deeds(side: int, line: object) -> set[tuple[str, str]]:
        return {(operation["name"], operation["arguments"]) for operation, _ in lines[side].get(line, ())}

    def count(side: int, line: object) -> int:
        return len({operation["backwards"] for operation, _ in lines[side].get(line, ())})

    spots = []
    for side in (0, 1):
        for line, calls in lines[side].items():
            writing = [call for call in calls if call[0]["writes"] == target]
            if writing and (are_alike_too or deeds(0, line) != deeds(1, line) or count(0, line) != count(1, line)):
                spots.append(Spot(side, writing[0][1], "written"))
    return tuple(spots[: 2 * MOST_SPOTS])


def in_optimizers(flows: Flows, settings: dict[str, tuple[float, float]], is_resumed: bool) -> Location:
    ours, theirs = (flow.dataflows[0]["optimizer"] for flow in flows)
    details = [f"the {name} is {one:.6g} in A and {other:.6g} in B" for name, (one, other) in settings.items()]
    if ours is None or theirs is None:
        return Location("update", (), "settings" if details else None, "; ".join(details))
    spots = (Spot(0, ours["stack"], "step"), Spot(1, theirs["stack"], "step"))
    if ours["defined"] != theirs["defined"]:
        spots += tuple(
            Spot(side, each["defined"], "step") for side, each in enumerate((ours, theirs)) if each["defined"]
        )
    if ours["kind"] != theirs["kind"]:
        details.insert(0, f"A steps with {ours['kind']}, and B with {theirs['kind']}")
        return Location("update", spots, "settings", "; ".join(details))
    state = list(_state_apart(ours["squares"], theirs["squares"], is_resumed))
    if details:
        return Location("update", spots, "settings", "; ".join([*details, *state]))
    return Location("update", spots, "optimizer-state" if state else None, "; ".join(state))


def in_module(flows: Flows, module: str) -> Location:
    """For a buffer that differs, though the gradients and the weights do not."""
    spots = []
    for side, flow in enumerate(flows):
        spots += [spot_at(side, *call) for call in flow.operations() if call[0]["module"] == module][-1:]
    return Location("state", tuple(spots))


def _state_apart(ours: dict[str, float], theirs: dict[str, float], is_resumed: bool) -> Iterator[str]:
    """Unless one run is resumed, the two optimizers may hold other weights, and so other state by right."""
    for side, own, other in (("A", ours, theirs), ("B", theirs, ours)):
        if lost := [f"`{key}`" for key in other if other[key] and not own.get(key)]:
            yield f"the optimizer of {side} lacks the state that the other has: {', '.join(lost)}"
    common = [key for key in ours if ours[key] and theirs.get(key)] if is_resumed else []
    if changed := [f"`{key}`" for key in common if not math.isclose(ours[key], theirs[key], rel_tol=SAME_STATE)]:
        yield f"the optimizers' state differs: {', '.join(changed)}"
