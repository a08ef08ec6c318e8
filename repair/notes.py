"""Words the violations that stay: those that may be decisions, and those that change no gradient in this run."""

from collections.abc import Iterable, Iterator

from ..faults.diagnosis import findings_for
from ..faults.registry import SYMPTOMS
from ..probe.protocol import Violation
from ..source.text import Sources, shown
from ..verification.readings.survey import Survey
from ..verification.running.runs import Run
from .selection import selected
from .settings import Settings


def notes(violations: Iterable[Violation], sources: Sources, settings: Settings) -> list[str]:
    """They leave the exit code alone."""
    lines = (line for violation in violations for line in _note(violation, sources, settings))
    return list(dict.fromkeys(lines))


def later_notes(survey: Survey, patched: Run, sources: Sources, settings: Settings) -> list[str]:
    """For what the observed run of a patched program shows. A mere suspicion would take further runs to confirm."""
    confirmed = {violation["cure"] for violation in survey.noted}
    left = [each for each in patched.violations if each["cure"] in confirmed or not _is_suspicion(each)]
    return notes(left, sources, settings)


def _is_suspicion(violation: Violation) -> bool:
    return SYMPTOMS[violation["kind"]].must_differ


def _note(violation: Violation, sources: Sources, settings: Settings) -> Iterator[str]:
    for finding in selected(findings_for(sources, [violation], None), sources, settings):
        span = finding.span
        place = sources[span.path].place(span.line) if span.path in sources else f"{shown(span.path)}:{span.line}"
        detail = "".join(f" ({note})" for note in finding.notes[:1])
        yield f"note: {finding.code} {place}  {finding.message}{detail}; {_advice(violation)}"


def _advice(violation: Violation) -> str:
    if violation["certainty"] == "proven":
        return violation["doubt"] or "it is not patched"
    reading = SYMPTOMS[violation["kind"]].reading
    return f"{violation['doubt']}. If not, `safegrad fix --prefer {reading}` patches it"
