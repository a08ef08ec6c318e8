"""Lists what to compare at each step of two runs that are lined up: the gradients, the updates and the buffers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, cast

from ...probe.protocol import Sketch
from ..comparing.by_value import Group
from ..comparing.pairs import Pair, distance, is_finite, largest_norm, value_pair
from ..comparing.tracks import Settings, Track, joined
from .buffers import States, states_of
from .lineup import Lineup
from .ranks import Runs, Tracks

Stage = Literal["gradient", "update", "state"]
LEARNING_RATE = "learning rate"
SAME_SETTING = 1e-6  # relatively


@dataclass(frozen=True)
class Moment:
    """All that is compared at one stage of one step. Steps count from where the runs line up."""

    step: int
    stage: Stage
    pairs: tuple[Pair, ...]

    @property
    def when(self) -> tuple[int, Stage]:
        return self.step, self.stage

    @cached_property
    def distance(self) -> float:
        return math.hypot(*(each.distance for each in self.pairs))

    @cached_property
    def norm(self) -> float:
        return math.hypot(*map(norm_of, self.pairs))

    @property
    def size(self) -> float:
        """The relative difference of all the weights together."""
        return share(self.distance, self.norm)


def norm_of(pair: Pair) -> float:
    """That of the second run counts where the first has nothing."""
    return largest_norm([pair.expected]) or largest_norm([pair.found])


def index_of(pair: Pair) -> int:
    """Among the lineup's groups, or among its buffers."""
    return cast(int, pair.key)


def share(part: float, whole: float) -> float:
    if whole:
        return part / whole
    return math.inf if part else 0.0


class _Side(NamedTuple):
    """A group as one weight, in one run."""

    group: Group
    track: Track
    offset: int

    def is_stepped(self, step: int) -> bool:
        return self.offset + step in self.track.turns

    def gradient(self, step: int) -> Sketch:
        return self.group.sketch(self.track.gradient_at(self.offset + step))

    def value(self, step: int) -> Sketch:
        return self.group.sketch(self.track.value_after(self.offset + step))

    def update(self, step: int) -> Sketch:
        before, after = self.value(step - 1), self.value(step)
        if not is_finite(after):
            return after
        projections = [new - old for old, new in zip(before[1:], after[1:], strict=True)]
        return [math.hypot(*projections), *projections]

    def settings(self, step: int) -> Settings:
        return self.track.turns[self.offset + step].settings if self.is_stepped(step) else {}


def _sides(lineup: Lineup, runs: Runs) -> Iterator[tuple[_Side, _Side]]:
    ours, theirs = map(Tracks, runs)
    for group in lineup.groups:
        first = _Side(group, _whole(group.first, ours), lineup.offsets[0])
        yield first, _Side(group, _whole(group.second, theirs), lineup.offsets[1])


def _whole(parts: Sequence[Track], tracks: Tracks) -> Track:
    """A run that was stopped early may not have met them all."""
    found = (tracks.find(member, part.name) or replace(part, turns={}) for part in parts for member in part.members)
    return joined(list(found))


def moments_of(lineup: Lineup, runs: Runs, most_steps: int) -> list[Moment]:
    sides = list(enumerate(_sides(lineup, runs)))
    states = states_of(runs[0]), states_of(runs[1])
    moments = []
    for step in range(1, min(most_steps, *lineup.steps_in(runs)) + 1):
        stepped = [
            (index, one, other) for index, (one, other) in sides if one.is_stepped(step) or other.is_stepped(step)
        ]
        gradients = [_gradients(*each, step) for each in stepped]
        scale = largest_norm([each.expected for each in gradients])
        moments += [
            Moment(step, "gradient", tuple(replace(each, scale=scale) for each in gradients)),
            Moment(step, "update", tuple(_updates(*each, step) for each in stepped)),
            Moment(step, "state", tuple(_buffers(lineup, states, step))),
        ]
    return [moment for moment in moments if moment.pairs]


def _gradients(index: int, one: _Side, other: _Side, step: int) -> Pair:
    expected, found = one.gradient(step), other.gradient(step)
    ours, theirs = one.settings(step).get(LEARNING_RATE), other.settings(step).get(LEARNING_RATE)
    if ours and theirs and ours != theirs:
        # A sum in place of a mean is the same training, if the learning rate makes up for it.
        made_up = [number * theirs / ours for number in found]
        found = min(found, made_up, key=lambda each: distance(expected, each))
    epsilon = max(one.track.epsilon, other.track.epsilon)
    return Pair(index, step, step, one.group.name, expected, found, epsilon, aspect="gradient")


def _updates(index: int, one: _Side, other: _Side, step: int) -> Pair:
    """The rounding errors of an update are those of the weight."""
    epsilon = max(one.track.epsilon, other.track.epsilon)
    scale = largest_norm([one.value(step)])
    return Pair(index, step, step, one.group.name, one.update(step), other.update(step), epsilon, scale)


def _buffers(lineup: Lineup, states: tuple[States, States], step: int) -> Iterator[Pair]:
    ours, theirs = (each.get(offset + step, {}) for each, offset in zip(states, lineup.offsets, strict=True))
    for index, each in enumerate(lineup.buffers):
        if each.first in ours and each.second in theirs:
            yield value_pair(ours[each.first], theirs[each.second], index, step, step, each.name)


def apart_at_start(lineup: Lineup, runs: Runs) -> float:
    """The relative difference of all the weights together."""
    values = [(one.value(0), other.value(0)) for one, other in _sides(lineup, runs)]
    return share(math.hypot(*(distance(*each) for each in values)), math.hypot(*(ours[0] for ours, _ in values)))


def settings_apart(lineup: Lineup, runs: Runs, steps: Iterable[int]) -> dict[str, tuple[float, float]]:
    """The optimizers' settings that differ for some weight at these steps, each with its first two values."""
    found: dict[str, tuple[float, float]] = {}
    sides = list(_sides(lineup, runs))
    for step in steps:
        for one, other in sides:
            ours, theirs = one.settings(step), other.settings(step)
            for name in ours:
                if name in theirs and not math.isclose(ours[name], theirs[name], rel_tol=SAME_SETTING):
                    found.setdefault(name, (ours[name], theirs[name]))
    return found
