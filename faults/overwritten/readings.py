"""The snapshot is the reference for an overwritten tensor, unless the write was meant for a copy."""

from collections.abc import Iterator

from ...codemods.candidate import Project
from ...codemods.writes import copy_alias
from ...verification.readings.family import Readings, Rival
from ...verification.readings.references import Doubt, Reference
from ...verification.running.experiments import Experiment
from ..rewriting import MOST_FINDINGS, findings_of, place_in, variants


class OverwrittenReadings(Readings):
    def rivals(self, base: Experiment, known: list[Reference]) -> Iterator[Rival]:
        writes = [finding for finding in findings_of(base) if finding.stack("written")]
        keeper = known[0].name  # the reading under which aliases still see the write
        for finding in writes[:MOST_FINDINGS]:
            place = place_in(finding, "written")
            for_both = f"the write at {place} may be meant to change the tensor under both of its names"
            for_a_copy = f"the tensor written at {place} is then read under two names, so a copy may be missing"
            yield Rival(
                "copy",
                variants(base, copy_alias.propose, finding, Project(base.sources)),
                doubt=Doubt(for_both, keeper),
                threat=Doubt(for_a_copy, "copy"),
                threatened=(keeper,),
            )


READINGS = OverwrittenReadings()
