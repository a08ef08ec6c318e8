"""Decides whether two experiments train and report the same, and tells a real difference from rounding and chance."""

from dataclasses import dataclass, replace

from ...probe.protocol import Jitter
from ..running.experiments import Experiment, anticipating
from ..running.runs import Horizon
from .compare import TRAINING, Comparison, Difference, Noise, compare, is_identical, measure_noise
from .output import Manner, Variation, first_difference
from .pairs import Scope
from .readouts import recomputed

# The rounding error that is allowed for in a widened run. Parts of a program, such as numpy's, stay in float32.
WIDE = 1e-13
# After this iteration, compiled kernels may have drifted from eager ones by their own rounding.
EARLY = 10


@dataclass(frozen=True)
class Agreement:
    """With no difference and no doubt, the two are equal."""

    comparison: Comparison
    doubt: str | None = None  # why a difference proves nothing
    widened: tuple[Experiment, Experiment] | None = None  # the two in float64, if it took that to show them equal

    @property
    def is_widened(self) -> bool:
        return self.widened is not None

    @property
    def proof(self) -> Difference | None:
        return None if self.doubt else self.comparison.difference

    @property
    def is_equal(self) -> bool:
        return self.comparison.difference is None and self.doubt is None


@dataclass(frozen=True)
class OutputDifference:
    text: str
    is_proven: bool  # False if rounding or a recomputed loss may have led to it


def agree(reference: Experiment, other: Experiment, scope: Scope = TRAINING) -> Agreement:
    if scope.slack:
        return _agree_loosely(reference, other, scope)
    strict = compare(reference.run, other.run, scope)
    difference = strict.difference
    if difference is None:
        return Agreement(strict)

    coarsest = max(reference.run.coarsest, other.run.coarsest)
    if difference.is_sudden and not coarsest:
        return Agreement(strict, _unrepeatable(reference, difference, scope))

    # Any other difference may be rounding, which float64 would all but remove.
    wide = reference.again("float64")
    other_wide = other.again("float64")
    if _both_succeed(wide, other_wide):
        return _agree_widened(wide, other_wide, scope, strict)

    noise = _noise(reference, scope)
    within_noise = compare(reference.run, other.run, scope, noise)
    if within_noise.difference is None:
        return Agreement(within_noise)
    # Even half precision does not round this far at once.
    gross = compare(reference.run, other.run, scope, noise, coarsest) if difference.is_sudden else None
    if gross and gross.difference and not gross.difference.follows_rounding:
        return Agreement(gross, _unrepeatable(reference, gross.difference, scope))
    doubt = f"{difference.text}, which may be rounding: the program does not run in float64"
    return Agreement(strict, doubt)


def _both_succeed(reference: Experiment, other: Experiment) -> bool:
    if "take-gradients" in reference.setup.interventions:
        # It needs those that the other one keeps.
        return other.run.succeeded and reference.run.succeeded
    with anticipating(other):
        return reference.run.succeeded and other.run.succeeded


def _agree_loosely(reference: Experiment, other: Experiment, scope: Scope) -> Agreement:
    """For a fault that belongs to the program's own precision. A run in float64 may not reach it at all."""
    loose = compare(reference.run, other.run, scope, epsilon=scope.slack)
    difference = loose.difference
    if difference is None:
        return Agreement(loose)
    # Adam makes a whole step of a gradient that is only rounding, as that of a bias which cancels out.
    if not difference.is_jump or difference.aspect == "state":
        within_noise = compare(reference.run, other.run, scope, _noise(reference, scope), scope.slack)
        if within_noise.difference is None or not difference.is_jump:
            return Agreement(within_noise)
    return Agreement(loose, _unrepeatable(reference, difference, scope))


