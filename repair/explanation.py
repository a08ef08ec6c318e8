"""Words the readings of a program, and the patches that follow them."""

from collections.abc import Iterable, Iterator, Mapping

from ..source.diffs import hunks
from ..source.text import Sources
from ..verification.readings.names import meaning
from ..verification.readings.references import Reference
from ..verification.readings.rivals import trains_the_same
from .report import Result

MOST_DOUBTS_SHOWN = 2


def reading_lines(references: list[Reference], patches: Mapping[str, Result] | None = None) -> Iterator[str]:
    """`patches` has the patch that was found for a reading, by its name.

    It is None where none was looked for.
    """

    def rank(reference: Reference) -> tuple[bool, bool]:
        has_patch = patches is not None and reference.name in patches
        return not has_patch, reference.flaw is not None

    first_by_name: dict[str, Reference] = {}
    for reference in references:
        first_by_name.setdefault(reference.name, reference)

    for reference in sorted(first_by_name.values(), key=rank):
        if reference.is_sound and len(first_by_name) == 1:
            continue
        yield from described(reference)
        if not reference.flaw:
            yield from _advice(reference, patches)


def _advice(reference: Reference, patches: Mapping[str, Result] | None) -> Iterator[str]:
    name = reference.name
    if patches is None:
        yield f"   --prefer {name} judges the patch by this reading"
    elif name in patches:
        yield from change_lines(patches[name].before, patches[name].after)
        yield f"   --prefer {name} takes this patch"
    elif reference.is_sound:
        yield "   which holds up, but no codemod found its patch; `safegrad verify` can judge one of yours"
    else:
        yield f"   no codemod found its patch; `safegrad verify --prefer {name}` can judge one of yours"


def other_sound_readings(followed: Reference, references: Iterable[Reference]) -> Iterator[str]:
    for other in references:
        if other.is_sound and other.name != followed.name and not trains_the_same(followed, other):
            yield f"another reading holds too, and trains differently: {meaning(other.name)}"


def described(reference: Reference) -> Iterator[str]:
    yield f"reading: {meaning(reference.name)}"
    if reference.flaw:
        yield f"   but {reference.flaw.reason}"
        return
    for doubt in reference.doubts[:MOST_DOUBTS_SHOWN]:
        yield f"   but {doubt.reason}"


def change_lines(before: Sources, after: Sources) -> Iterator[str]:
    """A diff without context."""
    for hunk in hunks(before, after):
        old = before[hunk.path]
        new = after[hunk.path]
        # What is appended to a file starts past its last line.
        yield f"   at {old.place(min(hunk.old.start, len(old.lines)))}"
        for line in hunk.old:
            yield f"   - {old.lines[line - 1].rstrip()}"
        for line in hunk.new:
            yield f"   + {new.lines[line - 1].rstrip()}"


def joined_titles(titles: Iterable[str]) -> str:
    """Each title once, in order."""
    return ", and ".join(dict.fromkeys(titles))
