"""What safegrad learns from a run that it has to repeat, and keeps for the program's later runs."""

from dataclasses import dataclass, replace
from typing import Self

from ...probe.protocol import EVERY_SHAPE
from ...probe.vocabulary import OTHER
from .runs import Run, Setup, interventions_for


@dataclass(frozen=True)
class Adjustments:
    may_sleep: bool = True
    copied: tuple[str, ...] = ()  # see `Plan`
    is_strict: bool = True  # whether an operation that has no deterministic form raises

    def after(self, run: Run, setup: Setup) -> Self:
        """The same, unless the run has to be repeated."""
        if run.lacks_determinism and self.is_strict:
            return replace(self, is_strict=False)
        if shapes := sorted({shape for record in run.records.values() for shape in record["uncopied"]}):
            # Shapes that vary from batch to batch would each cost a run.
            return replace(self, copied=(EVERY_SHAPE,) if self.copied else tuple(shapes))
        if _has_slept_through_a_fault(run, setup):
            return replace(self, may_sleep=False)
        return self


def _has_slept_through_a_fault(run: Run, setup: Setup) -> bool:
    if run.shows("overslept"):
        return True
    is_faulty = run.failure is not None and run.failure["kind"] != OTHER
    # Awake, the interventions that it has would have carried it past that fault.
    return run.shows("slept") and is_faulty and interventions_for(run) <= setup.interventions
