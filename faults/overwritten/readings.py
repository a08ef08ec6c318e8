"""A write that autograd minds has two readings: the tensor's other names see it, or they do not."""

from collections.abc import Iterator

from ...probe.vocabulary import COPY
from ...verification.readings.family import Alternative, Readings
from ...verification.readings.references import Reference
from ...verification.running.experiments import Experiment


class WriteReadings(Readings):
    def alternatives(self, base: Experiment, known: list[Reference], everything: bool) -> Iterator[Alternative]:
        """For the writes of every family: see `probe.tracing.copying`."""
        yield Alternative(COPY, base.run.suggested(COPY), is_usually_alike=True)


READINGS = WriteReadings()
