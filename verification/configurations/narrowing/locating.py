"""Runs what it takes to say where two configurations part, and why."""

import math
from dataclasses import replace

from ...comparing.compare import tolerance
from ...comparing.pairs import FLOAT32, distance
from ...verdicts import plural
from ..decision import Decision
from ..moments import Moment, Stage, index_of, settings_apart
from ..ranks import configurations, trainers
from ..sides import Excess, Sides
from .backward import at_weights, in_backward, left_over
from .forward import in_forward
from .matching import Flow, match
from .spots import Flows, Location, Part, Spot
from .update import in_module, in_optimizers

# In float64, two values are equal within this share of the difference that is to be explained, and these bounds.
SHARE = 1e-2
WIDE_BOUNDS = (1e-8, 1e-5)
# A loss hardly moves where a new model's outputs do, so single numbers have to agree more closely.
WIDE_SCALARS = 1e-9
LOOSE = 1e-3
MOST_TOLERANCE = 0.05
# A factor explains a difference if no more than this share of it is left.
UNEXPLAINED = 1e-3
UNEXPLAINED_IN_HALF = 0.05
# Where a difference lies, as far as the stage alone tells.
PARTS: dict[Stage, Part] = {"gradient": "backward", "update": "update", "state": "state"}


def locate(plain: Sides, decision: Decision, excess: Excess) -> Location:
    is_wide = decision.sides.is_widened
    if not is_wide and (skipping := _skipping(plain, excess)):
        return skipping
    short = plain.up_to(excess.step)
    traced = short.widened(excess.moment) if is_wide else short.followed(traced=excess.moment)
    part = "forward" if _have_other_losses(plain, excess) else PARTS[excess.moment.stage]
    flows = _flows(traced, is_update=part == "update")
    if flows is None:
        return Location(part, detail="safegrad could not trace that step, so its cause may lie earlier in it")

    moment = next((each for each in traced.moments if each.when == excess.moment.when), None)
    if not is_wide and plain.is_compiled and moment and moment.size < excess.moment.size / 4:
        return Location(part, _compile_calls(traced, plain), "compilation")

    factor = _constant_factor(moment or excess.moment, UNEXPLAINED_IN_HALF if traced.is_half else UNEXPLAINED)
    location = _in_flows(flows, traced, excess, _tolerance(excess, is_wide), is_factor=factor is not None)
    if decision.is_gone_in_float64:
        return replace(location, cause="precision", detail="")
    if factor is not None and location.cause is None:
        detail = f"each {excess.moment.stage} of B is {factor:.4g} times that of A"
        return replace(location, cause="factor", detail="; ".join(filter(None, (detail, location.detail))))
    return location


def _skipping(plain: Sides, excess: Excess) -> Location | None:
    """Steps are paired by their count, so after a skipped one the runs are at other batches."""
    counts = [
        sum(offset < each <= offset + excess.step for each in configurations(run)[0]["skipped"])
        for run, offset in zip(plain.runs, plain.lineup.offsets, strict=True)
    ]
    if counts[0] == counts[1]:
        return None
    detail = f"GradScaler has skipped {plural(counts[0], 'step')} of A and {counts[1]} of B for overflows"
    return Location("update", (), "precision", f"{detail}; a lower `init_scale` may avoid that")


def _have_other_losses(plain: Sides, excess: Excess) -> bool:
    """For where no operation can be followed. The losses of micro-batches and ranks cannot be told from others."""
    ours, theirs = (
        [each["loss"] for record in trainers(run).values() for each in record["backwards"] if each["iteration"] == at]
        for run, at in zip(plain.runs, (offset + excess.step for offset in plain.lineup.offsets), strict=True)
    )
    within = SHARE * min(excess.moment.size, 1.0)
    pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) and excess.moment.stage == "gradient" else ()
    return any(not math.isclose(one or 0, other or 0, rel_tol=within) for one, other in pairs)


def _flows(traced: Sides, is_update: bool) -> Flows | None:
    flows = []
    for run in traced.runs:
        dataflows = [each["dataflow"] for each in configurations(run) if each["dataflow"]]
        if not dataflows:
            return None
        flows.append(Flow(dataflows))
    has_backwards = all(flow.backwards(0) or is_update for flow in flows)
    return (flows[0], flows[1]) if traced.is_complete and has_backwards else None


def _tolerance(excess: Excess, is_wide: bool) -> float:
    size = min(excess.moment.size, 1.0)
    if is_wide:
        return min(max(SHARE * size, WIDE_BOUNDS[0]), WIDE_BOUNDS[1])
    # As many times above the noise as it is below the difference.
    return min(math.sqrt(max(excess.noise, FLOAT32) * size), MOST_TOLERANCE)


def _in_flows(flows: Flows, traced: Sides, excess: Excess, within: float, is_factor: bool) -> Location:
    if excess.moment.stage == "update":
        settings = settings_apart(traced.lineup, traced.runs, [excess.step])
        return in_optimizers(flows, settings, traced.lineup.is_resumed)
    if excess.moment.stage == "state":
        return in_module(flows, traced.lineup.buffers[index_of(excess.pairs[0])].module)
    match(*flows, within, WIDE_SCALARS if traced.is_widened else within)
    location = in_forward(flows, trusts_scalars=within < LOOSE) or left_over(flows) or in_backward(flows, within)
    if location:
        return location
    groups = (traced.lineup.groups[index_of(pair)] for pair in excess.pairs)
    names = {track.name for group in groups for track in (*group.first, *group.second)}
    return at_weights(flows, names, are_all=is_factor)


def _compile_calls(traced: Sides, plain: Sides) -> tuple[Spot, ...]:
    spots = []
    for side, run in enumerate(traced.runs):
        found = configurations(run)[0]
        if "compile" in found["removed"] and plain.runs[side].compiled:
            spots.append(Spot(side, found["removed"]["compile"], "compiled"))
    return tuple(spots)


def _constant_factor(moment: Moment, unexplained: float) -> float | None:
    """By which the second run's numbers are the first's, if there is one."""
    expected = [number for pair in moment.pairs for number in pair.expected]
    found = [number for pair in moment.pairs for number in pair.found]
    squares = math.fsum(number**2 for number in expected)
    if not 0 < squares < math.inf or not all(map(math.isfinite, found)):
        return None
    factor = math.fsum(one * other for one, other in zip(expected, found, strict=True)) / squares
    slack = unexplained * min(abs(factor), abs(factor - 1))
    for pair in moment.pairs:
        rest = distance([abs(factor) * pair.expected[0], *(factor * each for each in pair.expected[1:])], pair.found)
        if rest > slack * pair.expected[0] + max(abs(factor), 1) * tolerance(pair):
            return None
    return factor if slack else None
