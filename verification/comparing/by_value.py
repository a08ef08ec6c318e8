"""Pairs the weights of two runs by the values that they start with, whatever their names, order and layout."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...probe.protocol import Record, Sketch, Step, Tensor
from .pairs import OPTIMIZER_STATE, SAME_VALUE, distance
from .tracks import Sketches, Track, added, joined, tracks_in

# Weights that start equal, as biases do, are told apart by their gradients in so many iterations.
TELLING_ITERATIONS = 4
MOST_IN_A_NAME = 3
# The parts of a fused weight follow each other among the weights that agree in one of these.
KINDS: tuple[Callable[[Track], Hashable], ...] = (lambda each: each.shape, lambda each: len(each.shape), lambda _: None)


@dataclass(frozen=True)
class Group:
    """Weights of the first run that hold the same values as weights of the second."""

    first: tuple[Track, ...]
    second: tuple[Track, ...]
    is_ordered: bool  # whether each element lies at the same position in both

    def side(self, side: int) -> tuple[Track, ...]:
        return (self.first, self.second)[side]

    @cached_property
    def name(self) -> str:
        """By the run that has it in one piece, if one does."""
        tracks = min(self.first, self.second, key=len)
        more = f" and {len(tracks) - MOST_IN_A_NAME} others" if len(tracks) > MOST_IN_A_NAME else ""
        return " + ".join(track.name for track in tracks[:MOST_IN_A_NAME]) + more

    def sketch(self, sketches: Sketches) -> Sketch:
        if self.is_ordered:
            return sketches.ordered
        norm, *projections = sketches.unordered
        # Where all the elements share a bucket, the projections are their sum, which is not on the scale of the norm.
        shared = sum(track.count for track in self.first) if all(track.is_constant for track in self.first) else 1
        return [norm, *(each / math.sqrt(shared or 1) for each in projections)]


@dataclass
class Pairing:
    # Those that have no counterpart.
    first: list[Track]
    second: list[Track]
    groups: list[Group] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        return not self.first and not self.second

    def take(self, first: Sequence[Track], second: Sequence[Track], is_ordered: bool = False) -> None:
        self.groups.append(Group(tuple(first), tuple(second), is_ordered))
        for track in first:
            self.first.remove(track)
        for track in second:
            self.second.remove(track)


def pair(first: Sequence[Track], second: Sequence[Track], offsets: tuple[int, int] = (0, 0)) -> Pairing:
    """`offsets` has the iteration after which each run is at the start."""
    pairing = Pairing(list(first), list(second))
    _pair_singly(pairing, offsets)
    singles = len(pairing.groups)
    if offsets == (0, 0):
        _pair_with_parts(pairing)
    if len(pairing.groups) > singles:
        # Where the layout has changed, a weight that starts at zero may be transposed too, and nothing shows that.
        pairing.groups = [
            replace(each, is_ordered=False) if each.first[0].is_constant else each for each in pairing.groups
        ]
    positions = {track: position for position, track in enumerate(first)}
    pairing.groups.sort(key=lambda group: positions[group.first[0]])
    return pairing


def _pair_singly(pairing: Pairing, offsets: tuple[int, int]) -> None:
    def apart(one: Track, other: Track) -> float:
        """Infinite unless they start the same but for rounding."""
        ours, theirs = one.value_after(offsets[0]).ordered, other.value_after(offsets[1]).ordered
        is_same = distance(ours, theirs) <= max(SAME_VALUE, one.epsilon, other.epsilon) * ours[0]
        return distance(ours, theirs) if is_same and _layout(one) == _layout(other) else math.inf

    if [each.name for each in pairing.first] == [each.name for each in pairing.second]:
        for one, other in list(zip(pairing.first, pairing.second, strict=True)):
            if apart(one, other) < math.inf:
                pairing.take([one], [other], is_ordered=True)

    by_layout: defaultdict[Hashable, list[Track]] = defaultdict(list)
    for other in pairing.second:
        by_layout[_layout(other)].append(other)
    candidates = [
        ((start, _gradients_apart(one, [other], offsets, is_ordered=True), one.name != other.name), one, other)
        for one in pairing.first
        for other in by_layout[_layout(one)]
        if (start := apart(one, other)) < math.inf
    ]
    taken: set[Track] = set()
    for _, one, other in sorted(candidates, key=lambda candidate: candidate[0]):
        if taken.isdisjoint((one, other)):
            taken.update((one, other))
            pairing.take([one], [other], is_ordered=True)


def _layout(track: Track) -> Hashable:
    return track.shape, track.counts


def _gradients_apart(one: Track, others: Sequence[Track], offsets: tuple[int, int], is_ordered: bool) -> float:
    total = 0.0
    for step in range(1, TELLING_ITERATIONS + 1):
        ours = one.gradient_at(offsets[0] + step)
        theirs = added([other.gradient_at(offsets[1] + step) for other in others])
        total += distance(ours.ordered, theirs.ordered) if is_ordered else distance(ours.unordered, theirs.unordered)
    return total


def _pair_with_parts(pairing: Pairing) -> None:
    """Fused, split, transposed and sharded weights. Those that cannot be told apart make one group."""
    for whole in sorted([*pairing.first, *pairing.second], key=lambda track: -track.count):
        if whole in pairing.first and (parts := _parts_of(whole, pairing.second)):
            pairing.take([whole], parts)
        elif whole in pairing.second and (parts := _parts_of(whole, pairing.first)):
            pairing.take(parts, [whole])

    for belongs in (lambda track: track.is_constant, lambda _: True):
        first, second = list(filter(belongs, pairing.first)), list(filter(belongs, pairing.second))
        if first and second and joined(first).checksum == joined(second).checksum:
            pairing.take(first, second)


def _parts_of(whole: Track, others: list[Track]) -> list[Track]:
    if whole.is_constant:
        # Any zeros would do, so only a name can tell.
        others = [other for other in others if other.name == whole.name]
    found = []
    for kind in KINDS:
        alike: defaultdict[Hashable, list[Track]] = defaultdict(list)
        for other in others:
            alike[kind(other)].append(other)
        stretches = (parts for tracks in alike.values() for parts in _stretches(tracks, whole.count))
        found += [parts for parts in stretches if sum(part.checksum for part in parts) % 2**64 == whole.checksum]
    # Layers that are copies of one start equal.
    return min(found, key=lambda parts: _gradients_apart(whole, parts, (0, 0), is_ordered=False), default=[])


def _stretches(tracks: list[Track], count: int) -> Iterator[list[Track]]:
    """Of consecutive weights, with this many elements in all."""
    starts = {0: 0}  # by the count of the elements before it
    total = 0
    for end, track in enumerate(tracks, 1):
        total += track.count
        if total - count in starts:
            yield tracks[starts[total - count] : end]
        starts[total] = end


def in_one_layout(expected: Record, found: Record) -> tuple[Record, Record]:
    """The records of two versions of a program, so that the n-th parameter of a step is the same weight in both."""
    if _starts(expected) == _starts(found):
        return expected, found
    pairing = pair(tracks_in("", expected), tracks_in("", found))
    if not pairing.is_whole or all(map(_is_in_place, pairing.groups)):
        return expected, found

    groups = {number: group for group in pairing.groups for track in group.first for _, number in track.members}
    layouts = {step["optimizer"]: [groups[each["number"]] for each in step["by_value"]] for step in expected["steps"]}
    return _laid_out(expected, layouts, 0), _laid_out(found, layouts, 1)


def _starts(record: Record) -> list[tuple[list[int], int]]:
    weights = record["configuration"]["weights"] if record["configuration"] else []
    return [(weight["shape"], weight["checksum"]) for weight in weights]


def _is_in_place(group: Group) -> bool:
    return group.is_ordered and group.first[0].members == group.second[0].members


def _laid_out(record: Record, layouts: dict[int, list[Group]], side: int) -> Record:
    """Each of the first run's parameters stands for its whole group."""
    wholes = {group: joined(group.side(side)) for groups in layouts.values() for group in groups}

    def tensor(group: Group, iteration: int) -> Tensor:
        whole = wholes[group]
        gradient = whole.gradient_at(iteration)
        return Tensor(
            name=group.name,
            shape=list(group.first[0].shape),
            epsilon=whole.epsilon,
            is_frozen=not whole.trains,
            value=group.sketch(whole.value_after(iteration)),
            grad=None if gradient == Sketches() else group.sketch(gradient),
        )

    steps: list[Step] = []
    for step in record["steps"]:
        groups = layouts.get(step["optimizer"], ())
        steps.append({**step, "parameters": [tensor(group, step["iteration"]) for group in groups]})
    # An optimizer's state goes by the position of its weight. The weights show what it does.
    state = [each for each in record["state"] if not each["name"].startswith(OPTIMIZER_STATE)]
    return {**record, "steps": steps, "state": state}
