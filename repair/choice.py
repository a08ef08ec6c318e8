"""Repairs one program against each of its readings, and chooses among the patches or leaves that to the user."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ..analysis.findings import Finding
from ..faults.diagnosis import findings
from ..source.diffs import patch_size
from ..source.text import Sources
from ..verification.comparing.agreement import agree
from ..verification.judge import Judge
from ..verification.oracles.readings import meaning
from ..verification.oracles.references import Doubt, Reference
from ..verification.oracles.rivals import trains_the_same
from ..verification.verdicts import ObligationName, Verdict, unmet
from .all_clear import cut_short
from .explanation import described, reading_lines
from .report import Result
from .review import Decider, Reviewer, reviewed
from .search import Patch, Refusal, Search
from .selection import selected
from .settings import Progress, Settings

MOST_REFUSALS_SHOWN = 3


@dataclass(frozen=True)
class Offer:
    result: Result
    reference: Reference
    stages: tuple[tuple[int, Sources], ...]  # see `review.reviewed`


class Repair:
    def __init__(
        self,
        judge: Judge,
        start: Sources,
        settings: Settings,
        progress: Progress,
        harm: Callable[[Sources], Verdict | None],
        reviewer: Reviewer | None,
    ) -> None:
        """`harm` says what a patch would break in the project's other programs."""
        self.judge, self.examination, self.start = judge, judge.examination, start
        self.settings, self.progress, self.harm, self.reviewer = settings, progress, harm, reviewer
        sources = self.examination.sources
        self.found = selected(findings(sources, self.examination.aided, self.examination.plain), sources, settings)
        self.refusals: list[Refusal] = []
        self.unverified: list[Offer] = []
        self.searched: list[Reference] = []

    def result(self) -> Result:
        if chosen := self.judge.chosen_references():
            offers = self._offers(chosen)
            if offers and chosen[0].is_sound:
                offers = _accepted(self._offers(_sound(self.examination.references), offers))
            return self._taken(offers) if offers else self._declined(chosen, [])
        references = list(self.examination.references)
        offers = self._offers(_sound(references))
        if not offers:
            references += self.examination.mixed_references
            offers = self._offers(_sound(self.examination.mixed_references))
        if accepted := _accepted(offers):
            accepted.sort(key=lambda offer: (not self._is_preferred(offer.reference), self._size(offer)))
            return self._taken(accepted)
        return self._asked(references, offers)

    def _asked(self, references: list[Reference], known: list[Offer]) -> Result:
        offers = known + self._offers(each for each in references if each.doubts and each.flaw is None)
        # Readings that have one patch in common are one question.
        questions = [offer for offer in offers if offer is _first_alike(offer, offers)]
        if questions and isinstance(self.reviewer, Decider):
            index = self.reviewer.decide([_as_question(offer) for offer in questions])
            if index is not None:
                self.judge.chosen = questions[index].reference.name
                return self.result()
        offered = {offer.reference.name for offer in offers}
        others = [each for each in references if each.name not in offered]
        return self._declined([*(offer.reference for offer in questions), *others], questions)

    def _is_preferred(self, reference: Reference) -> bool:
        return reference.name == self.settings.prefer

    def _size(self, offer: Offer) -> int:
        return patch_size(self.start, offer.result.after)

    def _offers(self, references: Iterable[Reference], known: Iterable[Offer] = ()) -> list[Offer]:
        """One for each way to train. A rewritten reading comes first, for it is its own patch."""
        offers = list(known)
        for reference in sorted(references, key=lambda each: (not self._is_preferred(each), not each.rewrites)):
            if any(_adds_nothing(reference, offer.reference) for offer in offers):
                continue
            search = Search(self.judge, reference, self.settings, self.progress)
            patch = search.run(self.start)
            self.searched.append(reference)
            if patch and (harm := self.harm(patch.sources)):
                self.refusals.insert(0, Refusal(_titles([fix.title for fix in patch.fixes]), harm))
            elif patch:
                offer = _offer(self.found, self.start, patch, reference)
                (offers if patch.is_complete else self.unverified).append(offer)
            self.refusals += search.refusals
        return offers

    def _taken(self, offers: list[Offer]) -> Result:
        if len(offers) > 1:
            offers = [_as_choice(offer, offers) for offer in offers]
        if self.reviewer is None or not offers[0].stages:
            return offers[0].result
        offer = offers[self.reviewer.choose([offer.result for offer in offers]) if len(offers) > 1 else 0]

        def judge_subset(subset: Sources) -> Verdict:
            verdict = self.judge.against(subset, offer.reference)
            return (self.harm(subset) if verdict.is_accepted else None) or verdict

        return reviewed(offer.result, offer.stages, self.reviewer, judge_subset)

    def _declined(self, references: list[Reference], questions: list[Offer]) -> Result:
        # `--unsafe-fixes` accepts a lack of evidence. It does not choose a reading.
        unverified = [o for o in self.unverified if o.reference.is_sound or o.reference.name == self.judge.chosen]
        if unverified and self.settings.unsafe_fixes:
            return self._taken(unverified[:1])
        if unverified and not questions:
            hint = "--unsafe-fixes accepts this patch all the same"
            return replace(unverified[0].result, details=(hint,), before={}, after={})
        patches = {offer.reference.name: offer.result for offer in questions}
        details = (*reading_lines(references, patches), *(() if questions else self._refusal_lines()))
        reason, obligation = self._why_not(references, questions)
        verdict = obligation and Verdict("unverified", self.examination.plain.device, reason, obligation=obligation)
        return Result(
            "not fixed", f"not fixed: {reason}{unmet(obligation)}", tuple(self.found), details, verdict=verdict
        )

    def _why_not(self, references: list[Reference], questions: list[Offer]) -> tuple[str, ObligationName | None]:
        if questions:
            return "the program can be read in more than one way; choose the one that you meant", "no rival"
        if not self.searched:
            flaws = [reference.flaw for reference in references if reference.flaw]
            return "no reference can tell a right patch from a wrong one", flaws[0].obligation if flaws else "evidence"
        if self.refusals:
            return "every candidate patch was refuted", self.refusals[0].verdict.obligation
        return "no codemod covers this form of the fault", None

    def _refusal_lines(self) -> Iterator[str]:
        reasons: dict[str, str] = {}
        for refusal in self.refusals:
            reasons.setdefault(refusal.title, refusal.verdict.reason)
        for title, reason in list(reasons.items())[:MOST_REFUSALS_SHOWN]:
            yield f"tried: {title}"
            yield f"   but {reason}"


