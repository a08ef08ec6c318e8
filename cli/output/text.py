"""Words a report for a person to read."""

import ast
import difflib
import re
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import syntax_of
from ...analysis.wording import quote
from ...faults.registry import RULES
from ...faults.rule import PRELUDE, Rule
from ...probe.protocol import Role
from ...repair.report import Report, Result
from ...source.notebook import Notebook
from ...source.text import SourceFile, Sources, Span, changed_files, shown

ROLES: tuple[Role, ...] = (
    "compiled",
    "made",
    "saved",
    "spent",
    "stepped",
    "written",
    "used",
    "backward",
    "step",
    "jvp",
    "read",
    "raised",
)


def position(span: Span, sources: Sources, end: bool = False) -> tuple[int | None, int, int]:
    """The notebook cell, the line, and the column in characters from 1."""
    line, column = (span.end_line, span.end_column) if end else (span.line, span.column)
    if span.path not in sources or line > len(sources[span.path].lines):
        return None, line, max(column, 0) + 1
    return *sources[span.path].cell_and_line(line), sources[span.path].character(line, column) + 1


def _place(span: Span, sources: Sources) -> str:
    return sources[span.path].place(span.line) if span.path in sources else f"{shown(span.path)}:{span.line}"


def evidence(finding: Finding, sources: Sources) -> Iterator[tuple[str, Span | None, str]]:
    """What happened to the tensor, and where."""
    for role in ROLES:
        writer = finding.facts.get("writer") if role == "written" else None
        if stack := finding.stack(role):
            span = next((span for span in stack if span.path in sources), stack[0])
            by = "by DistributedDataParallel's buffer broadcast in" if writer == "broadcast" else "by"
            when = f", step {finding.step}" if role == "read" and finding.step else ""
            yield role, span, f"{by} {_action(span, sources)}{when}"
        elif writer == "unseen":
            yield role, None, "outside torch, as through a numpy array that shares its memory"


def _action(span: Span, sources: Sources) -> str:
    node = syntax_of(sources[span.path]).node_at(span) if span.path in sources else None
    text = quote(span, sources)
    return f"{text[:-1]} = ...`" if isinstance(getattr(node, "ctx", None), ast.Store) else text


def result_lines(result: Result, sources: Sources, concise: bool = False) -> Iterator[str]:
    for index, finding in enumerate(result.findings):
        location = f"{_place(finding.span, sources)}:{position(finding.span, sources)[2]}"
        if concise:
            yield f"{location}: {finding.code} {finding.message}"
            continue
        yield f"{finding.code} {location}  {finding.message}"
        for role, span, text in evidence(finding, sources):
            yield f"   {role:9}{f'{_place(span, sources)}  ' if span else ''}{text}"
        yield from (f"   note     {with_cells(note, sources)}" for note in finding.notes)
        if index in result.fixes:
            yield f"   fix      {result.fixes[index]}"
    yield from verdict_lines(result, sources)


def verdict_lines(result: Result, sources: Sources) -> list[str]:
    return [with_cells(line, sources) for line in (result.summary, *result.details)]


def with_cells(line: str, sources: Sources) -> str:
    """Runs know a notebook only as one program, and name its lines so."""

    def in_cell(match: re.Match[str]) -> str:
        named = (path for path in sources if line.endswith(path.name, 0, match.start(1) - 1))
        path = max(named, key=lambda path: len(path.name), default=None)
        return ".ipynb:cell {}:{}".format(*sources[path].cell_and_line(int(match[1]))) if path else match[0]

    return re.sub(r"\.ipynb:(\d+)", in_cell, line)


def diff_lines(result: Result) -> Iterator[str]:
    """For reading, cell by cell in a notebook. `Report.diff` gives the one for `git apply`."""
    for file in changed_files(result.before, result.after):
        for (name, old), new in zip(_pages(result.before[file.path]).items(), _pages(file).values(), strict=True):
            yield from difflib.unified_diff(old, new, name, name, lineterm="")


def _pages(file: SourceFile) -> dict[str, list[str]]:
    if isinstance(file, Notebook):
        return {f"{shown(file.path)}:cell {number}": source.splitlines() for number, source in file.cells.items()}
    return {shown(file.path): [line.rstrip("\r\n") for line in file.lines]}


def closing_lines(report: Report) -> Iterator[str]:
    if report.has_patch:
        names = ", ".join(shown(file.path) for file in changed_files(report.original, report.patched))
        yield f"{'changed' if report.written else 'would change'} {names}"


def rule_text(rule: Rule) -> str:
    """Markdown, for the terminal and for docs/rules.md."""
    examples = (f"{label}:\n\n```python\n{code}```" for label, code in (("Before", rule.before), ("After", rule.after)))
    return "\n\n".join([f"## {rule.code}: {rule.name}", rule.explanation, *examples]) + "\n"


def prelude_text() -> str:
    return f"Examples run after these lines:\n\n```python\n{PRELUDE}```\n"


def rules_page() -> str:
    introduction = "# Rules\n\n`safegrad rule CODE` prints the same text. `make docs` writes this page from it.\n"
    return "\n".join([introduction, prelude_text(), *map(rule_text, RULES)])
