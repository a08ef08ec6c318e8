"""Lines up two runs whose weights, ranks and first steps may all differ."""

from dataclasses import dataclass, replace

from ..comparing.by_value import Group, Pairing, pair
from ..comparing.pairs import distance
from ..comparing.tracks import Track
from .buffers import Buffers, paired_buffers
from .ranks import Runs, steps_taken, strays, weights_of

# The largest weights decide at which step a run is resumed.
DECIDING_WEIGHTS = 3


@dataclass(frozen=True)
class Lineup:
    """It is worked out from the first two runs, and holds for every later run of the same two programs."""

    groups: tuple[Group, ...]
    buffers: tuple[Buffers, ...]
    offsets: tuple[int, int]  # the iteration after which each run has the weights that the other starts with

    @property
    def is_resumed(self) -> bool:
        return any(self.offsets)

    def unbroken_step(self, step: int) -> int:
        """`step` counts from where the runs line up."""
        return max(self.offsets) + step

    def steps_in(self, runs: Runs) -> tuple[int, int]:
        return steps_taken(runs[0]) - self.offsets[0], steps_taken(runs[1]) - self.offsets[1]

    def of_one_side(self, side: int) -> "Lineup":
        """For two runs of the same program."""
        groups = (replace(group, first=group.side(side), second=group.side(side)) for group in self.groups)
        buffers = (each._replace(first=each[side], second=each[side]) for each in self.buffers)
        return Lineup(tuple(groups), tuple(buffers), (self.offsets[side], self.offsets[side]))


def line_up(runs: Runs) -> Lineup | Pairing:
    """Where some weights have no counterpart, the result is the pairing that names them."""
    first, second = map(weights_of, runs)
    at_start = _of_trained(pair(first, second))
    # At a small learning rate, the weights of a later step may pass for those of the start. So the nearest go first.
    for offsets in ((_nearest(first, second), 0), (0, _nearest(second, first))):
        if any(offsets) and (pairing := _of_trained(pair(first, second, offsets))).is_whole:
            return _lineup(pairing, offsets, runs)
    return _lineup(at_start, (0, 0), runs) if at_start.is_whole else at_start


def _lineup(pairing: Pairing, offsets: tuple[int, int], runs: Runs) -> Lineup:
    groups = (*pairing.groups, *strays(pairing.groups, runs))
    return Lineup(groups, tuple(paired_buffers(runs, offsets)), offsets)


def _of_trained(pairing: Pairing) -> Pairing:
    """A weight that never trains needs no counterpart."""
    first = [track for track in pairing.first if track.trains]
    second = [track for track in pairing.second if track.trains]
    return Pairing(first, second, pairing.groups)


def _nearest(unbroken: list[Track], resumed: list[Track]) -> int:
    """The iteration after which the one run is nearest to the other's start."""
    trained = [track for track in resumed if track.trains]
    sought = sorted(trained, key=lambda track: -track.count)[:DECIDING_WEIGHTS]
    alike = [[track for track in unbroken if track.counts == each.counts] for each in sought]

    def apart(iteration: int) -> float:
        total = 0.0
        for each, tracks in zip(sought, alike, strict=True):
            values = (track.value_after(iteration).ordered for track in tracks)
            total += min((distance(value, each.start.ordered) for value in values), default=0)
        return total

    iterations = {iteration for tracks in alike for track in tracks for iteration in track.turns}
    nearest = min(sorted(iterations), key=apart, default=0)
    # Rounding alone may make the next step seem a little nearer than the start.
    return nearest if apart(nearest) < apart(0) / 2 else 0