def _agree_widened(reference: Experiment, other: Experiment, scope: Scope, narrow: Comparison) -> Agreement:
    """`narrow` is the comparison in the program's own precision."""
    strict = compare(reference.run, other.run, scope, epsilon=WIDE)
    difference = strict.difference
    if difference is None:
        return Agreement(strict, widened=(reference, other))

    if difference.is_jump:
        doubt = _unrepeatable(reference, difference, scope)
        # In float64 the program may draw other random numbers.
        # So the user's own precision words the difference, if it shows the same.
        if narrow.difference is not None and narrow.difference.aspect == difference.aspect:
            return Agreement(narrow, doubt)
        return Agreement(strict, doubt)

    within_noise = compare(reference.run, other.run, scope, _noise(reference, scope), WIDE)
    if within_noise.difference is None:
        return Agreement(within_noise, widened=(reference, other))
    doubt = f"in float64, {within_noise.difference.text}, which may be rounding that has grown"
    return Agreement(within_noise, doubt)


def _noise(experiment: Experiment, scope: Scope) -> Noise:
    return measure_noise(experiment.run, experiment.again(jitter=Jitter()).run, scope)


def _unrepeatable(reference: Experiment, difference: Difference, scope: Scope) -> str | None:
    """Why the difference proves nothing, unless the reference repeats itself until after it."""
    repeat = _repeated(reference, difference).run
    from_itself = compare(reference.run, repeat, scope).difference
    is_repeated = from_itself is None or from_itself.iteration > difference.iteration
    if repeat.succeeded and is_repeated:
        return None
    cause = from_itself.text if from_itself else f"the second {repeat.problem}"
    return f"two runs of the unpatched program differ too much to tell right from wrong: {cause}"


def _repeated(reference: Experiment, difference: Difference) -> Experiment:
    """A long run is repeated only as far as matters, and as far for most differences, which can then share it."""
    repeat = reference.again(is_repeat=True)
    steps = max(difference.iteration, reference.run.last_fault) + EARLY
    if steps < reference.run.iterations and reference.run.stopped:
        return repeat.varied(horizon=Horizon(int(steps)))
    return repeat


def departure(observed: Experiment, plain: Experiment) -> Difference | None:
    """How a silent fault or compilation makes a program differ from its eager run with snapshots."""
    is_compiled = plain.run.compiled
    epsilon = None
    if is_compiled:
        # Compiled code rounds half precision in other places.
        epsilon = observed.run.coarsest or None
    difference = compare(observed.run, plain.run, epsilon=epsilon).difference
    if difference is None:
        return None

    has_silent_fault = observed.run.has_silent_fault
    is_from_the_fault = has_silent_fault and not difference.follows_rounding and not is_compiled
    if difference.is_sudden or is_from_the_fault:
        if _unrepeatable(observed, difference, TRAINING):
            return None
        return difference

    noise = _noise(observed, TRAINING)
    beyond_noise = compare(observed.run, plain.run, noise=noise, epsilon=epsilon).difference
    if beyond_noise is None or has_silent_fault:
        return beyond_noise
    if beyond_noise.iteration < min(noise.unusable_from, EARLY):
        return beyond_noise
    return None


def output_difference(reference: Experiment, other: Experiment, scope: Scope) -> OutputDifference | None:
    """For two that train alike. The reference runs again only while a difference shows."""
    variation = Variation()
    expected, found = reference.run, other.run
    manner = Manner(has_more_weights=scope.any_order)
    if first_difference(expected, found, variation, manner) is None:
        return None

    outdated = recomputed(expected, found)
    is_exact = is_identical(expected, found, replace(scope, readouts=False, losses=False))
    manner = replace(manner, is_exact=is_exact)
    repeat = reference.again("disturb-measurements", disturbed=outdated).run
    if not repeat.succeeded or compare(expected, repeat).difference:
        # The clock or a recomputed loss bears on its training, so all would seem to vary.
        repeat = reference.again(is_repeat=True).run
    if repeat.succeeded:
        variation.learn(expected, repeat)
    text = first_difference(expected, found, variation, manner)

    if text and not is_exact and (jittered := reference.again(jitter=Jitter()).run).succeeded:
        variation.learn(expected, jittered, is_rounding=True)
        text = first_difference(expected, found, variation, manner)
    if text is None:
        return None
    return OutputDifference(text, is_proven=is_exact and repeat.succeeded and not outdated)
