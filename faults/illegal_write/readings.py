"""A write that autograd refuses is done legally, with the same values and aliases. Like any write, it may be a copy."""

from ...probe.vocabulary import Aid
from ...verification.readings.family import Readings
from ...verification.running.experiments import Experiment

LEGAL_AIDS: set[Aid] = {"legal-write", "copy-function-views", "own-memory", "inference-as-no-grad"}


class IllegalWriteReadings(Readings):
    def base_name(self, base: Experiment) -> str | None:
        return "legal-write" if base.setup.aids & LEGAL_AIDS else None


READINGS = IllegalWriteReadings()
