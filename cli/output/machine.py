"""Writes a report for a program to read: JSON in ruff's field names, GitHub annotations, or SARIF."""

import json
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...analysis.findings import Finding
from ...faults.registry import BY_CODE, RULES
from ...repair.report import Report, Result
from ...source.diffs import hunks
from ...source.text import Sources, Span, shown
from .text import evidence, position, verdict_lines

SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def _each(report: Report) -> Iterator[tuple[Result, Finding, str | None]]:
    for result in report.results:
        fixes = result.fixes if result.after else {}
        yield from ((result, finding, fixes.get(index)) for index, finding in enumerate(result.findings))


def _is_repaired(report: Report, fix: str | None) -> bool:
    return report.written and fix is not None


def _mishaps(report: Report) -> list[str]:
    """What went wrong without being a finding."""
    failed = (result for result in report.results if result.status == "failed")
    return [*report.problems, *("\n".join(verdict_lines(result, report.original)) for result in failed)]


def _ends(span: Span, sources: Sources) -> tuple[int | None, dict[str, int], dict[str, int]]:
    (cell, row, column), (_, end_row, end_column) = position(span, sources), position(span, sources, end=True)
    return cell, {"row": row, "column": column}, {"row": end_row, "column": end_column}


def as_json(report: Report) -> str:
    return json.dumps([_json_finding(report, *entry) for entry in _each(report)], indent=2)


def _json_finding(report: Report, result: Result, finding: Finding, fix: str | None) -> dict[str, Any]:
    cell, start, end = _ends(finding.span, report.original)
    verdict = result.verdict
    summary, *details = verdict_lines(result, report.original)
    applicability = "safe" if result.status in ("verified", "choice") else "unsafe"
    return {
        "cell": cell,
        "code": finding.code,
        "end_location": end,
        "filename": str(finding.span.path),
        "fix": {"applicability": applicability, "edits": _edits(result), "message": fix} if fix else None,
        "location": start,
        "message": finding.message,
        "name": BY_CODE[finding.code].name,
        "noqa_row": start["row"],
        "severity": "error",
        "url": None,
        "evidence": [
            {"role": role, "filename": str(span.path), "cell": at[0], "location": at[1], "message": text}
            for role, span, text in evidence(finding, report.original)
            if span and (at := _ends(span, report.original))
        ],
        "verdict": None
        if result.status == "found"
        else {
            "status": result.status,
            "device": verdict and verdict.device,
            "reference": verdict and verdict.reference,
            "obligation": verdict and verdict.obligation,
            "message": summary,
            "details": details,
            "written": _is_repaired(report, fix),
        },
    }


def _edits(result: Result) -> list[dict[str, Any]]:
    """The whole patch that the verdict is about, which the findings of one result share."""
    edits = []
    for hunk in hunks(result.before, result.after):
        cell, row = result.before[hunk.path].cell_and_line(hunk.old.start)
        edits.append(
            {
                "filename": str(hunk.path),
                "cell": cell,
                "content": "".join(result.after[hunk.path].lines[hunk.new.start - 1 : hunk.new.stop - 1]),
                "location": {"row": row, "column": 1},
                "end_location": {"row": row + len(hunk.old), "column": 1},
            }
        )
    return edits


def _message(report: Report, result: Result, finding: Finding) -> str:
    cell, row, _ = position(finding.span, report.original)
    place = f"cell {cell}, line {row}: " if cell else ""
    verdict = [] if result.status == "found" else verdict_lines(result, report.original)
    return "\n".join([f"{place}{finding.message}", *verdict])


def as_github(report: Report) -> str:
    def escaped(text: object, also: str = "") -> str:
        return "".join(f"%{ord(c):02X}" if c in "%\r\n" + also else c for c in str(text))

    lines = [f"::error title=safegrad::{escaped(mishap)}" for mishap in _mishaps(report)]
    for result, finding, fix in _each(report):
        cell, start, end = _ends(finding.span, report.original)
        fields: dict[str, object] = {"title": f"safegrad ({finding.code})", "file": shown(finding.span.path)}
        if cell is None:
            fields |= {"line": start["row"], "endLine": end["row"]}
            fields |= {"col": start["column"], "endColumn": end["column"]} if start["row"] == end["row"] else {}
        properties = ",".join(f"{name}={escaped(value, ':,')}" for name, value in fields.items())
        level = "notice" if _is_repaired(report, fix) else "error"
        lines.append(f"::{level} {properties}::{escaped(_message(report, result, finding))}")
    return "\n".join(lines)


def as_sarif(report: Report) -> str:
    rules = [
        {"id": rule.code, "shortDescription": {"text": rule.name}, "fullDescription": {"text": rule.explanation}}
        for rule in RULES
    ]
    results = [
        {
            "ruleId": finding.code,
            "level": "note" if _is_repaired(report, fix) else "error",
            "message": _sarif_message(_message(report, result, finding)),
            "locations": [_sarif_location(finding.span, report.original)],
            "relatedLocations": [
                {
                    "id": number,
                    **_sarif_location(span, report.original),
                    "message": _sarif_message(f"{role} {text}"),
                }
                for number, (role, span, text) in enumerate(evidence(finding, report.original))
                if span
            ],
            "properties": {"verdict": result.status},
        }
        for result, finding, fix in _each(report)
    ]
    driver = {"name": "safegrad", "version": version("safegrad"), "rules": rules}
    notifications = [{"level": "error", "message": _sarif_message(mishap)} for mishap in _mishaps(report)]
    invocation = {"executionSuccessful": not notifications, "toolExecutionNotifications": notifications}
    run = {"tool": {"driver": driver}, "invocations": [invocation], "columnKind": "unicodeCodePoints"}
    return json.dumps({"$schema": SARIF_SCHEMA, "version": "2.1.0", "runs": [run | {"results": results}]}, indent=2)


def _sarif_message(text: str) -> dict[str, str]:
    """SARIF reads a single brace as a placeholder, and `[0](1)` as a link. Other brackets are safe as they are."""
    text = re.sub(r"[{}]", r"\g<0>\g<0>", text)
    return {"text": re.sub(r"[][\\]", r"\\\g<0>", text) if "](" in text else text}


def _sarif_location(span: Span, sources: Sources) -> dict[str, Any]:
    cell, start, end = _ends(span, sources)
    name = Path(shown(span.path))
    location: dict[str, Any] = {
        "artifactLocation": {"uri": name.as_uri() if name.is_absolute() else quote(bytes(name))}
    }
    if cell is None:
        location["region"] = {
            "startLine": start["row"],
            "startColumn": start["column"],
            "endLine": end["row"],
            "endColumn": end["column"],
        }
    return {"physicalLocation": location}


FORMATS = {"json": as_json, "github": as_github, "sarif": as_sarif}
