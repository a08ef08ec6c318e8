"""Which static findings stand after the runs. One falls only if a run reached its faulty state, and showed no fault."""

from ..analysis.findings import Finding
from ..analysis.syntax import statements_in
from ..faults.registry import SYMPTOMS
from ..source.diffs import span_before
from ..source.text import Sources, Span, changed_files
from ..verification.examination import Examination
from ..verification.running.runs import Run
from .report import Result
from .selection import static_findings
from .settings import Settings


def unrefuted(
    sources: Sources, patched: Sources, outcomes: list[tuple[Examination, Result]], settings: Settings
) -> list[Finding]:
    standing = [
        finding
        for finding in static_findings(sources, settings)
        if not any(_is_reported(finding, result) or _is_refuted(finding, each) for each, result in outcomes)
    ]
    if not standing or not changed_files(sources, patched):
        return standing
    left = {
        (each.kind, *_line(span_before(each.span, sources, patched))) for each in static_findings(patched, settings)
    }
    return [finding for finding in standing if (finding.kind, *_line(finding.span)) in left]


def _line(span: Span) -> tuple[object, int]:
    return span.path, span.line


def _spans(finding: Finding) -> list[Span]:
    return [finding.span, *(stack[0] for stack in finding.stacks.values() if stack)]


def _is_reported(finding: Finding, result: Result) -> bool:
    """Whether a run has a finding at the same line, which it knows more about."""
    return any(_line(finding.span) == _line(span) for other in result.findings for span in _spans(other))


def _is_refuted(finding: Finding, examination: Examination) -> bool:
    runs = [examination.aided, *(reference.run for reference in examination.references if not reference.rewrites)]
    return any(_reached(finding, examination.sources, run) for run in runs if run and run.succeeded and not run.stopped)


def _reached(finding: Finding, sources: Sources, run: Run) -> bool:
    spans = [span for span in _spans(finding) if span.path in sources]
    if not all(_ran(span, sources, run) for span in spans):
        return False
    origins = [stack[0] for role in ("saved", "made") if (stack := finding.stack(role))]
    if not SYMPTOMS[finding.kind].needs_a_backward or not origins:
        return True
    return any(span.line in run.differentiated(span.path) for span in origins)


def _ran(span: Span, sources: Sources, run: Run) -> bool:
    statements = statements_in(sources[span.path].tree)
    around = [statement for statement in statements if statement.lineno <= span.line <= (statement.end_lineno or 0)]
    return bool(around) and around[-1].lineno in run.ran(span.path)
