"""A comparison, for a person."""

import math
from collections.abc import Iterator

from ...repair.comparing.report import ComparisonReport, Difference, Parting
from ...repair.comparing.wording import listed, percent
from ..output.terminal import BAD, GOOD, UNSURE, Line

VERDICTS = {"same": ("same", GOOD), "different": ("different", BAD), "unknown": ("cannot tell", UNSURE)}
PARTS = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
    "state": "in the state",
}
ROLES = {"rearranged": "rearranges its input", "backward": "its backward"}
LONGEST_EXPRESSION = 100


def lines_of(report: ComparisonReport) -> Iterator[Line]:
    yield Line(headline(report), VERDICTS[report.verdict][1])
    if difference := report.difference:
        rows = [*summary(difference), *(("line", _parting(each)) for each in difference.lines), *rules(difference)]
        yield from (Line(f"   {label:8} {text}") for label, text in rows)
    yield from (Line(f"   {'note':8} {note}") for note in report.notes)


def headline(report: ComparisonReport) -> str:
    where = f" on {report.device}" if report.device else ""
    return f"{VERDICTS[report.verdict][0]}{where}: {report.message}"


def summary(difference: Difference) -> Iterator[tuple[str, str]]:
    if difference.size is not None and difference.noise is not None and math.isfinite(difference.size):
        precision = " in float64" if difference.in_float64 else ""
        yield "size", f"{percent(difference.size)}{precision}, where rounding alone gives {percent(difference.noise)}"
        yield "largest", listed([f"`{name}` {percent(size or 0)}" for name, size in difference.weights.items()])
    if difference.stage in PARTS:
        yield "where", PARTS[difference.stage] + (f" of `{difference.module}`" if difference.module else "")
    if difference.detail:
        yield "cause", difference.detail


def rules(difference: Difference) -> Iterator[tuple[str, str]]:
    for fault in difference.faults:
        place = f" {fault.line.label}" if fault.line else ""
        yield "rule", f"only {fault.run} has {fault.code}{place}  {fault.message}"
    for command in dict.fromkeys(fault.command for fault in difference.faults):
        yield "fix", command


def remarks(parting: Parting) -> str:
    parts = [f"in {parting.runs}", ROLES.get(parting.role)]
    if parting.calls:
        parts[0] = f"`{parting.calls[0]}` in A, `{parting.calls[1]}` in B"
    if parting.called_from:
        parts.append(f"called from {parting.called_from.label}")
    return ", ".join(filter(None, parts))


def _parting(parting: Parting) -> str:
    expression = parting.line.expression or parting.line.text
    if len(expression) > LONGEST_EXPRESSION:
        expression = parting.line.text
    return f"{parting.line.label}  `{expression}`, {remarks(parting)}"
