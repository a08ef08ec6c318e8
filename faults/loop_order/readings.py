"""The reference is the run with the accounting put right."""

import ast
from dataclasses import replace

from ...analysis.syntax import Loop
from ...codemods.candidate import Project
from ...probe.protocol import Violation
from ...verification.readings.family import Readings
from ...verification.readings.references import Doubt
from ...verification.readings.remedies import Remedy, remedy_by_cures
from ...verification.running.experiments import Experiment
from ..diagnosis import span_of
from .rule import UNCLEARED

MAY_ACCUMULATE = "the loop clears its gradients on some turns, so the step may be meant to wait for those turns too"


class LoopOrderReadings(Readings):
    def remedy(self, before: Experiment, suspects: list[Violation]) -> Remedy:
        remedy = remedy_by_cures(before, suspects)
        project = Project(before.sources)
        if any(suspect["kind"] == UNCLEARED and _clears_on_some_turns(suspect, project) for suspect in suspects):
            return replace(remedy, doubts=(*remedy.doubts, Doubt(MAY_ACCUMULATE)))
        return remedy


def _clears_on_some_turns(violation: Violation, project: Project) -> bool:
    """Whether the `zero_grad` that ran last stands under a condition, in the loop that steps."""
    steps = [span_of(place) for place in violation["stacks"]["step"]]
    for syntax, node in project.find(map(span_of, violation["stacks"].get("cleared", []))):
        for ancestor in syntax.ancestors(node):
            if isinstance(ancestor, Loop):
                break
            if isinstance(ancestor, ast.If) and not any(map(syntax.span(ancestor).contains, steps)):
                return True
    return False


READINGS = LoopOrderReadings()
