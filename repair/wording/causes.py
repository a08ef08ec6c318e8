"""Groups a result's findings by their cause, and gives each cause its part of the patch.

The search needs each finding by itself, to tell whether a candidate helped. A reader does not.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...analysis.findings import Finding
from ...source.diffs import Hunk, hunks
from ...source.text import Sources, Span
from ..report import SAME_PATCH, Result

SourceLine = tuple[Path, int]


@dataclass(frozen=True)
class Cause:
    findings: tuple[Finding, ...]  # the first one stands for them all
    fix: str | None = None  # what the patch does about it
    changes: tuple[Hunk, ...] = ()  # from `before` to `after`


def one_for_each_cause(findings: Iterable[Finding]) -> list[Finding]:
    """Before there is a patch."""
    return [cause.findings[0] for cause in causes(Result("found", "", tuple(findings)))]


def merged(result: Result) -> Result:
    """The result with one finding for each cause."""
    found = causes(result)
    fixes = {index: cause.fix for index, cause in enumerate(found) if cause.fix}
    return replace(result, findings=tuple(cause.findings[0] for cause in found), fixes=fixes)


def causes(result: Result) -> list[Cause]:
    changes = _changes_by_finding(result)
    links = [_links(result, index, changes) for index in range(len(result.findings))]
    groups = _connected(links)

    # With one edit in all, it is that which cures the findings that have none of their own.
    edited = [group for group in groups if changes.keys() & group]
    if len(edited) == 1:
        cured = [group for group in groups if group in edited or group[0] in result.fixes]
        others = [group for group in groups if group not in cured]
        groups = sorted([sorted(index for group in cured for index in group), *others])
    return [_cause(result, group, changes) for group in groups]


def _cause(result: Result, group: list[int], changes: dict[int, list[Hunk]]) -> Cause:
    def rank(index: int) -> tuple[bool, Span]:
        return index not in changes, result.findings[index].span

    findings = tuple(result.findings[index] for index in sorted(group, key=rank))
    own = {change for index in group for change in changes.get(index, ())}
    in_order = sorted(own, key=lambda change: (change.path, change.old.start, change.new.start))
    return Cause(findings, _title(result, group, in_order), tuple(in_order))


def _title(result: Result, group: list[int], changes: list[Hunk]) -> str | None:
    titles = [result.fixes[index] for index in group if index in result.fixes]
    if not titles:
        return None
    # `fixes` has only the first title of a finding that took several rewrites.
    members = {id(result.findings[index]) for index in group}
    rewrites = [rewrite for rewrite in result.rewrites if id(rewrite.finding) in members]
    before, _ = result.patch
    kept = {line for change in changes for line in _old_lines(change)}
    if len(rewrites) > 1:
        needed = [each for each in rewrites if kept & _lines_changed(before, each.before, each.after)]
        titles = [rewrite.title for rewrite in needed] or titles
    own = [title for title in dict.fromkeys(titles) if title != SAME_PATCH]
    return ", and ".join(own) or SAME_PATCH


def _links(result: Result, index: int, changes: dict[int, list[Hunk]]) -> set[Hashable]:
    """Findings that have one of these in common have one cause."""
    links: set[Hashable] = set(changes.get(index, ()))
    origin = _origin(result.findings[index])
    if origin:
        # A finding that stays must not hide behind one that is fixed.
        links.add((origin, index in result.fixes))
    return links


def _origin(finding: Finding) -> Hashable | None:
    """The stale value, or the write."""
    if finding.stack("spent") or finding.stack("stepped"):
        return finding.stack("made") or None
    written = finding.stack("written")
    if not written:
        return None
    # One call of a container runs the writes of all its layers.
    return written[0], finding.stack("module")[:1]


def _connected(links: Sequence[set[Hashable]]) -> list[list[int]]:
    """The indices of the sets, grouped wherever a chain of common members joins them."""
    groups = [[index] for index in range(len(links))]
    first_with: dict[Hashable, int] = {}
    for index, own in enumerate(links):
        for link in own:
            earlier = groups[first_with.setdefault(link, index)]
            later = groups[index]
            if earlier is not later:
                earlier += later
                for member in later:
                    groups[member] = earlier
    return [sorted(group) for index, group in enumerate(groups) if index == min(group)]


def _changes_by_finding(result: Result) -> dict[int, list[Hunk]]:
    """A change belongs to each finding whose rewrite touched its lines."""
    before, after = result.patch
    indices = {id(finding): index for index, finding in enumerate(result.findings)}
    touched: dict[int, set[SourceLine]] = {}
    for rewrite in result.rewrites:
        if id(rewrite.finding) in indices:
            lines = touched.setdefault(indices[id(rewrite.finding)], set())
            lines |= _lines_changed(before, rewrite.before, rewrite.after)
    if not touched:
        return {}

    changes: dict[int, list[Hunk]] = {}
    for change in _parts(before, after):
        lines = _old_lines(change)
        owners = [index for index in touched if touched[index] & lines]
        for index in owners or list(touched)[-1:]:
            changes.setdefault(index, []).append(change)
    return changes


def _lines_changed(start: Sources, before: Sources, after: Sources) -> set[SourceLine]:
    """The lines of `start` that get a new text between two later versions."""
    earlier = {_effect(change, before) for change in _parts(start, before)}
    lines: set[SourceLine] = set()
    for change in _parts(start, after):
        if _effect(change, after) not in earlier:
            lines |= _old_lines(change)
    return lines


def _parts(before: Sources, after: Sources) -> Iterator[Hunk]:
    for hunk in hunks(before, after):
        yield from hunk.parts()


def _effect(change: Hunk, sources: Sources) -> Hashable:
    lines = sources[change.path].lines
    return change.path, change.old.start, tuple(lines[line - 1] for line in change.new)


def _old_lines(change: Hunk) -> set[SourceLine]:
    """An insertion counts as a line of its own, apart from the one below it."""
    return {(change.path, line) for line in change.old or [-change.old.start]}


def neighbour_of(insertion: Hunk, before: Sources, after: Sources) -> int:
    """The old line that new ones stand beside: the one below if it is of their block, else the one above."""
    old = before[insertion.path].lines
    added = [after[insertion.path].lines[line - 1] for line in insertion.new]
    depth = min((indentation(line) for line in added if line.strip()), default=0)
    below = insertion.old.start
    if below <= len(old) and old[below - 1].strip() and indentation(old[below - 1]) == depth:
        return below
    above = (line for line in range(below - 1, 0, -1) if old[line - 1].strip())
    return next(above, 1)


def indentation(line: str) -> int:
    return len(line) - len(line.lstrip())
