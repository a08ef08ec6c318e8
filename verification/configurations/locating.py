"""Runs what it takes to say where two configurations part, and why."""

import math
from dataclasses import replace

from ..comparing.pairs import FLOAT32
from .decision import Decision
from .lineup import Moment, index_of, trainers
from .matching import Flow, match
from .narrowing import Flows, Location, Spot, at_weights, in_backward, in_forward, in_optimizers
from .sides import Excess, Sides

# In float64, two values are equal within this share of the difference that is to be explained, and these bounds.
SHARE = 1e-2
WIDE_BOUNDS = (1e-8, 1e-5)
LOOSE = 1e-3
MOST_TOLERANCE = 0.05
# A factor explains a difference if no more than this share of it is left.
UNEXPLAINED = 0.05


def locate(plain: Sides, decision: Decision, excess: Excess) -> Location:
    if excess.moment.stage == "state":
        return Location("state")
    is_wide = "float64" in decision.sides.experiments[0].setup.interventions
    short = plain.up_to(excess.step)
    traced = short.widened(excess.moment) if is_wide else short.followed(traced=excess.moment)
    part = "update" if excess.moment.stage == "update" else "backward"
    flows = _flows(traced)
    if flows is None:
        return Location(part, detail="safegrad could not trace that step, so the forward pass may differ too")

    moment = next(
        (each for each in traced.moments if (each.step, each.stage) == (excess.step, excess.moment.stage)), None
    )
    if not is_wide and any(run.compiled for run in plain.runs) and moment and moment.size < excess.moment.size / 4:
        return Location(part, _compile_calls(traced, plain), "compilation")

    location = _in_flows(flows, traced, excess, _tolerance(excess, is_wide))
    if decision.is_gone_in_float64:
        return replace(location, cause="precision", detail="")
    factor = constant_factor(moment or excess.moment)
    if factor is not None and location.cause is None:
        detail = f"each {excess.moment.stage} of B is {factor:.4g} times that of A"
        return replace(location, cause="factor", detail="; ".join(filter(None, (detail, location.detail))))
    return location


def _flows(traced: Sides) -> Flows | None:
    flows = []
    for run in traced.runs:
        found = (record["configuration"] for record in trainers(run).values())
        dataflows = [each["dataflow"] for each in found if each and each["dataflow"]]
        if not dataflows:
            return None
        flows.append(Flow(dataflows))
    return (flows[0], flows[1]) if traced.is_complete else None


def _tolerance(excess: Excess, is_wide: bool) -> float:
    size = min(excess.moment.size, 1.0)
    if is_wide:
        return min(max(SHARE * size, WIDE_BOUNDS[0]), WIDE_BOUNDS[1])
    # As many times above the noise as it is below the difference.
    return min(math.sqrt(max(excess.noise, FLOAT32) * size), MOST_TOLERANCE)


def _in_flows(flows: Flows, traced: Sides, excess: Excess, tolerance: float) -> Location:
    if excess.moment.stage == "update":
        settings = traced.lineup.settings_apart(traced.runs, [excess.step])
        return in_optimizers(flows, settings, is_resumed=any(traced.lineup.offsets))
    match(*flows, tolerance)
    location = in_forward(flows, trusts_scalars=tolerance < LOOSE) or in_backward(flows, tolerance)
    if location:
        return location
    groups = (traced.lineup.groups[index_of(pair)] for pair in excess.pairs)
    names = {track.name for group in groups for track in (*group.first, *group.second)}
    return at_weights(flows, names, are_all=constant_factor(excess.moment) is not None)


def _compile_calls(traced: Sides, plain: Sides) -> tuple[Spot, ...]:
    spots = []
    for side, run in enumerate(traced.runs):
        found = next(iter(trainers(run).values()))["configuration"]
        if found and "compile" in found["removed"] and plain.runs[side].compiled:
            spots.append(Spot(side, found["removed"]["compile"], "compiled"))
    return tuple(spots)


def constant_factor(moment: Moment) -> float | None:
    """By which the second run's numbers are the first's, if there is one."""
    expected = [number for pair in moment.pairs for number in pair.expected]
    found = [number for pair in moment.pairs for number in pair.found]
    squares = math.fsum(number**2 for number in expected)
    if not 0 < squares < math.inf or not all(map(math.isfinite, found)):
        return None
    factor = math.fsum(one * other for one, other in zip(expected, found, strict=True)) / squares
    rest = math.dist([factor * number for number in expected], found)
    return factor if rest < UNEXPLAINED * min(abs(factor), abs(factor - 1)) * math.sqrt(squares) else None
