"""The two configurations, run in one way, and how far apart they may be by rounding alone."""

import math
import statistics
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...probe.protocol import Jitter
from ...probe.vocabulary import Intervention
from ..comparing.compare import tolerance
from ..comparing.pairs import FLOAT32, NOISE_MARGIN, Pair
from ..running.experiments import Experiment, anticipating
from ..running.runs import Horizon, Run
from .lineup import Lineup
from .moments import Moment, apart_at_start, index_of, moments_of, norm_of, share
from .ranks import Runs, configurations

# In rounding errors of float32. Another order of summation is worth a few.
JITTER = 4
# In half precision all the weights are judged together, and the noise of that is steady.
HALF_MARGIN = 6
# A weight's noise at a step is the largest from this many steps before it, up to the next.
MEMORY = 3
# These are judged first, and closely.
EARLY_STEPS = 8


def coarsest(run: Run) -> float:
    """The largest rounding error of its half-precision or TF32 arithmetic, or 0."""
    return max((each["coarsest"] for each in configurations(run)), default=0.0)


def jitter_size(*runs: Run) -> float:
    """Rounding moves a number by up to half its epsilon."""
    return max(JITTER * FLOAT32, *(coarsest(run) / 2 for run in runs))


def likely_noise_run(first: Experiment, steps: int) -> Experiment:
    """The one that `Sides` asks for in most cases, so that it can go beside the second configuration's run."""
    horizon = Horizon(min(steps, EARLY_STEPS, first.run.iterations))
    return first.varied(horizon=horizon, jitter=Jitter(jitter_size(first.run)))


@dataclass(frozen=True)
class Noise:
    """How far one side moves when its weights start a rounding error away."""

    moments: Mapping[tuple[int, str], Moment]  # by step and stage

    def _around(self, moment: Moment) -> list[Moment]:
        keys = ((step, moment.stage) for step in range(moment.step - MEMORY, moment.step + 2))
        # An infinite allowance would excuse anything.
        return [self.moments[key] for key in keys if key in self.moments and self.moments[key].distance < math.inf]

    def size(self, moment: Moment) -> float:
        """Of all the weights together, relatively."""
        own = self.moments.get(moment.when)
        return own.size if own else 0.0

    def of_whole(self, moment: Moment) -> float:
        return max((each.distance for each in self._around(moment)), default=0.0)

    def of_pairs(self, moment: Moment) -> dict[Hashable, float]:
        """One measurement can be far too low, so none counts as less noisy than the typical weight."""
        largest: dict[Hashable, float] = {}
        for pair in (pair for each in self._around(moment) for pair in each.pairs):
            largest[pair.key] = max(largest.get(pair.key, 0.0), pair.distance)
        shares = [largest.get(pair.key, 0.0) / norm_of(pair) for pair in moment.pairs if norm_of(pair)]
        typical = statistics.median_low(shares or [0.0])
        return {pair.key: max(largest.get(pair.key, 0.0), typical * norm_of(pair)) for pair in moment.pairs}


NO_NOISE = Noise({})


@dataclass(frozen=True)
class Excess:
    """A moment at which the two differ by more than rounding."""

    moment: Moment
    pairs: tuple[Pair, ...]  # those that do
    noise: float  # relative, of all the weights together

    @property
    def step(self) -> int:
        return self.moment.step

    @property
    def size(self) -> float:
        """Of those weights together."""
        return Moment(self.step, self.moment.stage, self.pairs).size


