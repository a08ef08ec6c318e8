"""Lines up two runs whose weights, ranks and first steps may all differ, and lists what to compare at each step."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

from ...probe.protocol import Record, Sketch, Tensor
from ..comparing.by_value import Group, Pairing, pair
from ..comparing.pairs import ZERO, Pair, distance, is_finite, largest_norm, take_counterpart, value_pair
from ..comparing.tracks import Member, Settings, Track, joined, tracks_in
from ..running.runs import Run

Stage = Literal["gradient", "update", "state"]
Runs = tuple[Run, Run]
LEARNING_RATE = "learning rate"
MOST_IN_A_NAME = 3


@dataclass(frozen=True)
class Moment:
    """All that is compared at one stage of one step. Steps count from where the runs line up."""

    step: int
    stage: Stage
    pairs: tuple[Pair, ...]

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
    """Among the groups, for a gradient or an update."""
    return cast(tuple[str, int], pair.key)[1]


def share(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


@dataclass(frozen=True)
class Lineup:
    """It is worked out from the first two runs, and holds for every later run of the same two programs."""

    groups: tuple[Group, ...]
    offsets: tuple[int, int]  # the iteration after which each run has the weights that the other starts with

    def of_one_side(self, side: int) -> "Lineup":
        """For two runs of the same program."""
        parts = [(group.first, group.second)[side] for group in self.groups]
        groups = (replace(group, first=own, second=own) for group, own in zip(self.groups, parts, strict=True))
        return Lineup(tuple(groups), (self.offsets[side],) * 2)

    def steps_in(self, runs: Runs) -> tuple[int, int]:
        first, second = (_steps_taken(run) - offset for run, offset in zip(runs, self.offsets, strict=True))
        return first, second

    def wholes(self, runs: Runs) -> list[tuple[Track, Track]]:
        """Each group as one weight, in these runs."""
        ours, theirs = map(_tracks, runs)
        return [(_whole(group.first, ours), _whole(group.second, theirs)) for group in self.groups]

    def moments(self, runs: Runs, most_steps: int) -> list[Moment]:
        wholes = self.wholes(runs)
        states = _States(runs, self.offsets)
        moments = []
        for step in range(1, min(most_steps, *self.steps_in(runs)) + 1):
            at = (self.offsets[0] + step, self.offsets[1] + step)
            stepped = [index for index, (one, other) in enumerate(wholes) if at[0] in one.turns or at[1] in other.turns]
            gradients = [_gradient_pair(self.groups[index], index, step, wholes[index], at) for index in stepped]
            scale = largest_norm([each.expected for each in gradients])
            updates = [_update_pair(self.groups[index], index, step, wholes[index], at) for index in stepped]
            moments += [
                Moment(step, "gradient", tuple(replace(each, scale=scale) for each in gradients)),
                Moment(step, "update", tuple(updates)),
                Moment(step, "state", tuple(states.pairs(step))),
            ]
        return [moment for moment in moments if moment.pairs]

    def settings_apart(self, runs: Runs, steps: Sequence[int]) -> dict[str, tuple[float, float]]:
        """The optimizers' settings that differ for some weight at these steps, each with its first two values."""
        found: dict[str, tuple[float, float]] = {}
        wholes = self.wholes(runs)
        for step in steps:
            for tracks in wholes:
                ours, theirs = _settings(tracks, (self.offsets[0] + step, self.offsets[1] + step))
                for name in ours:
                    if name in theirs and not math.isclose(ours[name], theirs[name], rel_tol=1e-6):
                        found.setdefault(name, (ours[name], theirs[name]))
        return found


def line_up(runs: Runs) -> Lineup | Pairing:
    """Where some weights have no counterpart, the result is the pairing that names them."""
    first, second = map(_weights, runs)
    at_start = _of_trained(pair(first, second))
    resumed = [(offset, 0) for offset in _nearest(first, second)] + [(0, offset) for offset in _nearest(second, first)]
    # At a small learning rate, the weights of a later step may pass for those of the start, but are not as near.
    for offsets in [*resumed, (0, 0)]:
        pairing = at_start if offsets == (0, 0) else _of_trained(pair(first, second, offsets))
        if pairing.is_whole and pairing.groups:
            return Lineup(_with_strays(pairing.groups, runs), offsets)
    return at_start


