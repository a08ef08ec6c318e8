"""Lets someone accept a patch part by part."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

from ..source.diffs import Hunk, hunks, undo
from ..source.text import Sources, apply_edits, changed_files
from ..verification.verdicts import Verdict
from .report import SAME_PATCH, Result

# For one fix, the index of its finding and the sources once it was made.
Stage = tuple[int, Sources]
# The hunks of a patch, by the index of the finding that they fix.
Parts = dict[int, list[Hunk]]


class Reviewer(Protocol):
    def accepts(self, part: Result) -> bool:
        """Whether to keep the change from `part.before` to `part.after`."""
        ...


@runtime_checkable
class Decider(Protocol):
    """A reviewer that has this method too is asked which reading was meant."""

    def decide(self, readings: Sequence[Result]) -> int | None:
        """The index of one of several patches that only the user can call right, or None."""
        ...


def reviewed(
    result: Result,
    stages: Sequence[Stage],
    reviewer: Reviewer,
    judge: Callable[[Sources], Verdict],
) -> Result:
    """The result with only the parts that the reviewer accepts, if those hold up by themselves."""
    parts = _parts(result, stages)
    declined = [index for index in parts if not reviewer.accepts(_part(result, parts, index))]
    if not declined:
        return result
    if len(declined) == len(parts):
        return _not_fixed(result, "the patch was declined")

    subset = _without(result, parts, declined)
    if not all(file.parses() for file in changed_files(result.before, subset)):
        return _not_fixed(result, "the accepted part does not parse without the rest")
    verdict = judge(subset)
    if not verdict.is_accepted:
        return _not_fixed(result, f"the accepted part alone is {verdict}", verdict)

    fixes = dict(result.fixes)
    for index in fixes.keys() & declined:
        fixes[index] = SAME_PATCH
    return replace(result, summary=str(verdict), verdict=verdict, fixes=fixes, after=subset)


def _not_fixed(result: Result, reason: str, verdict: Verdict | None = None) -> Result:
    return Result("not fixed", f"not fixed: {reason}", result.findings, verdict=verdict)


def _part(result: Result, parts: Parts, index: int) -> Result:
    """One part of the patch, as a result of its own."""
    number = list(parts).index(index) + 1
    shown = {index}
    if number == len(parts):
        # Findings that have no lines of their own are shown with the last part.
        shown |= set(range(len(result.findings))) - parts.keys()
    indices = sorted(shown)

    caveat = "the verdict is for all parts together; a subset is verified again"
    details = (f"part {number} of {len(parts)}: {caveat}",) if len(parts) > 1 else ()
    other_parts = [other for other in parts if other != index]
    return replace(
        result,
        findings=tuple(result.findings[each] for each in indices),
        fixes=dict(enumerate(result.fixes[each] for each in indices)),
        details=details,
        after=_without(result, parts, other_parts),
    )


def _without(result: Result, parts: Parts, unwanted: list[int]) -> Sources:
    edits = []
    for index in unwanted:
        for hunk in parts[index]:
            edits.append(undo(hunk, result.before, result.after))
    return apply_edits(result.after, edits)


def _parts(result: Result, stages: Sequence[Stage]) -> Parts:
    """Each hunk belongs to the fix that gave it its final text."""
    changes_by_stage = []
    for index, sources in stages:
        changes = [_change(hunk, sources) for hunk in hunks(result.before, sources)]
        changes_by_stage.append((index, changes))

    parts: Parts = {}
    for hunk in hunks(result.before, result.after):
        final = _change(hunk, result.after)
        owners = (index for index, changes in changes_by_stage if final in changes)
        last_index, _ = stages[-1]
        parts.setdefault(next(owners, last_index), []).append(hunk)
    return parts


def _change(hunk: Hunk, sources: Sources) -> object:
    """Names a hunk by its old place and its new text, since other fixes shift its new place."""
    new_lines = sources[hunk.path].lines[hunk.new.start - 1 : hunk.new.stop - 1]
    return hunk.path, hunk.old.start, hunk.old.stop, new_lines
