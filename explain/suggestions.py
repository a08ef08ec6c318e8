"""The edit that `fix` would try first. It is shown where nothing can be run again, so nothing has verified it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..analysis.findings import Finding
from ..codemods.candidate import Candidate
from ..codemods.registry import candidates
from ..faults.illegal_write.rule import LEAF
from ..faults.overwritten.rule import OVERWRITTEN
from ..faults.stale_graph.rule import OLD_GRAPHS
from ..repair.wording.causes import neighbour_of
from ..source.diffs import hunks
from ..source.text import Sources, apply_edits, changed_files

MOST_OTHER_EDITS = 2


@dataclass(frozen=True)
class Suggestion:
    title: str
    patched: Sources = field(repr=False)
    covered: tuple[int, ...]  # the findings that it is for, by index
    others: tuple[str, ...]  # further edits for the first of them, each with its place


def suggestion(findings: Sequence[Finding], sources: Sources, is_guess: bool) -> Suggestion | None:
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
    facts = finding.facts
    is_derived = finding.expressions("outdated") and not facts.get("carried") and facts.get("has_trained")
    found = [each for each in candidates(finding, sources) if each[0].gives != "connected" or facts.get("by_grad")]
    return sorted(found, key=lambda each: bool(is_derived) and each[0].gives in ("detached", "cut"))


def _shows_enough(finding: Finding, is_guess: bool) -> bool:
    """Whether enough is known to suggest an edit. A blind guess could make the program run and train nothing."""
    if finding.kind == OVERWRITTEN:
        return bool(finding.expressions("reads") or finding.expressions("results"))
    # Out of place, the update of a weight is lost.
    if finding.kind == LEAF:
        return "reading" in finding.facts
    # Only a trace tells a constant from a value through which weights learn. State is detached either way.
    if finding.kind in OLD_GRAPHS and is_guess:
        return bool(finding.facts.get("carried"))
    return True
