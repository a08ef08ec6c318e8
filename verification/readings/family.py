"""What a family of faults tells the judge: the readings of a program that has one of its faults."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ...probe.protocol import Violation
from ...source.text import Sources
from ..running.experiments import Experiment
from .references import Doubt, Reference
from .remedies import Remedy, remedy_by_cures


@dataclass(frozen=True)
class Rival:
    """A reading that only a rewritten program can follow."""

    name: str
    variants: Iterable[tuple[str, Sources]]  # the title of each way to write it, and its result
    doubt: Doubt  # what speaks against it
    # What it holds against the readings of the unchanged program, once it proves possible.
    threat: Doubt | None = None
    threatened: tuple[str, ...] = ()  # their names
    is_named_in_source: bool = False  # then the threat holds even if no variant runs
    # Whether a variant is pointless unless gradients flow through it.
    must_be_differentiated: bool = False


class Readings:
    """A family overrides the hooks that it needs. `base` is always the run with the fewest aids that gets through."""

    def sole_reference(self, base: Experiment) -> Reference | None:
        """A reference beside which no run with other aids would mean anything."""
        return None

    def base_name(self, base: Experiment) -> str | None:
        """The reading that `base` follows, if it is this family's."""
        return None

    def references(self, base: Experiment, known: list[Reference]) -> list[Reference]:
        """`known`, with the readings that further aids can follow, and with the doubts that those raise."""
        return known

    def mixed_references(self, base: Experiment) -> Iterator[Reference]:
        """Those that give each of several faults a reading of its own."""
        yield from ()

    def rivals(self, base: Experiment, known: list[Reference]) -> Iterator[Rival]:
        """The judge runs each, and decides what it shows."""
        yield from ()

    def remedy(self, before: Experiment, suspects: list[Violation]) -> Remedy:
        """For violations of this family, which `before` shows. They share a reading."""
        return remedy_by_cures(before, suspects)


# Gives every family's oracle. They are slow to import, and a program without a fault has no use for them.
Families = Callable[[], list[Readings]]
