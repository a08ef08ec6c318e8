"""Looks for a fault with a rule, which one of two configurations has and the other has not."""

import shlex
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...faults.diagnosis import findings_for
from ...faults.registry import SYMPTOMS
from ...probe.protocol import STEPS_PAST_FAULT
from ...probe.vocabulary import Intervention
from ...verification.configurations.narrowing.spots import Location
from ...verification.configurations.sides import Sides
from ...verification.running.experiments import Experiment, anticipating
from ...verification.running.runs import Horizon, is_silent
from ..mapping.lines import Lines
from .report import KnownFault


def known_faults(sides: Sides, step: int, location: Location, lines: Lines) -> Iterator[KnownFault]:
    if location.cause not in (None, "factor", "compilation"):
        return
    interventions: list[Intervention] = ["snapshot"]
    if any(spot.role == "backward" for spot in location.spots):
        interventions.append("check-formulas")
    first, second = (
        experiment.varied(*interventions, horizon=Horizon(offset + step + STEPS_PAST_FAULT), window=offset)
        for experiment, offset in zip(sides.experiments, sides.lineup.offsets, strict=True)
    )
    with anticipating(second):
        found = _findings(first), _findings(second)
    for side, experiment in enumerate(sides.experiments):
        command = shlex.join(("safegrad", "fix", ".", "--", *experiment.program.command))
        for key, finding in found[side].items():
            if key not in found[1 - side]:
                span = finding.span
                line = lines.innermost([(str(span.path), span.line, span.column, span.end_line, span.end_column)])
                yield KnownFault("AB"[side], finding.code, finding.message, line, command)


def _findings(experiment: Experiment) -> dict[object, Finding]:
    run = experiment.run
    violations = [each for each in run.violations if each["certainty"] != "noted"]
    if "check-formulas" in experiment.setup.interventions:
        # The check tries variants of a backward, whose crashes are not the program's.
        violations = [each for each in violations if not SYMPTOMS[each["kind"]].errors]
    faults = [*(each for each in violations if not SYMPTOMS[each["kind"]].is_lead), *filter(is_silent, run.faults)]
    findings = findings_for(experiment.sources, faults, run)
    return {(finding.code, finding.span.path, finding.span.line): finding for finding in findings}