@dataclass(frozen=True)
class Sides:
    experiments: tuple[Experiment, Experiment]
    lineup: Lineup
    steps: int  # to compare
    rounding: float  # the least jitter
    quiet: int  # the side whose noise is measured
    is_half: bool = False  # whether either computes in less than float32

    @staticmethod
    def of(experiments: tuple[Experiment, Experiment], lineup: Lineup, steps: int) -> "Sides":
        runs = experiments[0].run, experiments[1].run
        # Where a run loses precision, it may lose the jitter too. A resumed run is the shorter, and so is one rank.
        quiet = min((0, 1), key=lambda side: (coarsest(runs[side]), lineup.offsets[side], len(runs[side].records)))
        steps = min(steps, *lineup.steps_in(runs))
        return Sides(experiments, lineup, steps, jitter_size(*runs), quiet, is_half=any(map(coarsest, runs)))

    @cached_property
    def runs(self) -> Runs:
        first, second = self.experiments
        with anticipating(second):
            return first.run, second.run

    @property
    def is_widened(self) -> bool:
        return "float64" in self.experiments[0].setup.interventions

    @property
    def is_compiled(self) -> bool:
        return any(run.compiled for run in self.runs)

    @property
    def is_complete(self) -> bool:
        return min(self.lineup.steps_in(self.runs)) >= self.steps

    @cached_property
    def moments(self) -> list[Moment]:
        return moments_of(self.lineup, self.runs, self.steps)

    def up_to(self, step: int) -> "Sides":
        """The same runs. Any that are made from them stop there."""
        return replace(self, steps=min(step, self.steps))

    def _varied(self, side: int, *more: Intervention, **changes: Any) -> Experiment:
        horizon = Horizon(self.lineup.offsets[side] + self.steps)
        return self.experiments[side].varied(*more, horizon=horizon, **changes)

    def _jittered(self, side: int) -> Experiment:
        """Weights that one run has read from a checkpoint may be a rounding error away, also in float64."""
        size = max(self.rounding, apart_at_start(self.lineup, self.runs))
        return self._varied(side, jitter=Jitter(size, self.lineup.offsets[side]))

    def jittered(self) -> "Sides":
        """Both get the same jitter, so a real difference stays, and one that came of chance does not."""
        return replace(self, experiments=(self._jittered(0), self._jittered(1)))

    def followed(self, *more: Intervention, traced: Moment | None = None) -> "Sides":
        """Eagerly, operation by operation."""
        experiments = []
        for side in (0, 1):
            experiment = self._varied(side, "bare", *more, traced=traced and self._step_of(traced, side))
            program = replace(experiment.program, without=experiment.program.without | {"compile"})
            experiment.runner.expect_alike(program, experiment.program)
            experiments.append(replace(experiment, program=program))
        return replace(self, experiments=(experiments[0], experiments[1]))

    def widened(self, traced: Moment | None = None) -> "Sides":
        return replace(self.followed("float64", traced=traced), rounding=0.0, is_half=False)

    def _step_of(self, moment: Moment, side: int) -> tuple[int, int]:
        """The iteration, and the optimizer of the weight that differs most."""
        iteration = self.lineup.offsets[side] + moment.step
        worst = max(moment.pairs, key=lambda pair: pair.distance)
        group = self.lineup.groups[0 if moment.stage == "state" else index_of(worst)]
        turn = group.side(side)[0].turns.get(iteration)
        return iteration, turn.optimizer if turn else 0

    @cached_property
    def noise(self) -> Noise:
        runs = self.experiments[self.quiet].run, self._jittered(self.quiet).run
        moments = moments_of(self.lineup.of_one_side(self.quiet), runs, self.steps)
        return Noise({moment.when: moment for moment in moments})

    @cached_property
    def is_within_tolerance(self) -> bool:
        """If so, there is no need to measure the noise."""
        return not any(_beyond(moment, NO_NOISE) for moment in self.moments)

    @cached_property
    def excess(self) -> Excess | None:
        return None if self.is_within_tolerance else self.excess_over(self.noise)

    def excess_over(self, noise: Noise) -> Excess | None:
        is_identical = True  # so far
        for moment in self.moments:
            if is_identical and moment.stage == "update":
                # The optimizers have got the very same numbers, so no noise has had a way in.
                pairs = tuple(
                    pair for pair in moment.pairs if pair.distance > tolerance(pair, max(pair.epsilon, FLOAT32))
                )
            else:
                pairs = _beyond_in_half(moment, noise) if self.is_half else _beyond(moment, noise)
            if pairs:
                return Excess(moment, pairs, noise.size(moment))
            is_identical = is_identical and not moment.distance
        return None


def _beyond(moment: Moment, noise: Noise) -> tuple[Pair, ...]:
    """A run in float64 is held to float32's tolerance too, since parts of a program, such as numpy's, stay in that."""
    noises = noise.of_pairs(moment)
    return tuple(
        pair for pair in moment.pairs if pair.distance > tolerance(pair, FLOAT32) + NOISE_MARGIN * noises[pair.key]
    )


def _beyond_in_half(moment: Moment, noise: Noise) -> tuple[Pair, ...]:
    """A gradient whose terms cancel may be all rounding, which no jitter shows. So the whole has to differ first."""
    stored = math.hypot(*(pair.epsilon * (pair.scale or norm_of(pair)) for pair in moment.pairs))
    # Weights in half precision round each update. They must not round half of it away.
    allowed = HALF_MARGIN * noise.of_whole(moment) + min(stored, moment.norm / 2)
    if moment.distance <= allowed:
        return ()
    return tuple(pair for pair in moment.pairs if pair.distance > share(allowed, moment.norm) * norm_of(pair))
