"""The changes of a complete patch that it may do without. Each costs a run to find out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..faults.registry import SYMPTOMS
from ..source.diffs import Hunk, hunks
from ..source.text import Sources, Span
from .proposals import Fix

# Hunks that can only be taken back together.
Change = list[Hunk]


def maybe_needless(start: Sources, fixes: Sequence[Fix], last_fixes: int, patched: Sources) -> Iterator[Change]:
    """The last step cured what was left, so it is needed, unless one of its fixes does another's work."""
    pending: list[Hunk] = []
    for hunk in hunks(start, patched):
        pending += hunk.parts()
    if len(fixes) <= 1 or len(pending) <= 1:
        return

    earlier, last = fixes[:-last_fixes], fixes[-last_fixes:]
    for fix in fixes if _may_overlap(last) else earlier:
        so_far = list(hunks(start, fix.sources))
        own = [hunk for hunk in pending if any(_touches(hunk, other) for other in so_far)]
        pending = [hunk for hunk in pending if hunk not in own]
        yield from _changes(own)


def _may_overlap(together: Sequence[Fix]) -> bool:
    """One detach may cure several old graphs, and one view or write may have got two different cures."""
    if len(together) == 1:
        return False
    cures: defaultdict[tuple[Span, ...], set[str]] = defaultdict(set)
    for fix in together:
        if SYMPTOMS[fix.finding.kind].is_old_graph:
            return True
        cause = fix.finding.stack("made") or fix.finding.stack("written")
        cures[cause[:1]].add(fix.title)
    return any(len(titles) > 1 for titles in cures.values())


def _changes(of_one_fix: list[Hunk]) -> list[Change]:
    """Half of a move would drop a statement, or run it twice."""
    is_move = any(not hunk.new for hunk in of_one_fix)
    if is_move:
        return [of_one_fix]
    return [[hunk] for hunk in of_one_fix]


def _touches(first: Hunk, second: Hunk) -> bool:
    """In the old file, where an insertion has no lines."""
    if first.path != second.path:
        return False
    return first.old.start == second.old.start or not set(first.old).isdisjoint(second.old)
