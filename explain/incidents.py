"""Explains what a live watch has seen, with no second run: the finding, and the edit that `fix` would try first."""

import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..analysis import static
from ..analysis.findings import Finding
from ..faults.compiled.rule import COMPILED_ONLY
from ..faults.diagnosis import findings_for
from ..faults.registry import SYMPTOMS
from ..probe.protocol import Failure, Fault, Incident, Stack
from ..probe.vocabulary import OTHER, Fact, Role
from ..repair.selection import selected
from ..repair.settings import Settings
from ..source.text import Sources
from . import leads
from .crashes import carried_state, compiled_findings, old_value, with_tensor_named
from .guesses import scene_of
from .logs.explanation import MOST_GUESSES
from .logs.tracebacks import Raised
from .messages import diagnose
from .recovered_sites import with_sites
from .statements import statement_at, statements_of
from .suggestions import Suggestion, suggestion


@dataclass(frozen=True)
class Explanation:
    findings: tuple[Finding, ...]
    step: int
    sources: Sources = field(repr=False)
    suggestion: Suggestion | None = None
    is_crash: bool = False
    is_possible: bool = False  # whether only a second run could tell that it does any harm
    is_guess: bool = False  # whether it is only what the source suggests for such an error


def explained(incident: Incident, sources: Sources, settings: Settings) -> Explanation | None:
    """The findings behind an incident, and an edit to suggest. None if the user's settings ignore them."""
    failure = incident["failure"]
    found = [with_sites(finding, sources) for finding in findings_for(sources, incident["faults"], None)]
    is_guess = False
    if failure and not found:
        found = _untraced(incident, failure, sources)
        is_guess = not _is_raised_at_the_fault(failure)
    found = selected(found, sources, settings)
    if not found:
        return None

    first = found[0]
    step = first.step or (failure["step"] if failure else 1)
    explanation = Explanation(tuple(found), step, sources, is_crash=bool(failure), is_guess=is_guess)
    explanation = replace(explanation, is_possible=not failure and bool(first.facts.get("possible")))
    if suggested := suggestion(found, sources, is_guess):
        return replace(explanation, suggestion=suggested)
    if failure:
        first = replace(first, notes=(*first.notes, *_suspects(first, failure, sources)))
        return replace(explanation, findings=(first, *found[1:]))
    return explanation


def _untraced(incident: Incident, failure: Failure, sources: Sources) -> list[Finding]:
    """The findings for a crash in a step that was not traced, from the firmest evidence that there is."""
    post_mortem = incident["post_mortem"]
    if post_mortem and (carried := carried_state(post_mortem, failure, sources)):
        return [with_sites(finding, sources) for finding in carried]

    old = old_value(post_mortem, failure, sources) if post_mortem else []
    static = _from_source(failure, incident["is_compiled"], sources)
    # The source may have other faults than the one that has crashed.
    agreeing = [finding for finding in static if all(finding.kind == each.kind for each in old)]
    if found := agreeing or old or compiled_findings(incident, sources):
        return found
    found = _from_exception(failure, sources)
    return [with_tensor_named(finding, post_mortem, sources) for finding in found] if post_mortem else found


def _from_source(failure: Failure, is_compiled: bool, sources: Sources) -> list[Finding]:
    """The static findings that would raise this error."""

    def fits(finding: Finding) -> bool:
        symptom = SYMPTOMS[finding.kind]
        if symptom.is_compilers:
            return is_compiled
        return failure["kind"] in (finding.kind, *symptom.raises_as)

    lines = {(place[0], place[1]) for place in failure["stack"]}

    def is_far(finding: Finding) -> bool:
        spans = (span for stack in finding.stacks.values() for span in stack)
        return lines.isdisjoint((str(span.path), span.line) for span in spans)

    for find in (static.static_findings, static.suspicions):
        if found := sorted(filter(fits, find(sources)), key=is_far):
            return [replace(found[0], step=failure["step"])]
    return []


def _is_raised_at_the_fault(failure: Failure) -> bool:
    """Whether the line that raised is itself the fault, as `weight += 1` on a leaf is.

    `loss.backward()` can raise the same errors, as when it adds to an expanded gradient, and is then not the cause.
    """
    if failure["kind"] == OTHER or SYMPTOMS[failure["kind"]].located_by[0] not in ("written", "used"):
        return False
    return not any(".backward(" in linecache.getline(path, line) for path, line, *_ in failure["stack"][:1])


def _from_exception(failure: Failure, sources: Sources) -> list[Finding]:
    """A finding made from the traceback alone, for when nothing else explains the crash."""
    kind = COMPILED_ONLY if failure["kind"] == OTHER else failure["kind"]
    stacks: dict[Role, Stack] = {"raised": failure["stack"]}
    if _is_raised_at_the_fault(failure):
        stacks = {"written" if SYMPTOMS[kind].located_by[0] == "written" else "used": failure["stack"]}
    facts: dict[Fact, Any] = {"error": failure["message"], "was": failure["kind"]}
    fault = Fault(kind=kind, step=failure["step"], iteration=failure["iteration"], stacks=stacks, sites={}, facts=facts)
    return [with_sites(finding, sources) for finding in findings_for(sources, [fault], None)]


def _suspects(finding: Finding, failure: Failure, sources: Sources) -> Iterator[str]:
    """The lines that `safegrad explain` would guess from the traceback."""
    diagnosis = diagnose(Raised("RuntimeError", [failure["message"]]))
    if diagnosis is None:
        return
    statements = statements_of(sources)
    frames = [(sources[Path(path)], line) for path, line, *_ in failure["stack"] if Path(path) in sources]
    named = [statement for file, line in frames if (statement := statement_at(statements, file, line))]
    scene = scene_of(replace(diagnosis, code=finding.code), statements, named)
    for lead in leads.from_guesses(scene, (), MOST_GUESSES):
        guess = f"a guess: {lead.place} "
        if not any(note.startswith(guess) for note in finding.notes):
            yield f"{guess}`{lead.source}` {lead.reason}"
