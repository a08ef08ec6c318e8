"""Decides whether two experiments train the same, and tells a real difference from rounding."""

from dataclasses import dataclass

from ..running.experiments import Experiment
from .compare import TRAINING, Comparison, Difference, Noise, compare, measure_noise
from .pairs import Scope

# The rounding error that is allowed for in a widened run. Parts of a program, such as numpy's, stay in float32.
WIDE = 1e-13
# After this iteration, compiled kernels may have drifted from eager ones by their own rounding.
EARLY = 10


@dataclass(frozen=True)
class Agreement:
    """With no difference and no doubt, the two are equal."""

    comparison: Comparison
    doubt: str | None = None  # why a difference proves nothing
    is_widened: bool = False

    @property
    def proof(self) -> Difference | None:
        return None if self.doubt else self.comparison.difference

    @property
    def is_equal(self) -> bool:
        return self.comparison.difference is None and self.doubt is None


def agree(reference: Experiment, other: Experiment, scope: Scope = TRAINING) -> Agreement:
    strict = compare(reference.run, other.run, scope)
    difference = strict.difference
    if difference is None:
        return Agreement(strict)
    is_half = bool(reference.run.coarsest or other.run.coarsest)
    if difference.is_jump and not difference.follows_rounding and not is_half:
        return Agreement(strict, _unrepeatable(reference, difference, scope))
    wide, other_wide = reference.again("float64"), other.again("float64")
    if wide.run.succeeded and other_wide.run.succeeded:
        return _agree_widened(wide, other_wide, scope, strict)
    within_noise = compare(reference.run, other.run, scope, _noise(reference, scope))
    if within_noise.difference is None:
        return Agreement(within_noise)
    return Agreement(strict, f"{difference.text}, which may be rounding: the program does not run in float64")


def _agree_widened(reference: Experiment, other: Experiment, scope: Scope, narrow: Comparison) -> Agreement:
    strict = compare(reference.run, other.run, scope, epsilon=WIDE)
    if strict.difference is None:
        return Agreement(strict, is_widened=True)
    if strict.difference.is_jump:
        # In float64 the program draws other random numbers, so the user's own precision words it, if it shows the same.
        is_same_kind = narrow.difference is not None and narrow.difference.aspect == strict.difference.aspect
        return Agreement(narrow if is_same_kind else strict, _unrepeatable(reference, strict.difference, scope))
    within_noise = compare(reference.run, other.run, scope, _noise(reference, scope), WIDE)
    if within_noise.difference is None:
        return Agreement(within_noise, is_widened=True)
    return Agreement(within_noise, f"in float64, {within_noise.difference.text}, which may be rounding that has grown")


def _noise(experiment: Experiment, scope: Scope) -> Noise:
    return measure_noise(experiment.run, experiment.again(jitter=True).run, scope)


def _unrepeatable(reference: Experiment, difference: Difference, scope: Scope) -> str | None:
    repeat = reference.again(is_repeat=True).run
    own = compare(reference.run, repeat, scope).difference
    if repeat.succeeded and (own is None or own.iteration > difference.iteration):
        return None
    cause = own.text if own else f"the second {repeat.problem}"
    return f"two runs of the unpatched program differ too much to tell right from wrong: {cause}"


def departure(observed: Experiment, plain: Experiment) -> Difference | None:
    """How a silent fault or compilation makes a program differ from its eager run with snapshots."""
    # Compiled code rounds half precision in other places.
    epsilon = (observed.run.coarsest or None) if plain.run.compiled else None
    difference = compare(observed.run, plain.run, epsilon=epsilon).difference
    if difference is None:
        return None
    has_silent_fault = any(fault["facts"].get("silent") for fault in observed.run.faults)
    is_sudden = difference.is_jump and not difference.follows_rounding
    if is_sudden or (has_silent_fault and not difference.follows_rounding and not plain.run.compiled):
        return None if _unrepeatable(observed, difference, TRAINING) else difference
    noise = _noise(observed, TRAINING)
    difference = compare(observed.run, plain.run, noise=noise, epsilon=epsilon).difference
    if difference is None or has_silent_fault:
        return difference
    return difference if difference.iteration < min(noise.unusable_from, EARLY) else None
