"""A patch trains and prints as the program does with the graphs released, and the leak is gone."""

from ...probe.protocol import Violation
from ...verification.comparing.compare import is_identical
from ...verification.readings.family import Readings
from ...verification.readings.parts import Part, doubts_of, with_interventions
from ...verification.running.experiments import Experiment


class LeakReadings(Readings):
    def part_for(self, before: Experiment, suspects: list[Violation]) -> Part:
        # It changes no gradient, so a patch for one that does need not mend it too.
        released = with_interventions(before, suspects)
        # A holder may share its name with a value that a backward does use.
        is_harmless = released.run.succeeded and is_identical(before.run, released.run)
        return Part(tuple(suspects), released if is_harmless else before, doubts_of(suspects), stands_alone=True)


READINGS = LeakReadings()
