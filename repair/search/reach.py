"""Which static findings stand after the runs.

One falls only if a run reached its faulty state, and showed no fault.
"""

from ...analysis.findings import Finding
from ...analysis.syntax import statements_in
from ...faults.registry import SYMPTOMS
from ...source.diffs import span_before
from ...source.text import Sources, Span, changed_files
from ...verification.examination import Examination
from ...verification.running.runs import Run
from ..report import Result
from ..selection import static_findings
from ..settings import Settings


def unrefuted(
    sources: Sources,
    patched: Sources,
    outcomes: list[tuple[Examination, Result]],
    settings: Settings,
) -> list[Finding]:
    found = static_findings(sources, settings)
    standing = [finding for finding in found if not _is_decided(finding, outcomes)]
    if not standing or not changed_files(sources, patched):
        return standing

    # A verified patch may have removed some of them as well.
    left = set()
    for finding in static_findings(patched, settings):
        span = span_before(finding.span, sources, patched)
        left.add((finding.kind, _line(span)))
    return [finding for finding in standing if (finding.kind, _line(finding.span)) in left]


def _is_decided(finding: Finding, outcomes: list[tuple[Examination, Result]]) -> bool:
    def decides(examination: Examination, result: Result) -> bool:
        return _is_reported(finding, result) or _is_refuted(finding, examination)

    return any(decides(*outcome) for outcome in outcomes)


def _line(span: Span) -> tuple[object, int]:
    return span.path, span.line


def _spans(finding: Finding) -> list[Span]:
    return [finding.span, *(stack[0] for stack in finding.stacks.values() if stack)]


def _is_reported(finding: Finding, result: Result) -> bool:
    """Whether a run has a finding at the same line, which it knows more about."""
    line = _line(finding.span)
    return any(line in map(_line, _spans(other)) for other in result.findings)


def _is_refuted(finding: Finding, examination: Examination) -> bool:
    runs = [examination.observed, *(reference.run for reference in examination.references)]
    finished = (run for run in runs if run and run.succeeded and not run.stopped)
    return any(_reached(finding, examination.sources, run) for run in finished)


def _reached(finding: Finding, sources: Sources, run: Run) -> bool:
    spans = [span for span in _spans(finding) if span.path in sources]
    if not all(_ran(span, sources, run) for span in spans):
        return False
    stacks = (finding.stack("saved"), finding.stack("made"))
    origins = [stack[0] for stack in stacks if stack]
    if not SYMPTOMS[finding.kind].needs_a_backward or not origins:
        return True
    return any(span.line in run.differentiated(span.path) for span in origins)


def _ran(span: Span, sources: Sources, run: Run) -> bool:
    """Whether the innermost statement around the span ran."""
    innermost = None
    for statement in statements_in(sources[span.path].tree):
        if statement.lineno <= span.line <= (statement.end_lineno or 0):
            innermost = statement
    return innermost is not None and innermost.lineno in run.ran(span.path)