def _sound(references: Iterable[Reference]) -> list[Reference]:
    return [reference for reference in references if reference.is_sound]


def _accepted(offers: list[Offer]) -> list[Offer]:
    """A patch for a sound reading can still have a rival of its own, such as a `detach` that it removes."""
    return [offer for offer in offers if offer.result.status in ("verified", "choice")]


def _first_alike(offer: Offer, offers: list[Offer]) -> Offer:
    return next(other for other in offers if other.result.after == offer.result.after)


def _adds_nothing(reference: Reference, met: Reference) -> bool:
    """Two readings that are left to the user are both shown, even if they differ only in what is printed."""
    return reference.name == met.name or (reference.is_sound and trains_the_same(met, reference))


def _offer(found: list[Finding], start: Sources, patch: Patch, reference: Reference) -> Offer:
    """Matches each fix with its finding. Some findings show only once others are fixed."""
    found, titles, stages = list(found), {}, []
    for fix in patch.fixes:
        if all(known.kind != fix.finding.kind for known in found):
            found.append(fix.finding)
        index = min(
            (index for index, known in enumerate(found) if known.kind == fix.finding.kind),
            key=lambda index: (index in titles, abs(found[index].span.line - fix.finding.span.line)),
        )
        titles.setdefault(index, fix.title)
        stages.append((index, fix.sources))
    fixes = {index: titles.get(index, "the same patch") for index in range(len(found))}
    verdict = patch.verdict
    if verdict.awaits_choice and reference.is_sound:
        reference = reference.doubted(Doubt(verdict.reason))
    details = [f"reading: {meaning(reference.name)}, as you chose"] if verdict.status == "choice" else []
    details += cut_short(reference.completed().run)
    result = Result(verdict.status, str(verdict), tuple(found), tuple(details), fixes, verdict, start, patch.sources)
    return Offer(result, reference, tuple(stages))


def _titles(titles: list[str]) -> str:
    return ", and ".join(dict.fromkeys(titles))


def _as_question(offer: Offer) -> Result:
    summary, *details = described(offer.reference)
    return replace(offer.result, summary=summary, details=tuple(details))


def _as_choice(chosen: Offer, offers: list[Offer]) -> Offer:
    details = list(chosen.result.details)
    for other in offers:
        if other is not chosen:
            titles = _titles([other.result.fixes[index] for index, _ in other.stages])
            difference = agree(chosen.reference.experiment, other.reference.experiment).comparison.difference
            details.append(f"choice: another patch is verified too, and trains differently: {titles}")
            details += [f"   {difference.text}"] if difference else []
            details.append(f"   --prefer {other.reference.name} takes that one")
    return replace(chosen, result=replace(chosen.result, status="choice", details=tuple(details)))
