"""Compares two runs as they are. `agreement` decides what a difference proves."""

import math
import statistics
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from ..running.runs import Run
from .pairing import entries
from .pairs import FLOAT32, NOISE_MARGIN, Aspect, Divergence, Gap, Pair, Parameter, Scope, is_finite

# From the step at which the typical gradient is this noisy, a wrong patch could pass for noise.
TOO_NOISY = 1e-4
# Rounding errors do not grow by this factor in one step.
JUMP = 100
TRAINING = Scope()


@dataclass(frozen=True)
class Noise:
    """How much a run differs from itself when its weights start one rounding error away."""

    distances: Mapping[Hashable, float] = field(default_factory=dict)
    unusable_from: float = math.inf  # an iteration


@dataclass(frozen=True)
class Difference:
    text: str
    aspect: Aspect
    iteration: float
    is_jump: bool  # whether it is far beyond the tolerance as soon as it appears
    follows_rounding: bool  # whether the runs were not quite the same before it

    @property
    def is_sudden(self) -> bool:
        """Whether it cannot be a rounding error that has grown."""
        return self.is_jump and not self.follows_rounding


@dataclass(frozen=True)
class Comparison:
    difference: Difference | None  # the first one
    gaps: tuple[str, ...] = ()
    gradients: tuple[Pair, ...] = ()  # those that are equal, and not too noisy to show it
    noisy_from: float = math.inf  # an iteration

    @property
    def is_noisy(self) -> bool:
        return self.noisy_from < math.inf

    @property
    def informative(self) -> list[Pair]:
        return list(filter(is_informative, self.gradients))


def tolerance(pair: Pair, epsilon: float | None = None) -> float:
    """1.3e-5 of the norm in float32 and 4e-12 in float64, and a few rounding errors of the largest neighbour.

    Half precision is held to float32's, for its own would forgive a small layer that has no gradient at all.
    """
    epsilon = epsilon or min(pair.epsilon, FLOAT32)
    norm = pair.expected[0] if is_finite(pair.expected) else 0.0
    rounding = 2 * epsilon**0.75 * abs(norm)
    cancellation = 4 * epsilon * pair.scale
    return rounding + cancellation


def is_informative(pair: Pair) -> bool:
    """A gradient that is zero but for rounding, like that of a bias before BatchNorm, proves nothing."""
    if pair.aspect != "gradient" or not is_finite(pair.expected):
        return False
    return pair.expected[0] > tolerance(pair)


def measure_noise(run: Run, jittered: Run, scope: Scope) -> Noise:
    lined_up = list(entries(run, jittered, scope))
    pairs = [entry for entry in lined_up if isinstance(entry, Pair)]

    # Each gradient's noise, as a multiple of the most that leaves it usable.
    ratios: dict[int, list[float]] = {}
    for pair in filter(is_informative, pairs):
        usable = max(TOO_NOISY * pair.expected[0], tolerance(pair))
        ratios.setdefault(pair.iteration, []).append(pair.distance / usable)

    noisy = [iteration for iteration in ratios if statistics.median_high(ratios[iteration]) > 1]
    if not jittered.succeeded or any(isinstance(entry, Divergence) for entry in lined_up):
        # Nothing is known of the noise beyond the last iteration that was measured.
        noisy.append(max(ratios, default=0) + 1)
    # A tensor that the jitter made infinite has no measured noise, and an infinite allowance would excuse anything.
    distances = {pair.key: pair.distance for pair in pairs if math.isfinite(pair.distance)}
    return Noise(distances, min(noisy, default=math.inf))


def is_identical(reference: Run, run: Run, scope: Scope = TRAINING) -> bool:
    lined_up = entries(reference, run, scope)
    return all(isinstance(entry, Pair) and not entry.distance for entry in lined_up)


def cut_off(reference: Run, run: Run, scope: Scope) -> set[Parameter]:
    """The weights that the reference trains, and to which the run never gives a gradient."""
    pairs = [entry for entry in entries(reference, run, scope) if isinstance(entry, Pair)]
    trained = {pair.parameter for pair in pairs if pair.parameter and is_informative(pair)}
    return trained - {pair.parameter for pair in pairs if pair.found[0] != 0}


def compare(
    reference: Run,
    run: Run,
    scope: Scope = TRAINING,
    noise: Noise | None = None,
    epsilon: float | None = None,
) -> Comparison:
    """`epsilon` is the rounding error to allow for, in place of each tensor's own."""
    noise = noise or Noise()

    def allowed(pair: Pair) -> float:
        return tolerance(pair, epsilon) + NOISE_MARGIN * noise.distances.get(pair.key, 0.0)

    lined_up = list(entries(reference, run, scope))
    pairs = [entry for entry in lined_up if isinstance(entry, Pair)]
    # Within an iteration, a gradient comes before the weights that it changes.
    pairs.sort(key=lambda pair: (pair.iteration, pair.aspect != "gradient"))
    inexact = [pair for pair in pairs if pair.distance]

    for pair in inexact:
        if pair.distance > allowed(pair):
            return Comparison(_difference(pair, inexact, allowed))
    for entry in lined_up:
        if isinstance(entry, Divergence):
            return Comparison(_miscount(entry, follows_rounding=bool(inexact)))

    gaps = tuple(entry.text for entry in lined_up if isinstance(entry, Gap))
    usable = [pair for pair in pairs if pair.iteration < noise.unusable_from]
    gradients = tuple(pair for pair in usable if pair.aspect == "gradient")
    return Comparison(None, gaps, gradients, noise.unusable_from)


def _difference(first: Pair, inexact: list[Pair], allowed: Callable[[Pair], float]) -> Difference:
    """`first` is the first of the inexact pairs that differs by more than is allowed."""
    moment = (first.iteration, first.aspect)
    peers = [pair for pair in inexact if (pair.iteration, pair.aspect) == moment]
    return Difference(
        text=f"at step {first.step}, {first.what} {_how(first)}",
        aspect=first.aspect,
        iteration=first.iteration,
        is_jump=any(pair.distance > JUMP * allowed(pair) for pair in peers),
        follows_rounding=inexact[0] is not peers[0],
    )


def _miscount(divergence: Divergence, follows_rounding: bool) -> Difference:
    return Difference(
        text=divergence.text,
        aspect="accounting",
        iteration=math.inf,
        is_jump=True,
        follows_rounding=follows_rounding,
    )


def _how(pair: Pair) -> str:
    if not is_finite(pair.expected):
        return "is finite, which was not expected"
    if not is_finite(pair.found):
        return "is not finite"
    if pair.found[0] == 0:
        return f"is zero or missing, where a norm of {pair.expected[0]:.3g} was expected"
    if pair.expected[0] == 0:
        return f"has norm {pair.found[0]:.3g}, where zero was expected"
    # The distance is estimated from a few projections, so two digits are enough.
    percent = float(f"{100 * pair.distance / abs(pair.expected[0]):.2g}")
    return f"differs by about {percent:g}%"
