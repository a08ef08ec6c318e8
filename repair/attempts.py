"""The candidate programs that the repair of one program has run, under any reading."""

from ..source.text import SourceFile, Sources, changed_files
from .settings import Progress

MOST_CANDIDATES = 12
# A patch that has grown past this many fixes is getting somewhere, and each further one earns more candidates.
USUAL_FIXES = 3
EARNED_BY_A_FIX = 3
# One reading must not use up the candidates of those that are searched after it.
KEPT_FOR_A_READING = 2
MOST_READINGS_KEPT_FOR = 3

# The files that a candidate changes.
Changes = tuple[SourceFile, ...]


class Attempts:
    def __init__(self, original: Sources, progress: Progress) -> None:
        self.original = original
        self.progress = progress
        self.tried: set[Changes] = set()
        self.readings_to_come = 0
        self.is_exhausted = False  # whether a candidate had to be left untried

    def changes(self, sources: Sources) -> Changes:
        return tuple(changed_files(self.original, sources))

    def admits(self, sources: Sources, fixes_so_far: int) -> bool:
        """A program that has been run costs nothing to hold against another reading."""
        most = MOST_CANDIDATES + EARNED_BY_A_FIX * max(fixes_so_far - USUAL_FIXES, 0)
        most -= KEPT_FOR_A_READING * min(self.readings_to_come, MOST_READINGS_KEPT_FOR)
        if len(self.tried) < most or self.changes(sources) in self.tried:
            return True
        self.is_exhausted = True
        return False

    def note(self, sources: Sources, title: str, place: str) -> None:
        changes = self.changes(sources)
        if changes not in self.tried:
            self.tried.add(changes)
            self.progress(f"trying: {title} at {place}")
