"""The reference is the run in which each Function keeps its contract. Only finite differences can judge a shape."""

from dataclasses import replace

from ...probe.protocol import Violation
from ...verification.readings.family import Readings
from ...verification.readings.remedies import Remedy, remedy_by_cures
from ...verification.running.experiments import Experiment
from .rule import WRONG_SHAPE


class FunctionReadings(Readings):
    def remedy(self, before: Experiment, suspects: list[Violation]) -> Remedy:
        return replace(remedy_by_cures(before, suspects), stands_alone=suspects[0]["kind"] == WRONG_SHAPE)


READINGS = FunctionReadings()
