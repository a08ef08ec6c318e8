"""Python's own error for a None says nothing of gradients, so the observed run has to show what it was."""

from ...probe.protocol import Violation
from ...verification.readings.family import Readings
from ...verification.readings.parts import Part, part_by_interventions
from ...verification.readings.references import Flaw
from ...verification.running.experiments import Experiment
from ...verification.running.runs import Run
from .rule import FAMILY, NOT_RETAINED, NOT_THERE, UPDATED

KINDS = FAMILY.rules[0].kinds
NOT_LEAVES = {NOT_RETAINED, UPDATED}
MOST_READS = 8
NEEDS_IT = Flaw("evidence", "only you can say where it should come from", is_ours=True)


class AbsentReadings(Readings):
    def part_for_failure(self, before: Experiment, failed: Run) -> Part | None:
        if failed.failure is None or "None" not in failed.failure["message"]:
            return None
        found = _last_in(before.run)
        if not found:
            return None
        if found[0]["kind"] == NOT_THERE:
            return Part(tuple(found), before, flaw=NEEDS_IT)
        part = _part_for(before, found)
        alike = NOT_LEAVES if found[0]["kind"] in NOT_LEAVES else {found[0]["kind"]}
        # Each weight has an update of its own.
        while len(part.violations) < MOST_READS and not part.experiment.run.succeeded:
            following = _last_in(part.experiment.run)
            known = [each["intervention"] for each in part.violations]
            if not following or following[0]["kind"] not in alike or following[0]["intervention"] in known:
                break
            part = _part_for(before, [*part.violations, *following])
        return part if part.is_confirmed else None


def _part_for(before: Experiment, found: list[Violation]) -> Part:
    """Only the run that retains a gradient gets far enough to show whether its tensor is carried from step to step."""
    part = part_by_interventions(before, found)
    revised = [_as_seen_in(part.experiment.run, violation) for violation in found]
    return part if revised == found else part_by_interventions(before, revised)


def _as_seen_in(retaining: Run, violation: Violation) -> Violation:
    if violation["kind"] != NOT_RETAINED:
        return violation
    made = violation["stacks"].get("made", [])[:1]
    for kind in (UPDATED, NOT_RETAINED):
        for later in retaining.violations:
            if later["kind"] == kind and later["doubt"] and later["stacks"].get("made", [])[:1] == made:
                return {
                    **violation,
                    "kind": kind,
                    "intervention": later["intervention"],
                    "certainty": later["certainty"],
                    "doubt": later["doubt"],
                }
    return violation


def _last_in(run: Run) -> list[Violation]:
    return [each for each in run.violations if each["kind"] in KINDS][-1:]


READINGS = AbsentReadings()
