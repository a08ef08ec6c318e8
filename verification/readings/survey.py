"""Finds out which of a run's violations are real, family by family, and makes the reference that cures them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ...faults.registry import FAMILY_OF_KIND, SYMPTOMS
from ...probe.protocol import Violation
from ..comparing.pairs import Scope
from ..running.experiments import Experiment
from ..running.runs import Run, is_loud
from .family import Families
from .names import kinds
from .references import Flaw, Reference
from .remedies import ANY_ORDER, Remedy, doubts_of, with_cures

MOST_REMEDIES = 8
STILL_FAULTY = Flaw("evidence", "the program has another fault, which has to be repaired first")


@dataclass(frozen=True)
class Wishes:
    """What the user has said about the program."""

    chosen: str | None = None  # the reading that was meant
    is_wanted: Callable[[Violation], bool] = lambda _: True  # false for one that they ignore

    def has_chosen(self, readings: Iterable[str]) -> bool:
        return self.chosen is not None and set(readings) <= set(kinds(self.chosen))


@dataclass(frozen=True)
class Survey:
    violations: tuple[Violation, ...] = ()  # those that a patch has to remove
    reference: Reference | None = None  # which cures them
    others: tuple[Reference, ...] = ()  # which cure them too, and train differently: the user has to choose
    noted: tuple[Violation, ...] = ()  # the user hears of these, and they stay
    # The readings that cure one of those too. Only `verify` runs them.
    alternatives: tuple[Reference, ...] = ()
    passed_over: frozenset[str] = frozenset()  # the cures of all that may stay

    def left_in(self, run: Run) -> list[Violation]:
        """The violations that a patch should have removed, or has only moved."""
        families = {FAMILY_OF_KIND[violation["kind"]] for violation in self.violations}
        cures = {violation["cure"] for violation in self.violations}
        left = []
        for violation in run.violations:
            is_new = violation["cure"] not in self.passed_over and violation["certainty"] != "noted"
            if violation["cure"] in cures or (is_new and FAMILY_OF_KIND[violation["kind"]] in families):
                left.append(violation)
        return left


def survey(base: Experiment, oracles: Families, wishes: Wishes) -> Survey:
    """Each cure is tried on top of those before it, since one violation may be the cause of another."""
    current = base
    taken: list[Remedy] = []
    set_aside: list[Remedy] = []
    seen: set[str] = set()
    for _ in range(MOST_REMEDIES):
        suspects = _next_suspects(current.run, seen, wishes)
        if not suspects:
            break
        oracle = oracles()[FAMILY_OF_KIND[suspects[0]["kind"]]]
        remedy = _as_chosen(oracle.remedy(current, suspects), wishes)
        seen.update(violation["cure"] for violation in (*suspects, *remedy.violations))

        if _can_be_taken(remedy, wishes) and not (taken and remedy.stands_alone):
            taken.append(remedy)
            current = remedy.experiment
            if remedy.stands_alone:
                break
        else:
            set_aside.append(remedy)

    if not taken:
        # A doubt is the user's to settle, and a flaw is still worth a diagnosis.
        confirmed = [remedy for remedy in set_aside if remedy.is_confirmed]
        taken = sorted(confirmed, key=lambda remedy: remedy.flaw is not None)[:1]
    return _concluded(current, taken, [remedy for remedy in set_aside if remedy not in taken], wishes)


def _next_suspects(run: Run, seen: set[str], wishes: Wishes) -> list[Violation]:
    """Those of one family that share a reading and a certainty."""

    def group(violation: Violation) -> tuple[int, bool, str]:
        kind = violation["kind"]
        return FAMILY_OF_KIND[kind], violation["certainty"] != "proven", SYMPTOMS[kind].reading

    def is_due(violation: Violation) -> bool:
        symptom = SYMPTOMS[violation["kind"]]
        if violation["cure"] in seen or not wishes.is_wanted(violation):
            return False
        if not run.succeeded:
            return symptom.may_crash
        return violation["certainty"] != "noted" or wishes.has_chosen([symptom.reading])

    due = list(filter(is_due, run.violations))
    first = min(map(group, due), default=None)
    return [violation for violation in due if group(violation) == first]


def _as_chosen(remedy: Remedy, wishes: Wishes) -> Remedy:
    return next((other for other in remedy.others if _can_be_taken(other, wishes)), remedy)


def _can_be_taken(remedy: Remedy, wishes: Wishes) -> bool:
    return remedy.is_sound or (remedy.is_confirmed and not remedy.flaw and wishes.has_chosen(remedy.readings))


def _concluded(last: Experiment, taken: list[Remedy], set_aside: list[Remedy], wishes: Wishes) -> Survey:
    """`last` has the cures that needed no word from the user."""
    violations = tuple(violation for remedy in taken for violation in remedy.violations)
    cured = {violation["cure"] for violation in violations}
    staying = [violation for violation in last.run.violations if violation["cure"] not in cured]
    passed_over = frozenset(violation["cure"] for violation in staying)

    decisions = [each for each in staying if each["certainty"] == "noted" and wishes.is_wanted(each)]
    noted = [*decisions]
    for remedy in set_aside:
        noted += [each for each in _worth_a_note(remedy) if each["cure"] in passed_over]

    readings = list(dict.fromkeys(SYMPTOMS[each["kind"]].reading for each in decisions))
    alternatives = []
    for reading in readings:
        alike = [each for each in decisions if SYMPTOMS[each["kind"]].reading == reading]
        remedy = Remedy(tuple(alike), with_cures(last, alike), doubts_of(alike), scope=ANY_ORDER)
        alternatives.append(_reference([*taken, remedy]))
    reference = _checked(_reference(taken)) if taken else None
    # A remedy that has others is taken after another only on the user's word, which leaves nothing to ask.
    others = tuple(_checked(_reference([other])) for other in taken[0].others) if len(taken) == 1 else ()
    return Survey(violations, reference, others, tuple(noted), tuple(alternatives), passed_over)


def _worth_a_note(remedy: Remedy) -> list[Violation]:
    if remedy.is_confirmed:
        return list(remedy.violations)
    latent = [each for each in remedy.violations if SYMPTOMS[each["kind"]].is_latent]
    return [{**each, "doubt": "in this run, that changes no gradient"} for each in latent]


def _reference(remedies: list[Remedy]) -> Reference:
    readings = dict.fromkeys(reading for remedy in remedies for reading in remedy.readings)
    scope = Scope(
        readouts=True,
        slack=max(remedy.scope.slack for remedy in remedies),
        any_order=any(remedy.scope.any_order for remedy in remedies),
    )
    doubts = tuple(doubt for remedy in remedies for doubt in remedy.doubts)
    last = remedies[-1]
    unasked = (violation for remedy in remedies if not remedy.doubts for violation in remedy.violations)
    defaults = dict.fromkeys(SYMPTOMS[violation["kind"]].assumes for violation in unasked)
    assumptions = tuple(default for default in defaults if default)
    return Reference(",".join(readings), last.experiment, doubts, last.flaw, leeway=scope, assumptions=assumptions)


def _checked(reference: Reference) -> Reference:
    if reference.flaw:
        return reference
    run = reference.run
    if not run.succeeded:
        return replace(reference, flaw=Flaw("evidence", f"with it, the program {run.problem}"))
    if any(map(is_loud, run.faults)):
        return replace(reference, flaw=STILL_FAULTY)
    return reference
