"""The reference for a refused write does it legally. An update of a leaf may instead be a part of the loss."""

from collections.abc import Iterator

from ...codemods.candidate import Project
from ...codemods.writes import out_of_place
from ...probe.vocabulary import Aid
from ...verification.readings.family import Readings, Rival
from ...verification.readings.references import Doubt, Reference
from ...verification.running.experiments import Experiment
from ..rewriting import MOST_FINDINGS, findings_of, is_suspected, place_in, variants

LEGAL_AIDS: set[Aid] = {"legal-write", "copy-function-views", "own-memory", "inference-as-no-grad"}


class IllegalWriteReadings(Readings):
    def base_name(self, base: Experiment) -> str | None:
        return "legal-write" if base.setup.aids & LEGAL_AIDS else None

    def rivals(self, base: Experiment, known: list[Reference]) -> Iterator[Rival]:
        readings = ("update", "scratch") if is_suspected("copy", known) else ("update",)
        updates = [each for each in findings_of(base) if each.facts.get("reading") in readings]
        for finding in updates[:MOST_FINDINGS]:
            write = f"the write at {place_in(finding, 'written')}"
            yield Rival(
                "copy",
                variants(base, out_of_place.at, finding, Project(base.sources), "written"),
                doubt=Doubt(f"{write} may be meant to change the tensor itself", "update"),
                threat=Doubt(f"{write} may be an update or part of the loss", "copy"),
                threatened=("legal-write",),
                must_be_differentiated=True,
            )


READINGS = IllegalWriteReadings()
