"""Tells a real difference from rounding.

Rounding errors grow with the steps, and can jump, as when one input of a ReLU changes its sign. So a difference beyond
the measured noise is only a suspicion. It is real if it stays in float64, or comes back when both runs are jittered.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Literal

from ..comparing.compare import is_informative, tolerance
from .moments import Moment, index_of, norm_of, settings_apart, share
from .sides import EARLY_STEPS, NO_NOISE, Excess, Sides

# Beyond this difference between the gradients, noise may hide a real error, and float64 has to decide.
BLURRED = 1e-3
# A program whose first gradient moves this far under a jitter does not repeat itself, or is too unsteady to compare.
ERRATIC = 0.3
# What float64 removes is called rounding up to this size, and a loss of precision from then on.
LOSS_OF_PRECISION = 0.02
# float64 runs eagerly, and so says nothing of a compiler. Its errors count from this size.
COMPILERS_ERROR = 1e-3
# After the early steps, a difference needs a closer look if it is beyond this, and has grown by this factor.
SMALL = 1e-4
GROWTH = 2
RECURS_WITHIN = 4  # times its size
# Noise that grows by this factor in one step is not that of rounding.
JUMPED = 1e3


@dataclass(frozen=True)
class Decision:
    verdict: Literal["same", "different", "unknown"]
    sides: Sides  # the runs that show it
    excess: Excess | None = None
    in_float64: bool = False  # whether those are widened
    is_gone_in_float64: bool = False
    doubt: str = ""  # why it is unknown; for two that are the same, what may have gone unseen


def decide(sides: Sides) -> Decision:
    if sides.is_within_tolerance:
        if any(is_informative(pair) for moment in sides.moments for pair in moment.pairs):
            return Decision("same", sides)
        return Decision("unknown", sides, doubt="no step has a gradient that is finite and not zero")
    # Most differences show at once, and most that are only rounding stay as they begin. That spares long runs.
    early = _decide(sides.up_to(EARLY_STEPS))
    if early.verdict != "same" or sides.steps <= EARLY_STEPS or _stays_as_it_begins(sides):
        return early
    return _decide(sides)


def _decide(sides: Sides) -> Decision:
    if sides.is_within_tolerance:
        return Decision("same", sides)
    noise = list(sides.noise.moments.values())
    if not noise:
        return Decision("unknown", sides, doubt="the run that measures the noise has failed")
    if noise[0].size > ERRATIC:
        return Decision("unknown", sides, doubt=_erratic(sides))
    if sides.excess is None and not _may_hide_an_error(sides):
        return Decision("same", sides)
    # A checkpoint has the weights that the program reaches in its own precision.
    if not sides.lineup.is_resumed and (decision := _by_float64(sides)):
        return decision
    return _by_noise(sides)


def _stays_as_it_begins(sides: Sides) -> bool:
    """Whether, after the early steps, every difference is either small or no larger than it was in those."""
    if settings_apart(sides.lineup, sides.runs, range(EARLY_STEPS + 1, sides.steps + 1)):
        return False
    small = LOSS_OF_PRECISION if sides.is_half else SMALL
    early: defaultdict[Hashable, float] = defaultdict(float)
    for moment in sides.moments:
        parts = {index_of(pair): (pair.distance, norm_of(pair), tolerance(pair)) for pair in moment.pairs}
        for key, (distance, norm, allowed) in {**parts, "all": (moment.distance, moment.norm, 0.0)}.items():
            # Adam makes whole steps of a gradient that is only rounding, also once the true updates have shrunk.
            size = distance if moment.stage == "update" else share(distance, norm)
            if moment.step <= EARLY_STEPS:
                early[moment.stage, key] = max(early[moment.stage, key], size)
            elif distance > max(allowed, small * norm) and size > GROWTH * early[moment.stage, key]:
                return False
    return True


def _erratic(sides: Sides) -> str:
    return (
        f"{'AB'[sides.quiet]} differs too much from itself, when its weights move by a rounding error; "
        "it may draw random numbers that no seed fixes"
    )


def _may_hide_an_error(sides: Sides) -> bool:
    is_blurred = sides.is_half or _blurred_from(sides, BLURRED) is not None
    return is_blurred or bool(settings_apart(sides.lineup, sides.runs, range(1, sides.steps + 1)))


def _blurred_from(sides: Sides, size: float) -> Moment | None:
    return next((moment for moment in sides.moments if moment.stage == "gradient" and moment.size > size), None)


def _by_float64(sides: Sides) -> Decision | None:
    """None if the programs do not run in float64."""
    if excess := sides.excess:
        # Most suspicions are right, so this run is traced for the narrowing down too.
        wide = sides.up_to(excess.step).widened(traced=excess.moment)
        if not wide.is_complete:
            wide = sides.up_to(excess.step).widened()
        if not wide.is_complete:
            return None
        if not wide.is_within_tolerance:
            if _first_beyond_tolerance(wide) == excess.moment.when:
                return Decision("different", wide, excess)
            if wide.excess:
                return Decision("different", wide, wide.excess, in_float64=True)
        floor = COMPILERS_ERROR if sides.is_compiled else LOSS_OF_PRECISION
        if excess.size == math.inf or (excess.size > floor and _recurs(sides, excess)):
            return Decision("different", sides, excess, is_gone_in_float64=True)

    wide = sides.widened()
    if not wide.is_complete:
        return None
    if wide.excess:
        return Decision("different", wide, wide.excess, in_float64=True)
    if not_finite := _first_not_finite(sides):
        return Decision("different", sides, not_finite, is_gone_in_float64=True)
    decision = _same(wide)
    if excess and sides.is_compiled and not decision.doubt:
        step = sides.lineup.unbroken_step(excess.step)
        return replace(
            decision, doubt=f"rounding grows from step {step}, so later steps are judged without compilation"
        )
    return decision


def _first_not_finite(sides: Sides) -> Excess | None:
    """In one run alone."""
    for moment in sides.moments:
        if pairs := tuple(pair for pair in moment.pairs if pair.distance == math.inf):
            return Excess(moment, pairs, 0.0)
    return None


def _first_beyond_tolerance(sides: Sides) -> tuple[int, str] | None:
    excess = sides.excess_over(NO_NOISE)
    return excess and excess.moment.when


def _by_noise(sides: Sides) -> Decision:
    excess = sides.excess
    if excess is None:
        return _same(sides)
    if _recurs(sides, excess):
        return Decision("different", sides, excess)
    again = sides.jittered()
    if again.is_complete and again.excess_over(sides.noise) is None:
        return _same(sides)
    step = sides.lineup.unbroken_step(excess.step)
    doubt = f"they part at step {step}, which may be rounding that has grown, and float64 cannot decide it here"
    return Decision("unknown", sides, doubt=doubt)


def _recurs(sides: Sides, excess: Excess) -> bool:
    again = sides.up_to(excess.step).jittered().excess_over(sides.noise)
    if again is None or again.moment.when != excess.moment.when:
        return False
    sizes = sorted((again.moment.size, excess.moment.size))
    return sizes[1] <= RECURS_WITHIN * sizes[0]


def _same(sides: Sides) -> Decision:
    """For two whose difference stays within the noise, which says little once that is large."""
    blurred = BLURRED if sides.is_widened else LOSS_OF_PRECISION
    moment = _blurred_from(sides, blurred)
    if moment is None:
        return Decision("same", sides, in_float64=sides.is_widened)
    step = sides.lineup.unbroken_step(moment.step)
    earlier = [sides.noise.size(each) for each in sides.moments if each.stage == "gradient" and each.step < moment.step]
    doubt = f"from step {step}, the noise moves the gradients by more than {blurred:.1%}, and may hide an error"
    if sides.is_half and not earlier:
        return Decision("unknown", sides, doubt=f"{doubt}, and float64 cannot decide it here")
    if sides.noise.size(moment) >= JUMPED * max(earlier, default=0.0):
        return Decision("unknown", sides, doubt=f"{doubt}; does the program draw random numbers that no seed fixes?")
    return Decision("same", sides, in_float64=sides.is_widened, doubt=doubt)
