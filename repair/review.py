"""Lets someone accept a patch part by part."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

from ..source.diffs import Hunk, hunks, undo
from ..source.text import Sources, apply_edits, changed_files
from ..verification.verdicts import Verdict
from .report import Result


class Reviewer(Protocol):
    def choose(self, alternatives: Sequence[Result]) -> int:
        """The index of one of several verified patches that train differently."""
        ...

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
    result: Result, stages: Sequence[tuple[int, Sources]], reviewer: Reviewer, judge: Callable[[Sources], Verdict]
) -> Result:
    """`stages` has, for each fix in turn, the index of its finding and the sources once it was made."""
    parts = _parts(result, stages)
    declined = [index for index in parts if not reviewer.accepts(_part(result, parts, index))]
    if not declined:
        return result
    if len(declined) == len(parts):
        return Result("not fixed", "not fixed: the patch was declined", result.findings)
    subset = _without(result, [hunk for index in declined for hunk in parts[index]])
    if not all(file.parses() for file in changed_files(result.before, subset)):
        return Result("not fixed", "not fixed: the accepted part does not parse without the rest", result.findings)
    verdict = judge(subset)
    if not verdict.is_accepted:
        return Result("not fixed", f"not fixed: the accepted part alone is {verdict}", result.findings, verdict=verdict)
    fixes = {index: "the same patch" if index in declined else title for index, title in result.fixes.items()}
    return replace(result, summary=str(verdict), verdict=verdict, fixes=fixes, after=subset)


def _part(result: Result, parts: dict[int, list[Hunk]], index: int) -> Result:
    """Findings that have no lines of their own are shown with the last part."""
    number = list(parts).index(index) + 1
    indices = [i for i in range(len(result.findings)) if i == index or (i not in parts and number == len(parts))]
    position = f"part {number} of {len(parts)}: the verdict is for all parts together; a subset is verified again"
    return replace(
        result,
        findings=tuple(result.findings[i] for i in indices),
        fixes={place: result.fixes[i] for place, i in enumerate(indices)},
        details=(position,) if len(parts) > 1 else (),
        after=_without(result, [hunk for other, found in parts.items() if other != index for hunk in found]),
    )


def _without(result: Result, unwanted: list[Hunk]) -> Sources:
    return apply_edits(result.after, [undo(hunk, result.before, result.after) for hunk in unwanted])


def _parts(result: Result, stages: Sequence[tuple[int, Sources]]) -> dict[int, list[Hunk]]:
    """Each changed stretch belongs to the fix that gave it its final text."""

    def change(hunk: Hunk, sources: Sources) -> object:
        return (
            hunk.path,
            hunk.old.start,
            hunk.old.stop,
            sources[hunk.path].lines[hunk.new.start - 1 : hunk.new.stop - 1],
        )

    changes = [(index, [change(hunk, sources) for hunk in hunks(result.before, sources)]) for index, sources in stages]
    parts: dict[int, list[Hunk]] = {}
    for hunk in hunks(result.before, result.after):
        owner = next((index for index, made in changes if change(hunk, result.after) in made), stages[-1][0])
        parts.setdefault(owner, []).append(hunk)
    return parts
