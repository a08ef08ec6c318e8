"""Follows each weight through a run that was recorded by value, and adds up weights that are parts of one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...probe.protocol import Record, Sketch, Step
from .pairs import ZERO

# A process, and the number that it has given to a weight.
Member = tuple[str, int]
Settings = Mapping[str, float]


class Sketches(NamedTuple):
    ordered: Sketch = ZERO
    unordered: Sketch = ZERO  # see `probe/comparing/weights.py`


class Turn(NamedTuple):
    """A weight in one iteration."""

    gradient: Sketches
    value: Sketches  # after the step
    optimizer: int
    settings: Settings  # those of its group


@dataclass(frozen=True, eq=False)
class Track:
    members: tuple[Member, ...]
    name: str
    shape: tuple[int, ...]
    counts: tuple[int, ...]  # of each member's elements
    is_constant: bool  # at the start
    checksum: int
    epsilon: float
    start: Sketches
    turns: Mapping[int, Turn]  # by iteration, in order

    @property
    def count(self) -> int:
        return sum(self.counts)

    def value_after(self, iteration: int) -> Sketches:
        if iteration in self.turns:
            return self.turns[iteration].value
        earlier = [each for each in self.turns if each < iteration]
        return self.turns[earlier[-1]].value if earlier else self.start

    def gradient_at(self, iteration: int) -> Sketches:
        return self.turns[iteration].gradient if iteration in self.turns else Sketches()

    @property
    def trains(self) -> bool:
        return any(turn.gradient.ordered[0] or turn.value != self.start for turn in self.turns.values())


def tracks_in(process: str, record: Record) -> list[Track]:
    """In the order of their numbers."""
    sights = record["configuration"]["weights"] if record["configuration"] else []
    turns: list[dict[int, Turn]] = [{} for _ in sights]
    epsilons = [0.0] * len(sights)
    settings: dict[int, dict[str, float]] = {}
    for step in record["steps"]:
        # A recorded step holds only the settings that changed.
        settings.setdefault(step["optimizer"], {}).update(step["settings"])
        by_group = _by_group(settings[step["optimizer"]], step)
        for weight, by_value in zip(step["parameters"], step["by_value"], strict=False):
            gradient = _sketches(weight["grad"], by_value["grad"])
            value = _sketches(weight["value"], by_value["value"])
            turn = Turn(gradient, value, step["optimizer"], by_group[by_value["group"]])
            # An optimizer that wraps another steps the same weights again.
            first = turns[by_value["number"]].get(step["iteration"], turn)
            turns[by_value["number"]][step["iteration"]] = first._replace(value=value)
            epsilons[by_value["number"]] = weight["epsilon"]
    return [
        Track(
            members=((process, number),),
            name=sight["name"],
            shape=tuple(sight["shape"]),
            counts=(sight["count"],),
            is_constant=sight["is_constant"],
            checksum=sight["checksum"],
            epsilon=epsilons[number],
            start=_sketches(sight["value"], sight["unordered"]),
            turns=turns[number],
        )
        for number, sight in enumerate(sights)
    ]


def _sketches(ordered: Sketch | None, unordered: Sketch | None) -> Sketches:
    ordered = ordered or ZERO
    return Sketches(ordered, [ordered[0], *(unordered or ZERO)[1:]])


def _by_group(settings: Settings, step: Step) -> dict[int, Settings]:
    """The probe names a setting as in "learning rate of group 2", and leaves out the number of the first group."""
    groups: dict[int, dict[str, float]] = {by_value["group"]: {} for by_value in step["by_value"]}
    for name, value in settings.items():
        plain, _, number = name.partition(" of group ")
        groups.setdefault(int(number or 1) - 1, {})[plain] = value
    return {**groups}


def joined(tracks: Sequence[Track]) -> Track:
    """As one weight: the shards of one, or the parts of a fused one."""
    first = tracks[0]
    if len(tracks) == 1:
        return first
    turns = {}
    for iteration in sorted({iteration for track in tracks for iteration in track.turns}):
        turn = next(track.turns[iteration] for track in tracks if iteration in track.turns)
        gradient = added([track.gradient_at(iteration) for track in tracks])
        value = added([track.value_after(iteration) for track in tracks])
        turns[iteration] = turn._replace(gradient=gradient, value=value)
    return replace(
        first,
        members=tuple(member for track in tracks for member in track.members),
        counts=tuple(count for track in tracks for count in track.counts),
        is_constant=all(track.is_constant for track in tracks),
        checksum=sum(track.checksum for track in tracks) % 2**64,
        epsilon=max(track.epsilon for track in tracks),
        start=added([track.start for track in tracks]),
        turns=turns,
    )


def added(parts: Sequence[Sketches]) -> Sketches:
    if len(parts) == 1:
        return parts[0]

    def total(sketches: Sequence[Sketch]) -> Sketch:
        norms, *projections = zip(*sketches, strict=True)
        return [math.hypot(*norms), *map(sum, projections)]

    return Sketches(total([part.ordered for part in parts]), total([part.unordered for part in parts]))
