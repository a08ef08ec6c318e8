"""A comparison as JSON, with places in the fields that the other commands use."""

import json
import shlex
from typing import Any

from ...repair.comparing.report import ComparisonReport, Difference, KnownFault, Parting
from ..mapping.machine import finite, place_of
from ..output.secrets import Secrets


def as_json(report: ComparisonReport, secrets: Secrets) -> str:
    described = {
        "verdict": report.verdict,
        "message": secrets.hide(report.message),
        "commands": [secrets.hide(shlex.join(command)) for command in report.commands],
        "without": report.without,
        "device": report.device or None,
        "steps": report.steps,
        "difference": report.difference and _difference(report.difference, secrets),
        "notes": list(map(secrets.hide, report.notes)),
    }
    return json.dumps(described, indent=2)


def _difference(difference: Difference, secrets: Secrets) -> dict[str, Any]:
    return {
        "step": difference.step,
        "stage": difference.stage,
        "size": finite(difference.size),
        "noise": finite(difference.noise),
        "in_float64": difference.in_float64,
        "weights": [{"name": secrets.hide(name), "size": finite(size)} for name, size in difference.weights.items()],
        "cause": difference.cause,
        "detail": secrets.hide(difference.detail) or None,
        "module": secrets.hide(difference.module) or None,
        "lines": [_line(each, secrets) for each in difference.lines],
        "rules": [_rule(each, secrets) for each in difference.faults],
    }


def _line(parting: Parting, secrets: Secrets) -> dict[str, Any]:
    return {
        "runs": parting.runs.split(" and "),
        **place_of(parting.line, secrets),
        "text": secrets.hide(parting.line.text),
        "called_from": parting.called_from and place_of(parting.called_from, secrets),
    }


def _rule(fault: KnownFault, secrets: Secrets) -> dict[str, Any]:
    return {
        "run": fault.run,
        "code": fault.code,
        "message": secrets.hide(fault.message),
        **place_of(fault.line, secrets),
        "fix": secrets.hide(fault.command),
    }
