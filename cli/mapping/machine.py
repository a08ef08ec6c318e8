"""The map as JSON: one object for each weight, with its place in the fields that the other commands use."""

import json
import math
from collections import defaultdict
from typing import Any

from ...repair.mapping.lines import SourceLine
from ...repair.mapping.report import MapReport
from ...repair.mapping.statuses import Weight
from ..output.secrets import Secrets


def as_json(report: MapReport, secrets: Secrets) -> str:
    terms: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    for term in report.terms:
        described = {"name": secrets.hide(term.name), **place_of(term.line, secrets)}
        for name in term.weights:
            terms[name].append(described)
    return json.dumps([_weight(weight, terms[weight.name], secrets) for weight in report.weights], indent=2)


def _weight(weight: Weight, terms: list[dict[str, Any]], secrets: Secrets) -> dict[str, Any]:
    state = weight.state
    return {
        "name": secrets.hide(weight.name),
        "status": state.status,
        "message": secrets.hide(state.reason) or None,
        **place_of(state.line, secrets),
        "inside": state.inside and place_of(state.inside, secrets),
        "expected": state.is_fine,
        "shape": weight.shape,
        "terms": terms,
        "sizes": [{field: finite(value) for field, value in sizes.items()} for sizes in weight.sizes],
    }


def place_of(line: SourceLine | None, secrets: Secrets) -> dict[str, Any]:
    if line is None:
        return dict.fromkeys(("filename", "cell", "location"))
    location = {"row": line.row, "column": line.column}
    return {"filename": secrets.hide(str(line.path)), "cell": line.cell, "location": location}


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
