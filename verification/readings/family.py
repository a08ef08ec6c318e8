"""What a family of faults tells the judge: the readings of a program that has one of its faults."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...probe.protocol import Violation
from ...probe.vocabulary import Intervention
from ..running.experiments import Experiment
from ..running.runs import Run
from .parts import Part, part_by_interventions
from .references import Doubt, Reference


@dataclass(frozen=True)
class Alternative:
    """A reading that changes what the program does, such as which tensor a name stands for, or which calls run."""

    name: str
    interventions: frozenset[
        Intervention
    ]  # as the run has suggested them; with none, the program does not have this reading
    doubts: tuple[Doubt, ...] = ()  # what speaks against it
    replaces: frozenset[Intervention] = frozenset()  # the interventions for the fault that it removes
    is_usually_alike: bool = False  # whether it makes no difference to most programs

    def applied_to(self, experiment: Experiment) -> Experiment:
        return experiment.varied(*self.interventions, interventions=experiment.setup.interventions - self.replaces)


class Readings:
    """A family overrides the hooks that it needs. `base` gets through, with the fewest interventions."""

    def sole_reference(self, base: Experiment) -> Reference | None:
        """A reference beside which no run with other interventions would mean anything."""
        return None

    def base_name(self, base: Experiment) -> str | None:
        """The reading that `base` follows, if it is this family's."""
        return None

    def references(self, base: Experiment, known: list[Reference], everything: bool) -> list[Reference]:
        """`known`, with the readings that send gradients elsewhere. A default sets some aside, unless `everything`."""
        return known

    def mixed_references(self, base: Experiment) -> Iterator[Reference]:
        """Those that give each of several faults a reading of its own."""
        yield from ()

    def alternatives(self, base: Experiment, known: list[Reference], everything: bool) -> Iterator[Alternative]:
        yield from ()

    def part_for(self, before: Experiment, suspects: list[Violation]) -> Part:
        """For violations of this family, which `before` shows. They share a reading."""
        return part_by_interventions(before, suspects)

    def part_for_failure(self, before: Experiment, failed: Run) -> Part | None:
        """For a program that has failed with no error of autograd's, if a fault of this family is why."""
        return None


# Gives every family's family. They are slow to import, and a program without a fault has no use for them.
Families = Callable[[], list[Readings]]
