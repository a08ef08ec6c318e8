"""Writes a report for a program to read: JSON in ruff's field names, GitHub annotations, or SARIF.

Each format first makes a document of lists, dicts and plain text. `formatted` hides the secrets in all of its text,
and only then is it escaped and written.
"""

import json
import re
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ...analysis.findings import Finding
from ...faults.registry import BY_CODE, RULES
from ...repair.report import Report, Result
from ...source.diffs import hunks
from ...source.notebook import Notebook
from ...source.text import Sources, Span, shown
from .secrets import Secrets
from .text import evidence, position, verdict_texts

SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


class _Entry(NamedTuple):
    """One finding of a report."""

    result: Result
    finding: Finding
    fix: str | None  # what the report's patch does about it
    is_repaired: bool


class _Range(NamedTuple):
    """A span as editors count it. Each end has a row and a column."""

    cell: int | None
    start: dict[str, int]
    end: dict[str, int]


def formatted(report: Report, output_format: str, secrets: Secrets) -> str:
    make_document, write = FORMATS[output_format]
    return write(_hidden(make_document(report), secrets))


def verdicts(report: Report, secrets: Secrets) -> str:
    """The JSON of `verify`. Each program has a verdict, with or without findings. Notes are left out."""
    programs = [_json_program(result, report.original) for result in report.results if result.status != "clean"]
    return _write_json(_hidden(programs, secrets))


def _hidden(part: Any, secrets: Secrets) -> Any:
    if isinstance(part, str):
        return secrets.hide(part)
    if isinstance(part, list):
        return [_hidden(member, secrets) for member in part]
    if not isinstance(part, dict):
        return part
    hidden = {field: _hidden(value, secrets) for field, value in part.items()}
    if hidden.get("edits") != part.get("edits"):
        # Whoever applied these would write the mask into their source.
        hidden["edits"] = []
    return hidden


def _entries(report: Report) -> Iterator[_Entry]:
    for result in report.results:
        for index, finding in enumerate(result.findings):
            # A result may name fixes whose patch was withheld.
            fix = result.fixes.get(index) if result.after else None
            yield _Entry(result, finding, fix, is_repaired=report.written and fix is not None)


def _failures(report: Report) -> list[str]:
    """What went wrong without being a finding."""
    failures = list(report.problems)
    for result in report.results:
        if result.status == "failed" or not (result.is_settled or result.findings):
            failures.append("\n".join(verdict_texts(result, report.original)))
    return failures


def _range(span: Span, sources: Sources) -> _Range:
    cell, row, column = position(span, sources)
    _, end_row, end_column = position(span, sources, end=True)
    return _Range(cell, {"row": row, "column": column}, {"row": end_row, "column": end_column})


def _message(entry: _Entry, sources: Sources) -> str:
    """For GitHub and SARIF, the message also has the notebook's cell and the verdict."""
    cell, row, _ = position(entry.finding.span, sources)
    place = f"cell {cell}, line {row}: " if cell else ""
    lines = [place + entry.finding.message]
    if entry.result.status != "found":
        lines += verdict_texts(entry.result, sources)
    return "\n".join(lines)


def _json_document(report: Report) -> list[dict[str, Any]]:
    findings = [_json_finding(entry, report.original) for entry in _entries(report)]
    return [*findings, *map(_json_failure, _failures(report))]


def _write_json(document: Any) -> str:
    return json.dumps(document, indent=2)


def _json_program(result: Result, sources: Sources) -> dict[str, Any]:
    entries = (_Entry(result, finding, None, is_repaired=False) for finding in result.findings)
    return {
        "program": result.program,
        "verdict": _json_verdict(result, sources, is_written=False),
        "findings": [_json_finding(entry, sources) for entry in entries],
    }


def _json_failure(message: str) -> dict[str, Any]:
    """It has a finding's fields, so that an empty list always means that all is well."""
    lacking = ("cell", "code", "end_location", "filename", "fix", "location", "noqa_row", "url", "verdict")
    return {**dict.fromkeys(lacking), "message": message, "name": "failure", "severity": "error", "evidence": []}


def _json_finding(entry: _Entry, sources: Sources) -> dict[str, Any]:
    finding = entry.finding
    cell, start, end = _range(finding.span, sources)
    return {
        "cell": cell,
        "code": finding.code,
        "end_location": end,
        "filename": str(finding.span.path),
        "fix": _json_fix(entry),
        "location": start,
        "message": finding.message,
        "name": BY_CODE[finding.code].name,
        "noqa_row": start["row"],
        "severity": "error",
        "url": None,
        "evidence": list(_json_evidence(finding, sources)),
        "verdict": _json_verdict(entry.result, sources, entry.is_repaired),
    }


def _json_fix(entry: _Entry) -> dict[str, Any] | None:
    if not entry.fix:
        return None
    is_verified = entry.result.status in ("verified", "choice")
    return {
        "applicability": "safe" if is_verified else "unsafe",
        "edits": list(_json_edits(entry.result)),
        "message": entry.fix,
    }


def _json_edits(result: Result) -> Iterator[dict[str, Any]]:
    """The whole patch that the verdict is about, which the findings of one result share."""
    for hunk in hunks(result.before, result.after):
        cell, row = result.before[hunk.path].cell_and_line(hunk.old.start)
        after = result.after[hunk.path]
        new_lines = after.lines[hunk.new.start - 1 : hunk.new.stop - 1]
        yield {
            "filename": str(hunk.path),
            "cell": cell,
            "content": after.as_written("".join(new_lines)),
            "location": {"row": row, "column": 1},
            "end_location": {"row": row + len(hunk.old), "column": 1},
        }


