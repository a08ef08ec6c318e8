"""The reference is the run in which each Function keeps its contract. Only finite differences can judge a shape."""

from dataclasses import replace

from ...probe.protocol import Violation
from ...verification.readings.family import Readings
from ...verification.readings.parts import Part, part_by_interventions
from ...verification.running.experiments import Experiment
from .rule import WRONG_SHAPE


class FunctionReadings(Readings):
    def part_for(self, before: Experiment, suspects: list[Violation]) -> Part:
        return replace(part_by_interventions(before, suspects), stands_alone=suspects[0]["kind"] == WRONG_SHAPE)


READINGS = FunctionReadings()
