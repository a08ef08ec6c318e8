"""A write that autograd refuses is done legally, with the same values and aliases. Like any write, it may be a copy."""

from ...probe.vocabulary import Intervention
from ...verification.readings.family import Readings
from ...verification.running.experiments import Experiment

LEGAL_WRITES: set[Intervention] = {"legal-write", "copy-function-views", "own-memory", "inference-as-no-grad"}


class IllegalWriteReadings(Readings):
    def base_name(self, base: Experiment) -> str | None:
        return "legal-write" if base.setup.interventions & LEGAL_WRITES else None


READINGS = IllegalWriteReadings()
