"""What the oracles share to write a rival reading: the findings of a run, and the programs that a codemod makes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from ..analysis.findings import Finding
from ..codemods.candidate import Candidate
from ..codemods.registry import applied
from ..probe.vocabulary import Role
from ..source.text import Sources, Span, shown
from ..verification.readings.references import Reference
from ..verification.running.experiments import Experiment
from .diagnosis import findings

MOST_FINDINGS = 3  # that get a rival of one kind


def findings_of(base: Experiment) -> list[Finding]:
    return findings(base.sources, base.run, None)


def variants(
    base: Experiment,
    propose: Callable[..., Iterable[Candidate]],
    *arguments: object,
) -> Iterator[tuple[str, Sources]]:
    """The title and the result of each candidate. The codemod runs only once they are asked for."""
    for candidate, sources in applied(partial(propose, *arguments), base.sources):
        yield candidate.title, sources


def is_suspected(rival: str, references: list[Reference]) -> bool:
    """Whether a run has raised a doubt that this reading could settle."""
    return any(doubt.rival == rival for reference in references for doubt in reference.doubts)


def place_of(span: Span) -> str:
    return f"{shown(span.path)}:{span.line}"


def place_in(finding: Finding, role: Role) -> str:
    """Where this happened to the tensor. If that is not known, where the finding is."""
    stack = finding.stack(role)
    return place_of(stack[0] if stack else finding.span)
