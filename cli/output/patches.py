"""Words the part of a patch that belongs to one cause, and finds the line to head it with."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace

from ...repair.causes import Cause, indentation, neighbour_of
from ...repair.report import Result
from ...source.diffs import Hunk, span_before
from ...source.text import Sources, Span

IMPORTS = ("import ", "from ")


def line_to_change(cause: Cause, result: Result, sources: Sources) -> Span:
    """The finding's own place, unless the patch lies elsewhere."""
    own = cause.findings[0].span
    _, after = result.patch
    edits = [change for change in cause.changes if not _adds_imports(change, after)]
    changed = [_in_original(change, result, sources) for change in edits]
    if not changed:
        return own

    evidence = [finding.span for finding in cause.findings]
    for stack in cause.findings[0].stacks.values():
        evidence += stack[:1]
    for span in evidence:
        if any(place.path == span.path and place.line <= span.line <= place.end_line for place in changed):
            return span
    first = changed[0]
    return replace(first, column=indentation(sources[first.path].lines[first.line - 1]))


def change_rows(cause: Cause, result: Result, sources: Sources) -> Iterator[tuple[str, str]]:
    """Each row's label and text. The label is "at", "-", "+", or empty for a line that stays."""
    blocks = _joined(cause.changes)
    for block in blocks:
        if len(blocks) > 1:
            place = _in_original(block, result, sources)
            yield "at", sources[place.path].place(place.line)
        rows = _rows(block, *result.patch)
        dedented = textwrap.dedent("\n".join(text for _, text in rows)).split("\n")
        yield from zip((label for label, _ in rows), dedented, strict=True)


def _rows(change: Hunk, before: Sources, after: Sources) -> list[tuple[str, str]]:
    old = before[change.path].lines
    new = after[change.path].lines
    rows = [("-", old[line - 1].rstrip()) for line in change.old]
    rows += [("+", new[line - 1].rstrip()) for line in change.new]
    if change.old:
        return rows
    neighbour = neighbour_of(change, before, after)
    context = ("", old[neighbour - 1].rstrip())
    return [context, *rows] if neighbour < change.old.start else [*rows, context]


def _joined(changes: tuple[Hunk, ...]) -> list[Hunk]:
    """Adjacent changes as one."""
    blocks: list[Hunk] = []
    for change in changes:
        if not blocks or (blocks[-1].path, blocks[-1].old.stop) != (change.path, change.old.start):
            blocks.append(change)
            continue
        last = blocks.pop()
        old = range(last.old.start, change.old.stop)
        new = range(last.new.start, change.new.stop)
        blocks.append(Hunk(change.path, old, new))
    return blocks


def _in_original(change: Hunk, result: Result, sources: Sources) -> Span:
    """The patch for an earlier program may have moved its lines."""
    before, after = result.patch
    lines = change.old or [neighbour_of(change, before, after)]
    return span_before(Span(change.path, lines[0], -1, lines[-1], -1), sources, before)


def _adds_imports(change: Hunk, after: Sources) -> bool:
    added = (after[change.path].lines[line - 1].strip() for line in change.new)
    return not change.old and all(line.startswith(IMPORTS) for line in added if line)
