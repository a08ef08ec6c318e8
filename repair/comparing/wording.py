"""Puts what the runs show into the user's terms."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ...verification.comparing.by_value import Pairing
from ...verification.configurations.decision import Decision
from ...verification.configurations.moments import Moment, Stage, index_of, norm_of, share
from ...verification.configurations.narrowing.spots import Cause, Location, Spot
from ...verification.configurations.sides import Excess, Sides
from ...verification.verdicts import plural
from ..mapping.layers import layers_by_name
from ..mapping.lines import Lines
from .report import Difference, KnownFault, Parting, Series

CAUSES: Mapping[Cause | None, str] = {
    "data": "the model gets other data",
    "random": "the runs draw other random numbers",
    "precision": "precision is lost: the difference is gone in float64, and is far more than rounding",
    "compilation": "compilation: the difference is gone when nothing is compiled",
}
MOST_NAMES = 3
TINY_PERCENT = 1e-6


def percent(size: float) -> str:
    """The size of a difference is estimated from a few projections, so two digits are enough."""
    if not math.isfinite(size):
        return "not finite"
    rounded = float(f"{100 * size:.2g}")
    return f"{rounded:g}%" if rounded < TINY_PERCENT else f"{rounded:.8f}".rstrip("0").rstrip(".") + "%"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more


def sameness(plain: Sides, decision: Decision) -> str:
    weights = plural(sum(track.trains for group in plain.lineup.groups for track in group.first), "weight")
    subject = f"for {plural(plain.steps, 'step')}, the gradients and updates of {weights}"
    if not any(moment.distance for moment in plain.moments):
        return f"{subject} are identical"
    largest = f"the gradients differ by at most {percent(_largest(plain))}"
    if decision.in_float64:
        wide = _largest(decision.sides)
        largest += f", and by {percent(wide)} in float64" if wide else ", and not at all in float64"
        if decision.sides.steps < plain.steps:
            largest += f" over the first {decision.sides.steps}"
    return f"{subject} agree but for rounding ({largest})"


def _largest(sides: Sides) -> float:
    return max(moment.size for moment in sides.moments if moment.stage == "gradient")


def headline(sides: Sides, excess: Excess) -> str:
    step = f"step {sides.lineup.unbroken_step(excess.step)}"
    if sides.lineup.is_resumed:
        step += f" (step {excess.step} of {'AB'[sides.lineup.offsets.index(0)]})"
    count, total = len(excess.pairs), len(excess.moment.pairs)
    if excess.moment.stage == "state":
        return f"from {step}, the buffers or untrained weights differ, though the gradients and updates do not"
    if count == 1:
        return f"from {step}, the {excess.moment.stage} of `{excess.pairs[0].what}` differs"
    weights = f"{count} of {total}" if count < total else {2: "both"}.get(total, f"all {total}")
    return f"from {step}, the {excess.moment.stage}s of {weights} weights differ"


def difference_of(
    sides: Sides, decision: Decision, excess: Excess, location: Location, faults: Sequence[KnownFault], lines: Lines
) -> Difference:
    pairs = sorted(excess.pairs, key=lambda pair: -share(pair.distance, norm_of(pair)))
    return Difference(
        step=sides.lineup.unbroken_step(excess.step),
        stage=location.part,
        weights={pair.what: share(pair.distance, norm_of(pair)) for pair in pairs},
        size=excess.moment.size,
        noise=excess.noise,
        in_float64=decision.in_float64,
        cause=location.cause,
        detail=location.detail or CAUSES.get(location.cause, ""),
        module=next((spot.module for spot in location.spots if spot.module), ""),
        lines=tuple(_partings(location.spots, lines)),
        faults=tuple(faults),
    )


def _partings(spots: Sequence[Spot], lines: Lines) -> Iterator[Parting]:
    by_line = defaultdict(list)
    for spot in spots:
        if line := lines.innermost(spot.stack):
            by_line[line].append(spot)
    for line, there in by_line.items():
        calls = {spot.side: spot.call for spot in reversed(there)}
        is_one_call = len({tuple(spot.stack[0]) for spot in there}) == 1
        own = lines.own(there[0].stack)
        yield Parting(
            runs=" and ".join("AB"[side] for side in sorted(calls)),
            role=there[0].role,
            line=line,
            called_from=None if own == line else own,
            calls=(calls[0], calls[1]) if is_one_call and len(set(calls.values())) > 1 else (),
        )


def other_weights(pairing: Pairing) -> tuple[str, Difference]:
    """For runs that cannot be lined up."""
    ours, theirs = ([f"`{track.name}`" for track in tracks] for tracks in (pairing.first, pairing.second))
    weights = dict.fromkeys(track.name for track in (*pairing.first, *pairing.second))
    if not ours or not theirs:
        message = f"only {'A' if ours else 'B'} trains {listed(ours or theirs)}"
        return message, Difference(1, "start", weights, cause="weights")
    detail = f"no weight of B starts with the values of {listed(ours)}; give both the same seed or checkpoint"
    return "they start from other weights", Difference(1, "start", weights, cause="weights", detail=detail)


def by_layer(sides: Sides, stage: Stage) -> Series:
    names = [group.first[0].name for group in sides.lineup.groups]
    layers = layers_by_name(names)
    series: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for moment in (moment for moment in sides.moments if moment.stage == stage):
        members = defaultdict(list)
        for pair in moment.pairs:
            members[layers[names[index_of(pair)]]].append(pair)
        for layer, pairs in members.items():
            series[layer][sides.lineup.unbroken_step(moment.step)] = Moment(moment.step, stage, tuple(pairs)).size
    return dict(series)