def _json_evidence(finding: Finding, sources: Sources) -> Iterator[dict[str, Any]]:
    for role, span, action in evidence(finding, sources):
        if span:
            cell, start, _ = _range(span, sources)
            yield {
                "role": role,
                "filename": str(span.path),
                "cell": cell,
                "location": start,
                "message": action,
            }


def _json_verdict(result: Result, sources: Sources, is_written: bool) -> dict[str, Any] | None:
    if result.status == "found":
        return None
    verdict = result.verdict
    summary, *details = verdict_texts(result, sources)
    return {
        "status": result.status,
        "device": verdict and verdict.device,
        "reference": verdict and verdict.reference,
        "obligation": verdict and verdict.obligation,
        "message": summary,
        "details": details,
        "written": is_written,
    }


def _github_document(report: Report) -> list[dict[str, Any]]:
    failures = [{"level": "error", "fields": {"title": "safegrad"}, "message": text} for text in _failures(report)]
    return failures + [_github_annotation(entry, report.original) for entry in _entries(report)]


def _write_github(annotations: list[dict[str, Any]]) -> str:
    lines = []
    for annotation in annotations:
        properties = ",".join(f"{name}={_github_property(value)}" for name, value in annotation["fields"].items())
        lines.append(f"::{annotation['level']} {properties}::{_github_text(annotation['message'])}")
    return "\n".join(lines)


def _github_annotation(entry: _Entry, sources: Sources) -> dict[str, Any]:
    finding = entry.finding
    cell, start, end = _range(finding.span, sources)
    fields: dict[str, object] = {
        "title": f"safegrad ({finding.code})",
        "file": shown(finding.span.path),
    }
    if cell is None:
        fields |= {"line": start["row"], "endLine": end["row"]}
        if start["row"] == end["row"]:
            fields |= {"col": start["column"], "endColumn": end["column"]}

    level = "notice" if entry.is_repaired else "error"
    return {"level": level, "fields": fields, "message": _message(entry, sources)}


def _github_text(text: str) -> str:
    """A workflow command is one line."""
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _github_property(value: object) -> str:
    """A comma would end the property, and colons the whole list."""
    return _github_text(str(value)).replace(":", "%3A").replace(",", "%2C")


def _sarif_document(report: Report) -> dict[str, Any]:
    rules = [
        {
            "id": rule.code,
            "shortDescription": {"text": rule.name},
            "fullDescription": {"text": rule.explanation},
        }
        for rule in RULES
    ]
    failures = [{"level": "error", "message": {"text": text}} for text in _failures(report)]
    invocation = {"executionSuccessful": not failures, "toolExecutionNotifications": failures}
    run = {
        "tool": {"driver": {"name": "safegrad", "version": version("safegrad"), "rules": rules}},
        "invocations": [invocation],
        "columnKind": "unicodeCodePoints",
        "results": [_sarif_result(entry, report.original) for entry in _entries(report)],
    }
    return {"$schema": SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}


def _write_sarif(document: dict[str, Any]) -> str:
    [run] = document["runs"]
    [invocation] = run["invocations"]
    related = [place for result in run["results"] for place in result["relatedLocations"]]
    for part in (*invocation["toolExecutionNotifications"], *run["results"], *related):
        part["message"]["text"] = _sarif_text(part["message"]["text"])
    return _write_json(document)


def _sarif_result(entry: _Entry, sources: Sources) -> dict[str, Any]:
    related = []
    for number, (role, span, action) in enumerate(evidence(entry.finding, sources)):
        if span:
            message = {"text": f"{role} {action}"}
            related.append({"id": number, **_sarif_location(span, sources), "message": message})
    return {
        "ruleId": entry.finding.code,
        "level": "note" if entry.is_repaired else "error",
        "message": {"text": _message(entry, sources)},
        "locations": [_sarif_location(entry.finding.span, sources)],
        "relatedLocations": related,
        "properties": {"verdict": entry.result.status},
    }


def _sarif_text(text: str) -> str:
    """SARIF reads a single brace as a placeholder, and `[0](1)` as a link. Other brackets are safe."""
    text = text.replace("{", "{{").replace("}", "}}")
    if "](" in text:
        text = re.sub(r"[][\\]", r"\\\g<0>", text)
    return text


def _sarif_location(span: Span, sources: Sources) -> dict[str, Any]:
    name = Path(shown(span.path))
    uri = name.as_uri() if name.is_absolute() else quote(bytes(name))
    location = {"artifactLocation": {"uri": uri}, "region": _sarif_region(span, sources)}
    return {"physicalLocation": location}


def _sarif_region(span: Span, sources: Sources) -> dict[str, int]:
    file = sources.get(span.path)
    if isinstance(file, Notebook):
        # A viewer shows the file itself, which is JSON.
        return {"startLine": file.stored_line(span.line), "endLine": file.stored_line(span.end_line)}
    _, start, end = _range(span, sources)
    return {
        "startLine": start["row"],
        "startColumn": start["column"],
        "endLine": end["row"],
        "endColumn": end["column"],
    }


FORMATS: dict[str, tuple[Callable[[Report], Any], Callable[[Any], str]]] = {
    "json": (_json_document, _write_json),
    "github": (_github_document, _write_github),
    "sarif": (_sarif_document, _write_sarif),
}
