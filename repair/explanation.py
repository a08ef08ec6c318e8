"""Words the readings of a program that safegrad does not patch by itself."""

from collections.abc import Iterable, Iterator, Mapping

from ..source.diffs import hunks
from ..verification.oracles.readings import meaning
from ..verification.oracles.references import Reference
from ..verification.oracles.rivals import trains_the_same
from .report import Result

MOST_DOUBTS_SHOWN = 2


def reading_lines(references: list[Reference], patches: Mapping[str, Result] | None = None) -> Iterator[str]:
    """`patches` has the patch that was found for a reading, by its name. It is None where none was looked for."""
    by_name = {reference.name: reference for reference in reversed(references)}
    shown = [reference for reference in references if by_name[reference.name] is reference]
    shown.sort(key=lambda reference: (reference.name not in (patches or ()), reference.flaw is not None))
    for reference in shown:
        name = reference.name
        if reference.is_sound and len(shown) == 1:
            continue
        yield from described(reference)
        if reference.flaw:
            continue
        if patches is None:
            yield f"   --prefer {name} judges the patch by this reading"
        elif name in patches:
            yield from _diff(patches[name])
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
    reasons = [reference.flaw.reason] if reference.flaw else [doubt.reason for doubt in reference.doubts]
    yield from (f"   but {reason}" for reason in reasons[:MOST_DOUBTS_SHOWN])


def _diff(result: Result) -> Iterator[str]:
    for hunk in hunks(result.before, result.after):
        before, after = result.before[hunk.path], result.after[hunk.path]
        yield f"   at {before.place(min(hunk.old.start, len(before.lines)))}"
        for sign, file, lines in (("-", before, hunk.old), ("+", after, hunk.new)):
            yield from (f"   {sign} {file.lines[line - 1].rstrip()}" for line in lines)
