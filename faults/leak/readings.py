"""The reference is the program itself: a patch trains and prints the same, and the leak is gone."""

from ...probe.protocol import Violation
from ...verification.readings.family import Readings
from ...verification.readings.parts import Part, doubts_of
from ...verification.running.experiments import Experiment


class LeakReadings(Readings):
    def part_for(self, before: Experiment, suspects: list[Violation]) -> Part:
        # It changes no gradient, so a patch for one that does need not mend it too.
        return Part(tuple(suspects), before, doubts_of(suspects), stands_alone=True)


READINGS = LeakReadings()
