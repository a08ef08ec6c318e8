"""The reference is the program itself: a patch trains and prints the same, and the leak is gone."""

from ...probe.protocol import Violation
from ...verification.readings.family import Readings
from ...verification.readings.remedies import Remedy, doubts_of
from ...verification.running.experiments import Experiment


class LeakReadings(Readings):
    def remedy(self, before: Experiment, suspects: list[Violation]) -> Remedy:
        # It changes no gradient, so a patch for one that does need not mend it too.
        return Remedy(tuple(suspects), before, doubts_of(suspects), stands_alone=True)


READINGS = LeakReadings()
