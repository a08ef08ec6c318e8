"""The lines to look at: those that the log names, then the static findings, then guesses."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..analysis import static
from ..analysis.findings import Finding
from ..probe.vocabulary import Role
from ..source.text import SourceFile, Sources, Span
from .guesses import Scene, guesses
from .logs.placing import Placed, is_installed
from .logs.tracebacks import Frame
from .messages import Diagnosis

# Faults that raise with the message of another rule.
DISGUISED = {
    "SG101": ("SG202", "SG842", "SG843"),
    "SG501": ("SG821",),
}

Basis = Literal["log", "source", "guess"]
MOST_FINDINGS = 2
ROLES: dict[Role, str] = {
    "written": "writes to the tensor",
    "saved": "saves the tensor for backward",
    "made": "makes the tensor",
    "spent": "spends the graph",
    "compiled": "compiles the code",
    "stepped": "changes the weights",
    "switched": "turns grad mode off",
}


@dataclass(frozen=True)
class Fit:
    finding: Finding
    # Whether the source makes it certain, and nothing says that the log is about another place.
    is_firm: bool


class StaticFindings:
    """Each analysis runs once, and only if it is needed."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    @cached_property
    def _certain(self) -> list[Finding]:
        return static.static_findings(self._sources)

    @cached_property
    def _suspected(self) -> list[Finding]:
        return static.suspicions(self._sources)

    def fitting(self, diagnosis: Diagnosis, frames: Sequence[Placed]) -> list[Fit]:
        codes = [diagnosis.code, *diagnosis.alternatives, *DISGUISED.get(diagnosis.code, ())]
        certain = _with_codes(self._certain, codes)
        # Only the innermost frame tells two faults apart that one `main()` leads to.
        firm = [finding for finding in certain if _agrees(finding, frames[-1:])]
        if firm:
            return [Fit(finding, is_firm=True) for finding in firm]
        others = certain + _with_codes(self._suspected, codes)
        return [Fit(finding, is_firm=False) for finding in others if _agrees(finding, frames)]


def _with_codes(findings: list[Finding], codes: list[str]) -> list[Finding]:
    kept = [finding for finding in findings if finding.code in codes]
    return sorted(kept, key=lambda finding: (codes.index(finding.code), finding.span))


def _agrees(finding: Finding, frames: Sequence[Placed]) -> bool:
    """Whether a finding names one of the traceback's lines.

    One that names no backward, write or use, such as a fault in a Function's `backward`, fits any traceback.
    """
    lines = [Span(frame.file.path, frame.line, -1, frame.line, -1) for frame in frames if frame.line]
    if not lines or not (finding.stack("read") or finding.stack("written") or finding.stack("used")):
        return True
    return any(span.contains(line) for span in (finding.span, *finding.frames()) for line in lines)


@dataclass(frozen=True)
class Lead:
    basis: Basis
    place: str
    source: str
    reason: str


def from_log(frames: Sequence[Frame], placed: Sequence[Placed], reason: str) -> Iterator[Lead]:
    """The innermost frame that is the user's."""
    by_frame = {each.frame: each for each in placed}
    own = [frame for frame in frames if frame in by_frame or not is_installed(frame)]
    if not own:
        return
    frame = own[-1]
    found = by_frame.get(frame)
    if found and found.line:
        yield _lead("log", found.file, found.line, reason)
        return
    yield Lead("log", f"{frame.path}:{frame.line}", frame.source, reason)
    for caller in reversed(placed):
        if caller.line:
            yield _lead("log", caller.file, caller.line, "is the last line of the project on the way there")
            return


def from_findings(fits: Sequence[Fit], sources: Sources) -> Iterator[Lead]:
    for fit in fits[:MOST_FINDINGS]:
        finding = fit.finding
        basis = "source" if fit.is_firm else "guess"
        reason = finding.message if fit.is_firm else f"possibly {finding.message}"
        places = [(finding.span, reason)]
        for role, action in ROLES.items():
            places += [(span, action) for span in finding.stack(role)[:1]]
        for span, text in places:
            if span.path in sources:
                yield _lead(basis, sources[span.path], span.line, text)


def from_guesses(scene: Scene, known: Iterable[Lead], most: int) -> list[Lead]:
    taken = {lead.place for lead in known}
    leads = []
    for statement, reason in guesses(scene):
        if len(leads) == most:
            break
        lead = _lead("guess", statement.syntax.file, statement.line, reason)
        if lead.place not in taken:
            taken.add(lead.place)
            leads.append(lead)
    return leads


def distinct(leads: Iterable[Lead]) -> tuple[Lead, ...]:
    """Drops repeated lines. Each keeps one reason from the log, and one from the source or a guess."""
    kept: dict[tuple[str, bool], Lead] = {}
    for lead in leads:
        kept.setdefault((lead.place, lead.basis == "log"), lead)
    return tuple(kept.values())


def _lead(basis: Basis, file: SourceFile, line: int, reason: str) -> Lead:
    source = file.as_written(file.lines[line - 1]).strip()
    return Lead(basis, file.place(line), source, reason)
