"""A patch that was found for one reading, worded as a result."""

from collections.abc import Container
from dataclasses import dataclass, replace

from ...analysis.findings import Finding
from ...source.text import Sources
from ...verification.readings.names import meaning
from ...verification.readings.references import Doubt, Reference
from ..report import SAME_PATCH, Result, Rewrite
from ..review import Stage
from ..wording.all_clear import cut_short
from ..wording.explanation import assumption_lines, described
from ..wording.siblings import sibling_notes
from .growing import Patch


@dataclass(frozen=True)
class Offer:
    result: Result
    reference: Reference
    stages: tuple[Stage, ...]


def offer_of(found: list[Finding], start: Sources, patch: Patch, reference: Reference) -> Offer:
    """Matches each fix with its finding."""
    found = list(found)
    titles: dict[int, str] = {}
    stages = []
    rewrites: list[Rewrite] = []
    for fix in patch.fixes:
        # Some findings show only once others are fixed.
        if all(known.kind != fix.finding.kind for known in found):
            found.append(fix.finding)
        index = _closest(fix.finding, found, titles)
        titles.setdefault(index, fix.title)
        stages.append((index, fix.sources))
        before = rewrites[-1].after if rewrites else start
        # The finished patch lacks the changes that turned out to be needless.
        after = patch.sources if fix is patch.fixes[-1] else fix.sources
        rewrites.append(Rewrite(found[index], fix.title, before, after))
    fixes = {index: titles.get(index, SAME_PATCH) for index in range(len(found))}

    verdict = patch.verdict
    if verdict.awaits_choice and reference.is_sound:
        reference = reference.doubted(Doubt(verdict.reason))
    details = []
    if verdict.status == "choice":
        details.append(f"as you chose: {meaning(reference.name)}")
    details += assumption_lines(verdict)
    details += cut_short(reference.completed().run)

    result = Result(
        verdict.status,
        str(verdict),
        findings=tuple(found),
        details=tuple(details),
        fixes=fixes,
        verdict=verdict,
        before=start,
        after=patch.sources,
        rewrites=tuple(rewrites),
    )
    if verdict.is_accepted:
        result = replace(result, details=(*details, *sibling_notes(result, reference)))
    return Offer(result, reference, tuple(stages))


def _closest(finding: Finding, found: list[Finding], matched: Container[int]) -> int:
    """The index of the nearest finding of the same kind.

    Those on the same line come first, and then those that have no fix yet.
    """

    def rank(index: int) -> tuple[bool, bool, bool, int]:
        span = found[index].span
        is_elsewhere = span.path != finding.span.path
        distance = abs(span.line - finding.span.line)
        return is_elsewhere or distance > 0, index in matched, is_elsewhere, distance

    same_kind = [index for index, known in enumerate(found) if known.kind == finding.kind]
    return min(same_kind, key=rank)


def as_question(offer: Offer) -> Result:
    summary, *details = described(offer.reference)
    return replace(offer.result, summary=summary, details=tuple(details))
