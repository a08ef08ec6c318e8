"""The reference for a fault of compiled code is the same program with compilation off."""

from ...verification.readings.family import Readings
from ...verification.running.experiments import Experiment
from ...verification.running.runs import is_loud


class CompiledReadings(Readings):
    def base_name(self, base: Experiment) -> str | None:
        has_eager_fault = any(map(is_loud, base.run.faults))
        return "eager" if base.run.compiled and not has_eager_fault else None


READINGS = CompiledReadings()
