"""Repairs one program against each of its readings.

Then chooses among the patches, or leaves that to the user.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ...source.text import Sources
from ...verification.judge import Judge
from ...verification.readings.gathering import trains_the_same
from ...verification.readings.references import Reference
from ...verification.running.runs import Run
from ...verification.trial import Trial
from ...verification.verdicts import ObligationName, Verdict
from ..programs.examine import findings_of
from ..report import Result
from ..review import Decider, Reviewer, reviewed
from ..selection import selected
from ..settings import Progress, Settings
from ..wording.explanation import joined_titles, reading_lines
from . import log
from .growing import Patch, Refusal, Search
from .offers import Offer, as_question, offer_of
from .proposals import Attempts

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
        self.observed: Run | None = None  # the program with the patch that was taken

    def result(self) -> Result:
        chosen = self.judge.chosen_references()
        if chosen:
            offers = self._offers(chosen)
            return self.taken(offers[0]) if offers else self._declined(chosen, [])

        alternatives = self.examination.survey.alternatives
        references = [each for each in self.examination.references if each not in alternatives]
        # Sound readings all train alike, so any patch for one of them will do.
        offers = self._offers(_sound(references))
        if not offers:
            # These cost further runs, so they are made only when no other reading gives a patch.
            mixed = self.examination.mixed_references
            log.readings(mixed)
            references += mixed
            offers = self._offers(_sound(mixed))

        accepted = [offer for offer in offers if offer.result.status in ("verified", "choice")]
        # A patch for a sound reading can still raise a question of its own, as by removing a `detach`.
        return self.taken(accepted[0]) if accepted else self._asked(references, offers)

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

    def _offers(self, references: Iterable[Reference]) -> list[Offer]:
        """One for each way to train. The reading that the settings prefer comes first."""
        offers: list[Offer] = []
        ordered = sorted(references, key=self._precedence)
        for done, reference in enumerate(ordered, 1):
            self.attempts.readings_to_come = len(ordered) - done
            if any(_adds_nothing(reference, offer.reference) for offer in offers):
                continue
            search = Search(self.judge, reference, self.settings, self.attempts)
            patch = search.run(self.start)
            self.has_searched = True
            if patch and not self._refused_for_harm(patch):
                offer = offer_of(self.found, self.start, patch, reference)
                if patch.is_complete:
                    offers.append(offer)
                else:
                    self.unverified.append(offer)
            self.refusals += search.refusals
        return offers

    def _precedence(self, reference: Reference) -> tuple[bool, bool]:
        """A reset trains as a detach does only for a total in the loss, which the detach would let grow for ever."""
        restarts_a_total = reference.name == "reset" and reference.is_sound
        return reference.name != self.settings.prefer, not restarts_a_total

    def _refused_for_harm(self, patch: Patch) -> bool:
        harm = self.harm(patch.sources)
        if harm is None:
            return False
        title = joined_titles(fix.title for fix in patch.fixes)
        log.outcome(title, f"it harms another program: {harm.reason}")
        # It got further than any other candidate, so the report names it first.
        self.refusals.insert(0, Refusal(title, harm))
        return True

    def taken(self, offer: Offer) -> Result:
        """The offer, or what the reviewer makes of it."""
        if offer.result.status in ("verified", "choice"):
            patched = self.judge.patched(offer.result.after)
            self.observed = Trial(self.examination, offer.reference.completed(), patched).observed.run
        if self.reviewer is None or not offer.stages:
            return offer.result

        def judge_subset(subset: Sources) -> Verdict:
            verdict = self.judge.against(subset, offer.reference)
            if verdict.is_accepted:
                return self.harm(subset) or verdict
            return verdict

        return reviewed(offer.result, offer.stages, self.reviewer, judge_subset)

    def _declined(self, references: list[Reference], questions: list[Offer]) -> Result:
        # `--unsafe-fixes` accepts a lack of evidence. It does not choose a reading.
        unverified = self.lacking_only_evidence()
        if unverified and self.settings.unsafe_fixes:
            return self.taken(unverified[0])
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
        summary = f"not fixed: {reason}"
        return Result("not fixed", summary, tuple(self.found), tuple(details), verdict=verdict)

    def lacking_only_evidence(self) -> list[Offer]:
        """The patches that nothing refutes, for a reading that needs no choice."""
        return [each for each in self.unverified if each.reference.is_sound or self.judge.is_chosen(each.reference)]

    def _why_not(self, references: list[Reference], questions: list[Offer]) -> tuple[str, ObligationName | None]:
        if questions:
            reason = "the run does not show which of these you meant"
            return reason, "no rival"
        if not self.has_searched:
            flaws = [reference.flaw for reference in references if reference.flaw]
            obligation = flaws[0].obligation if flaws else "evidence"
            return "safegrad has no way to tell a right patch from a wrong one here", obligation
        if self.refusals and self.attempts.is_exhausted:
            tried = len(self.attempts.tried)
            return f"the {tried} likeliest patches were refuted", self.refusals[0].verdict.obligation
        if self.refusals:
            return "every patch that safegrad tried was refuted", self.refusals[0].verdict.obligation
        return "safegrad cannot write this change. Make it, and check it with `safegrad verify`", None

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


def _first_alike(offer: Offer, offers: list[Offer]) -> Offer:
    return next(other for other in offers if other.result.after == offer.result.after)


def _adds_nothing(reference: Reference, met: Reference) -> bool:
    """Two readings that are left to the user are both shown, even if they differ only in what is printed."""
    return reference.name == met.name or (reference.is_sound and trains_the_same(met, reference))
