"""Puts together what the ranks of one run have of each weight: replicas under DDP, and shards under FSDP."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...probe.comparing.format import Configuration
from ...probe.protocol import Record
from ..comparing.by_value import Group
from ..comparing.tracks import Member, Track, joined, tracks_in
from ..running.runs import Run

Runs = tuple[Run, Run]


def trainers(run: Run) -> dict[str, Record]:
    """The processes that step an optimizer, rank 0 first."""
    names = [name for name, record in run.records.items() if record["steps"]]
    return {name: run.records[name] for name in sorted(names, key=lambda name: (len(name), name))}


def configurations(run: Run) -> list[Configuration]:
    return [record["configuration"] for record in trainers(run).values() if record["configuration"]]


def steps_taken(run: Run) -> int:
    return min((record["steps"][-1]["iteration"] for record in trainers(run).values()), default=0)


class Tracks:
    """Finds the weights that another run of the same program has had."""

    def __init__(self, run: Run) -> None:
        self.by_member: dict[Member, Track] = {}
        self.by_name: defaultdict[tuple[str, str], list[Track]] = defaultdict(list)
        for process, record in trainers(run).items():
            for track in tracks_in(process, record):
                self.by_member[track.members[0]] = track
                self.by_name[process, track.name].append(track)

    def find(self, member: Member, name: str) -> Track | None:
        """A program that keeps its weights in a set numbers them otherwise each time."""
        namesakes = self.by_name[member[0], name]
        return namesakes[0] if len(namesakes) == 1 else self.by_member.get(member)


def weights_of(run: Run) -> list[Track]:
    return [tracks[0] if _are_replicas(tracks) else joined(tracks) for tracks in _across_ranks(run)]


def _across_ranks(run: Run) -> list[list[Track]]:
    by_name: defaultdict[tuple[str, int], list[Track]] = defaultdict(list)
    for process, record in trainers(run).items():
        namesakes: Counter[str] = Counter()
        for track in tracks_in(process, record):
            namesakes[track.name] += 1
            by_name[track.name, namesakes[track.name]].append(track)
    return list(by_name.values())


def _are_replicas(tracks: list[Track]) -> bool:
    first = tracks[0]
    return first.count >= math.prod(first.shape) and all(track.start == first.start for track in tracks)


def strays(groups: Sequence[Group], runs: Runs) -> Iterator[Group]:
    """Rank 0 speaks for its replicas. These are the ones that go their own ways, and have to be compared too."""
    ours, theirs = map(_replicas, runs)
    for group in (group for group in groups if len(group.first) == len(group.second) == 1):
        first, second = group.first[0], group.second[0]
        ones, others = ours.get(first.members, []), theirs.get(second.members, [])
        for rank in range(1, max(len(ones), len(others))):
            one = ones[rank] if rank < len(ones) else first
            other = others[rank] if rank < len(others) else second
            if one.turns != first.turns or other.turns != second.turns:
                yield replace(group, first=(replace(one, name=f"{one.name} on rank {rank}"),), second=(other,))


def _replicas(run: Run) -> dict[tuple[Member, ...], list[Track]]:
    return {tracks[0].members: tracks for tracks in _across_ranks(run) if _are_replicas(tracks)}
