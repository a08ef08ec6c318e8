"""Explains what a live watch has seen, with no second run: the finding, and the edit that `fix` would try first."""

import contextlib
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..analysis import static
from ..analysis.findings import Finding
from ..codemods.candidate import Candidate
from ..codemods.registry import candidates
from ..faults.compiled.rule import COMPILED_ONLY
from ..faults.diagnosis import findings_for
from ..faults.illegal_write.rule import LEAF, VIEW
from ..faults.overwritten.rule import OVERWRITTEN
from ..faults.registry import SYMPTOMS
from ..faults.stale_graph.rule import OLD_GRAPHS
from ..probe.protocol import Failure, Fault, Incident, Stack
from ..probe.vocabulary import OTHER, Fact, Role
from ..repair.selection import selected
from ..repair.settings import Settings
from ..repair.wording.causes import neighbour_of
from ..source.diffs import hunks
from ..source.text import Sources, apply_edits, changed_files
from . import leads
from .crashes import carried_state, compiled_findings, old_value, with_tensor_named
from .guesses import scene_of
from .logs.explanation import MOST_GUESSES
from .logs.tracebacks import Raised
from .messages import diagnose
from .recovered_sites import with_sites
from .statements import statement_at, statements_of

MOST_OTHER_EDITS = 2


@dataclass(frozen=True)
class Suggestion:
    """The edit that `fix` would try first. Nothing can be run again here, so nothing has verified it."""

    title: str
    patched: Sources = field(repr=False)
    covered: tuple[int, ...]  # the findings that it is for, by index
    others: tuple[str, ...]  # further edits for the first of them, each with its place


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
    if suggested := _suggestion(found, sources, is_guess):
        return replace(explanation, suggestion=suggested)
    if failure and not incident["faults"] and not first.stack("made"):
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
        return lines.isdisjoint((str(span.path), span.line) for span in finding.frames())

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


def _suggestion(findings: Sequence[Finding], sources: Sources, is_guess: bool) -> Suggestion | None:
    """The likeliest edit for the first finding, together with the same edit for any other finding that needs it."""
    found = _likeliest_edits(findings[0], sources, is_guess)
    if not found:
        return None
    (candidate, patched), *others = found
    elsewhere = tuple(_elsewhere(patched, others, sources))

    edits = candidate.edits
    covered = [0]
    for index, finding in enumerate(findings[1:], 1):
        likeliest = _likeliest_edits(finding, sources, is_guess)[:1]
        for alike in (each for each, _ in likeliest if each.title == candidate.title):
            with contextlib.suppress(ValueError):  # The edits overlap.
                joint = apply_edits(sources, edits + alike.edits)
                if all(file.parses() for file in changed_files(sources, joint)):
                    patched, edits = joint, edits + alike.edits
                    covered.append(index)
    return Suggestion(candidate.title, patched, tuple(covered), elsewhere)


def _elsewhere(first: Sources, others: list[tuple[Candidate, Sources]], sources: Sources) -> Iterator[str]:
    """The titles of the edits that change other lines. Without a second run, nothing tells which is right."""
    seen = {_place_of_edit(sources, first)}
    for candidate, patched in others:
        place = _place_of_edit(sources, patched)
        if place not in seen and len(seen) <= MOST_OTHER_EDITS:
            seen.add(place)
            yield f"{candidate.title}, at {place}"


def _place_of_edit(sources: Sources, patched: Sources) -> str:
    """The place of an edit's last change. Its first may be only an import."""
    *_, last = hunks(sources, patched)
    return sources[last.path].place(last.old.start if last.old else neighbour_of(last, sources, patched))


def _likeliest_edits(finding: Finding, sources: Sources, is_guess: bool) -> list[tuple[Candidate, Sources]]:
    """The edits for a finding, the likeliest first.

    `fix` would run them to choose between `h.detach()` and computing `h` again. Here only the finding's facts can tell.
    """
    if not _shows_enough(finding, is_guess):
        return []
    if _is_last_chance(finding):
        finding = replace(finding, facts={**finding.facts, "trains": True, "needs_freed": finding.facts.get("freed")})
    facts = finding.facts
    is_derived = finding.expressions("outdated") and not facts.get("carried") and facts.get("has_trained")
    found = [each for each in candidates(finding, sources) if _is_supported(each[0], finding)]
    return sorted(found, key=lambda each: bool(is_derived) and each[0].gives in ("detached", "cut"))


def _is_last_chance(finding: Finding) -> bool:
    """Whether the weights behind a stale value learn through the backward that has failed, or not at all."""
    facts = finding.facts
    return bool(facts.get("is_owned")) and not facts.get("has_trained") and not facts.get("carried")


def _is_supported(candidate: Candidate, finding: Finding) -> bool:
    """Whether what the run has shown leaves room for this edit."""
    facts = finding.facts
    if candidate.gives == "connected":
        return bool(facts.get("by_grad"))
    if not _is_last_chance(finding):
        return True
    # Any edit that lets one loss have two backward passes counts it twice.
    is_same_loss = facts.get("user") == "backward" and bool(finding.stack("spent")) and not facts.get("by_grad")
    return not is_same_loss and candidate.gives not in ("detached", "cut")


def _shows_enough(finding: Finding, is_guess: bool) -> bool:
    """Whether enough is known to suggest an edit. A blind guess could make the program run and train nothing."""
    if finding.kind == OVERWRITTEN:
        return bool(finding.expressions("reads") or finding.expressions("results"))
    # Out of place, the update of a weight is lost.
    if finding.kind == LEAF:
        return "reading" in finding.facts
    # The write went to the view's base, and only a later read of the view was refused.
    if finding.kind == VIEW and finding.stack("used"):
        return False
    # Only a trace tells a constant from a value through which weights learn. State is detached either way.
    if finding.kind in OLD_GRAPHS and is_guess:
        return bool(finding.facts.get("carried"))
    return True