def _of_trained(pairing: Pairing) -> Pairing:
    """A weight that never trains needs no counterpart."""
    first, second = ([track for track in tracks if track.trains] for tracks in (pairing.first, pairing.second))
    return Pairing(first, second, pairing.groups)


def _nearest(unbroken: list[Track], resumed: list[Track]) -> list[int]:
    """The iteration after which the one run is nearest to the other's start, unless that is its own start."""
    trained = [track for track in resumed if track.trains]
    if not trained:
        return []
    # The largest weights decide, for the sake of speed.
    sought = sorted(trained, key=lambda track: -track.count)[:MOST_IN_A_NAME]
    alike = [[track for track in unbroken if track.counts == each.counts] for each in sought]

    def apart(iteration: int) -> float:
        return sum(
            min((distance(track.value_after(iteration).ordered, each.start.ordered) for track in tracks), default=0)
            for each, tracks in zip(sought, alike, strict=True)
        )

    iterations = sorted({0, *(iteration for tracks in alike for track in tracks for iteration in track.turns)})
    nearest = min(iterations, key=apart)
    # Rounding alone may make the next step seem a little nearer.
    return [nearest] if apart(nearest) < apart(0) / 2 else []


def trainers(run: Run) -> dict[str, Record]:
    """The processes that step an optimizer, rank 0 first."""
    names = sorted(
        (name for name, record in run.records.items() if record["steps"]), key=lambda name: (len(name), name)
    )
    return {name: run.records[name] for name in names}


def _steps_taken(run: Run) -> int:
    return min((record["steps"][-1]["iteration"] for record in trainers(run).values()), default=0)


def _tracks(run: Run) -> dict[Member, Track]:
    return {track.members[0]: track for name, record in trainers(run).items() for track in tracks_in(name, record)}


def _whole(parts: Sequence[Track], tracks: dict[Member, Track]) -> Track:
    """A run that was stopped early may not have met them all."""
    return joined([tracks.get(member) or replace(part, turns={}) for part in parts for member in part.members])


def _across_ranks(run: Run) -> list[list[Track]]:
    """What each rank has of each weight."""
    by_name: defaultdict[tuple[str, int], list[Track]] = defaultdict(list)
    for process, record in trainers(run).items():
        namesakes: defaultdict[str, int] = defaultdict(int)
        for track in tracks_in(process, record):
            namesakes[track.name] += 1
            by_name[track.name, namesakes[track.name]].append(track)
    return list(by_name.values())


def _are_replicas(tracks: list[Track]) -> bool:
    first = tracks[0]
    return first.count >= math.prod(first.shape) and all(track.start == first.start for track in tracks)


def _weights(run: Run) -> list[Track]:
    return [tracks[0] if _are_replicas(tracks) else joined(tracks) for tracks in _across_ranks(run)]


def _with_strays(groups: list[Group], runs: Runs) -> tuple[Group, ...]:
    """Rank 0 speaks for its replicas, unless they go their own ways."""
    ours, theirs = (
        {tracks[0].members: tracks[1:] for tracks in _across_ranks(run) if _are_replicas(tracks)} for run in runs
    )
    strays = []
    for group in (group for group in groups if len(group.first) == len(group.second) == 1):
        ones, others = ours.get(group.first[0].members, []), theirs.get(group.second[0].members, [])
        for index in range(max(len(ones), len(others))):
            one = ones[index] if index < len(ones) else group.first[0]
            other = others[index] if index < len(others) else group.second[0]
            if one.turns != group.first[0].turns or other.turns != group.second[0].turns:
                named = replace(one, name=f"{one.name} on rank {index + 1}")
                strays.append(replace(group, first=(named,), second=(other,)))
    return (*groups, *strays)


