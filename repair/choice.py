"""Repairs one program against each of its readings.

Then chooses among the patches, or leaves that to the user.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ..source.diffs import patch_size
from ..source.text import Sources
from ..verification.judge import Judge
from ..verification.readings.references import Reference
from ..verification.readings.rivals import trains_the_same
from ..verification.trial import Trial
from ..verification.verdicts import ObligationName, Verdict, unmet
from . import log
from .attempts import Attempts
from .examine import findings_of
from .explanation import joined_titles, reading_lines
from .notes import later_notes
from .offers import Offer, as_choice, as_question, offer_of
from .report import Result
from .review import Decider, Reviewer, reviewed
from .search import Patch, Refusal, Search
from .selection import selected
from .settings import Progress, Settings

MOST_REFUSALS_SHOWN = 3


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
        self.judge = judge
        self.examination = judge.examination
        self.start = start
        self.settings = settings
        self.attempts = Attempts(self.examination.sources, progress)
        self.harm = harm
        self.reviewer = reviewer
        self.found = selected(findings_of(self.examination), self.examination.sources, settings)

        self.refusals: list[Refusal] = []
        self.unverified: list[Offer] = []
        self.has_searched = False

    def result(self) -> Result:
        chosen = self.judge.chosen_references()
        if chosen:
            return self._for_chosen(chosen)

        alternatives = self.examination.survey.alternatives
        references = [each for each in self.examination.references if each not in alternatives]
        offers = self._offers(_sound(references))
        if not offers:
            # Mixed readings cost further runs, so they are made only when no other gives a patch.
            mixed = self.examination.mixed_references
            log.readings(mixed)
            references += mixed
            offers = self._offers(_sound(mixed))

        accepted = _accepted(offers)
        if accepted:
            return self._taken(sorted(accepted, key=self._offer_rank))
        return self._asked(references, offers)

    def _for_chosen(self, chosen: list[Reference]) -> Result:
        offers = self._offers(chosen)
        if offers and chosen[0].is_sound:
            # The report also names the patches for the other sound readings.
            offers = _accepted(self._offers(_sound(self.examination.references), offers))
        if offers:
            return self._taken(offers)
        return self._declined(chosen, [])

    def _asked(self, references: list[Reference], known: list[Offer]) -> Result:
        """No patch can be taken without the user's word on which reading was meant."""
        doubted = [each for each in references if each.doubts and each.flaw is None]
        offers = known + self._offers(doubted)
        # Readings that have one patch in common are one question.
        questions = [offer for offer in offers if offer is _first_alike(offer, offers)]

        if questions and isinstance(self.reviewer, Decider):
            index = self.reviewer.decide([as_question(offer) for offer in questions])
            if index is not None:
                self.judge.chosen = questions[index].reference.name
                return self.result()

        offered = {offer.reference.name for offer in offers}
        with_patch = [offer.reference for offer in questions]
        without_patch = [each for each in references if each.name not in offered]
        return self._declined(with_patch + without_patch, questions)

    def _offer_rank(self, offer: Offer) -> tuple[bool, int]:
        """The preferred reading comes first, then the smallest patch."""
        is_preferred = offer.reference.name == self.settings.prefer
        return not is_preferred, patch_size(self.start, offer.result.after)

    def _search_rank(self, reference: Reference) -> tuple[bool, bool]:
        """The preferred reading comes first, then a rewritten one, for it is its own patch."""
        is_preferred = reference.name == self.settings.prefer
        return not is_preferred, not reference.rewrites

    def _offers(self, references: Iterable[Reference], known: Iterable[Offer] = ()) -> list[Offer]:
        """One for each way to train."""
        offers = list(known)
        ordered = sorted(references, key=self._search_rank)
        for done, reference in enumerate(ordered, 1):
            self.attempts.readings_to_come = len(ordered) - done
            if any(_adds_nothing(reference, offer.reference) for offer in offers):
                continue
            search = Search(self.judge, reference, self.settings, self.attempts)
            patch = search.run(self.start)
            self.has_searched = True
            if patch and not self._refused_for_harm(patch):
                offer = offer_of(self.found, self.start, patch, reference, self._notes(patch, search.reference))
                if patch.is_complete:
                    offers.append(offer)
                else:
                    self.unverified.append(offer)
            self.refusals += search.refusals
        return offers

    def _notes(self, patch: Patch, reference: Reference) -> list[str]:
        if not patch.verdict.is_accepted:
            return []
        observed = Trial(self.examination, reference, self.judge.patched(patch.sources)).observed
        return later_notes(self.examination.survey, observed.run, patch.sources, self.settings)

    def _refused_for_harm(self, patch: Patch) -> bool:
        harm = self.harm(patch.sources)
        if harm is None:
            return False
        title = joined_titles(fix.title for fix in patch.fixes)
        log.outcome(title, f"it harms another program: {harm.reason}")
        # It got further than any other candidate, so the report names it first.
        self.refusals.insert(0, Refusal(title, harm))
        return True

    def _taken(self, offers: list[Offer]) -> Result:
        """The first of the offers, or what the reviewer makes of them."""
        if len(offers) > 1:
            offers = [as_choice(offer, offers) for offer in offers]
        offer = offers[0]
        if self.reviewer is None or not offer.stages:
            return offer.result
        if len(offers) > 1:
            offer = offers[self.reviewer.choose([each.result for each in offers])]

        def judge_subset(subset: Sources) -> Verdict:
            verdict = self.judge.against(subset, offer.reference)
            if verdict.is_accepted:
                return self.harm(subset) or verdict
            return verdict

        return reviewed(offer.result, offer.stages, self.reviewer, judge_subset)

    def _declined(self, references: list[Reference], questions: list[Offer]) -> Result:
        # `--unsafe-fixes` accepts a lack of evidence. It does not choose a reading.
        unverified = [offer for offer in self.unverified if self._needs_no_choice(offer.reference)]
        if unverified and self.settings.unsafe_fixes:
            return self._taken(unverified[:1])
        if unverified and not questions:
            hint = "--unsafe-fixes accepts this patch all the same"
            return replace(unverified[0].result, details=(hint,), before={}, after={})

        patches = {offer.reference.name: offer.result for offer in questions}
        details = list(reading_lines(references, patches))
        if not questions:
            details += self._refusal_lines()

        reason, obligation = self._why_not(references, questions)
        verdict = None
        if obligation:
            device = self.examination.plain.device
            verdict = Verdict("unverified", device, reason, obligation=obligation)
        summary = f"not fixed: {reason}{unmet(obligation)}"
        return Result("not fixed", summary, tuple(self.found), tuple(details), verdict=verdict)

    def _needs_no_choice(self, reference: Reference) -> bool:
        return reference.is_sound or reference.name == self.judge.chosen

    def _why_not(self, references: list[Reference], questions: list[Offer]) -> tuple[str, ObligationName | None]:
        if questions:
            reason = "the program can be read in more than one way; choose the one that you meant"
            return reason, "no rival"
        if not self.has_searched:
            flaws = [reference.flaw for reference in references if reference.flaw]
            obligation = flaws[0].obligation if flaws else "evidence"
            return "no reference can tell a right patch from a wrong one", obligation
        if self.refusals and self.attempts.is_exhausted:
            tried = len(self.attempts.tried)
            return f"the {tried} likeliest candidate patches were refuted", self.refusals[0].verdict.obligation
        if self.refusals:
            return "every candidate patch was refuted", self.refusals[0].verdict.obligation
        return "no codemod covers this form of the fault", None

    def _refusal_lines(self) -> Iterator[str]:
        by_title: dict[str, Refusal] = {}
        for refusal in self.refusals:
            by_title.setdefault(refusal.title, refusal)
        alias = None
        for refusal in list(by_title.values())[:MOST_REFUSALS_SHOWN]:
            yield f"tried: {refusal.title}"
            yield f"   but {refusal.verdict.reason}"
            if alias is None and (alias := refusal.alias()):
                yield f"   since {alias}"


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