def name_of(group: Group) -> str:
    """By the run that has it in one piece, if one does."""
    tracks = min(group.first, group.second, key=len)
    more = f" and {len(tracks) - MOST_IN_A_NAME} others" if len(tracks) > MOST_IN_A_NAME else ""
    return " + ".join(track.name for track in tracks[:MOST_IN_A_NAME]) + more


def _settings(tracks: tuple[Track, Track], at: tuple[int, int]) -> tuple[Settings, Settings]:
    ours, theirs = (
        each.turns[when].settings if when in each.turns else {} for each, when in zip(tracks, at, strict=True)
    )
    return ours, theirs


def _gradient_pair(group: Group, index: int, step: int, tracks: tuple[Track, Track], at: tuple[int, int]) -> Pair:
    expected, found = (group.sketch(track.gradient_at(when)) for track, when in zip(tracks, at, strict=True))
    ours, theirs = (settings.get(LEARNING_RATE) for settings in _settings(tracks, at))
    if ours and theirs and ours != theirs:
        # A sum in place of a mean is the same training, if the learning rate makes up for it.
        made_up = [number * theirs / ours for number in found]
        found = min(found, made_up, key=lambda each: distance(expected, each))
    epsilon = max(track.epsilon for track in tracks)
    return Pair(("gradient", index), at[0], step, name_of(group), expected, found, epsilon, aspect="gradient")


def _update_pair(group: Group, index: int, step: int, tracks: tuple[Track, Track], at: tuple[int, int]) -> Pair:
    """The rounding errors of an update are those of the weight."""
    expected, found = (
        _change(group.sketch(track.value_after(when - 1)), group.sketch(track.value_after(when)))
        for track, when in zip(tracks, at, strict=True)
    )
    scale = largest_norm([tracks[0].value_after(at[0]).ordered])
    epsilon = max(track.epsilon for track in tracks)
    return Pair(("update", index), at[0], step, name_of(group), expected, found, epsilon, scale)


def _change(before: Sketch, after: Sketch) -> Sketch:
    if not is_finite(after):
        return after
    projections = [new - old for old, new in zip(before[1:], after[1:], strict=True)]
    return [math.hypot(*projections), *projections]


class _States:
    """Buffers, and weights outside the optimizers, as far as training changes them. Counters are left out."""

    def __init__(self, runs: Runs, offsets: tuple[int, int]) -> None:
        self.offsets = offsets
        self.ours, self.theirs = map(self._by_iteration, runs)
        self.changing = self._changing(self.ours), self._changing(self.theirs)
        self.counterparts: dict[str, str | None] = {}

    @staticmethod
    def _by_iteration(run: Run) -> dict[int, dict[str, Tensor]]:
        # DistributedDataParallel overwrites the buffers of the other ranks.
        steps = next((record["steps"] for record in trainers(run).values()), [])
        return {step["iteration"]: {each["name"]: each for each in step["state"]} for step in steps}

    @staticmethod
    def _changing(states: dict[int, dict[str, Tensor]]) -> set[str]:
        values: defaultdict[str, set[float]] = defaultdict(set)
        for tensor in (tensor for state in states.values() for tensor in state.values()):
            norm, projection, *_ = tensor["value"] or ZERO
            is_counter = math.prod(tensor["shape"]) == 1 and norm.is_integer()
            values[tensor["name"]].add(0.0 if is_counter else projection)
        return {name for name, seen in values.items() if len(seen) > 1}

    def pairs(self, step: int) -> Iterator[Pair]:
        ours, theirs = self.ours.get(self.offsets[0] + step, {}), self.theirs.get(self.offsets[1] + step, {})
        unpaired = list(theirs.values())
        for name, tensor in ours.items():
            if step == 1:
                namesake = theirs[name] if ours.keys() == theirs.keys() else None
                counterpart = namesake or (take_counterpart(tensor, unpaired) if name in self.changing[0] else None)
                self.counterparts[name] = counterpart and counterpart["name"]
            other = theirs.get(self.counterparts.get(name) or "")
            if (
                other
                and other["shape"] == tensor["shape"]
                and (name in self.changing[0] or other["name"] in self.changing[1])
            ):
                yield value_pair(tensor, other, ("state", name), step, step, name)
