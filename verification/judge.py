"""Gives a patch its verdict. Nothing else in safegrad may call a patch verified."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..faults.registry import CODE_OF_KIND, SYMPTOMS
from ..probe.saved_steps.format import LEAD_IN
from ..source.text import Sources
from .checks import CHECKS
from .comparing.compare import compare, cut_off
from .examination import Examination
from .readings.names import AS_IT_IS, kinds, meaning
from .readings.references import Flaw, Reference
from .readings.slopes import SlopeCheck, Unmeasurable
from .readings.survey import survey
from .running.blaming import is_our_failure
from .running.experiments import Experiment, anticipating
from .running.runs import Layered, Run
from .trial import Trial
from .verdicts import Verdict, VerdictStatus, plural

BEST_FIRST: tuple[VerdictStatus, ...] = ("verified", "choice", "unverified", "refuted")


class TooShort(Exception):
    """The patched program failed beyond the point at which the reference was stopped."""

    def __init__(self, iteration: int) -> None:
        super().__init__(iteration)
        self.iteration = iteration


class Judge:
    def __init__(self, examination: Examination, chosen: str | None = None) -> None:
        self.examination = examination
        self.chosen = chosen  # the reading that the user says was meant
        # Of the project's other programs, which may reach lines that this one does not.
        self.others: list[Judge] = []
        # The patched version's other files, and those of them that a run has to open for the verdict to cover them.
        self.layered: Layered = ()
        self.must_be_opened: tuple[Path, ...] = ()

    def patched(self, sources: Sources) -> Experiment:
        original = self.examination.as_it_is
        program = replace(original.program, layered=self.layered)
        return replace(original, sources=sources, program=program)

    def chosen_references(self) -> list[Reference]:
        """Empty if the user chose nothing, or a reading that this program does not have."""
        if self.chosen is None:
            return []
        found = self._named(self.examination.references)
        if any(reference.name == self.chosen for reference in found) or self.chosen == AS_IT_IS:
            return found
        return self._named((*self.examination.references, *self.examination.further_references))

    def _named(self, references: Iterable[Reference]) -> list[Reference]:
        fitting = [each for each in references if each.flaw is None and self.is_chosen(each)]
        longest = max((each.name for each in fitting), key=len, default=None)
        return [each for each in fitting if each.name == longest]

    def is_chosen(self, reference: Reference) -> bool:
        """A choice such as "cut,train" may hold the answers for several faults, one behind the other."""
        if self.chosen is None or f",{reference.name}," not in f",{self.chosen},":
            return False
        other_answers = set(kinds(self.chosen)) - set(kinds(reference.name))
        return not any(other_answers.intersection(kinds(each.name)) for each in self.examination.references)

    def verdict_on_the_whole(self, sources: Sources) -> Verdict:
        """For a patch that claims to be all that the program needs. `fix` goes on to the next fault instead."""
        verdict = self.verdict(sources)
        examination = self.examination
        if not verdict.is_accepted or examination.is_clean or AS_IT_IS in kinds(self.chosen or ""):
            return verdict
        known = examination.references
        extent = next((each for each in known if each.flaw is None), known[0]).completed().experiment.extent
        observed = self.patched(sources).varied("snapshot", horizon=extent)
        left = survey(observed, examination.families, replace(examination.wishes, is_patched=True)).violations
        codes = sorted({CODE_OF_KIND[each["kind"]] for each in left if not SYMPTOMS[each["kind"]].piles_up})
        if not codes:
            return verdict
        answers = ",".join(filter(None, (self.chosen, AS_IT_IS)))
        reason = f"it is right as far as it goes, but {codes[0]} remains; if that is meant, pass --prefer {answers}"
        return Verdict("unverified", verdict.device, reason, obligation="evidence")

    def verdict(self, sources: Sources) -> Verdict:
        """The best that any reference gives."""
        chosen = self.chosen_references()
        if chosen:
            verdict = min((self.against(sources, reference) for reference in chosen), key=_rank)
            if verdict.is_accepted:
                return verdict
            whole = self._against_each(sources, self.examination.with_violations_cured(chosen))
            return min((verdict, *(each for _, each in whole)), key=_rank)

        tried = self._against_each(sources, self.examination.references)
        is_accepted = any(verdict.is_accepted for _, verdict in tried)
        if not is_accepted and self.patched(sources).run.succeeded:
            whole = self.examination.with_violations_cured(self.examination.references)
            further = self._against_each(sources, (*whole, *self.examination.further_references))
            # One that the patch does not follow says nothing of it, unless there is no other.
            tried += [(each, its) for each, its in further if its.is_accepted or its.awaits_choice or not tried]
        if not tried:
            return self._without_reference(sources)

        _, best = min(tried, key=_rank_with_reference)
        has_open_question = any(each["certainty"] == "open" for each in self.examination.survey.noted)
        is_disputed = has_open_question or not any(reference.is_sound for reference, _ in tried)
        if best.status == "refuted" and is_disputed and self._may_follow_another_reading(sources, tried):
            # With each reading in doubt, or a further fault, the user may have meant one that nobody thought of.
            premise = "the program may mean several things, and the patch does none of those that safegrad tried"
            reason = f"{premise}: {best.reason}"
            return Verdict("unverified", best.device, reason, obligation="no rival")
        return best

    def _may_follow_another_reading(self, sources: Sources, tried: list[tuple[Reference, Verdict]]) -> bool:
        """Not if the patched program fails, or cuts off a weight that every reading trains."""
        run = self.patched(sources).run
        if not run.succeeded:
            return False
        return not set.intersection(*(cut_off(reference.run, run, reference.scope) for reference, _ in tried))

    def _against_each(self, sources: Sources, references: Iterable[Reference]) -> list[tuple[Reference, Verdict]]:
        """The sound references first, until one accepts the patch."""
        tried = []
        for reference in sorted(references, key=lambda reference: not reference.is_sound):
            if reference.flaw is not None:
                continue
            verdict = self.against(sources, reference)
            tried.append((reference, verdict))
            if verdict.is_accepted:
                break
        return tried

    def _without_reference(self, sources: Sources) -> Verdict:
        examination = self.examination
        run = self.patched(sources).run
        if not run.succeeded:
            reason = f"the patched program {run.problem}"
            return Verdict(
                "unverified" if is_our_failure(run) else "refuted", run.device, reason, obligation="evidence"
            )

        if examination.is_clean:
            difference = compare(examination.fully_recorded.run, run).difference
            if difference and difference.is_sudden:
                return Verdict("refuted", run.device, difference.text, "original", "evidence")

        flaws = [(each.name, each.flaw) for each in examination.references if each.flaw]
        if not flaws:
            reason = f"the original program {examination.plain.problem}"
            return Verdict("unverified", run.device, reason, obligation="evidence")
        reason = "; ".join(_why_not(name, flaw) for name, flaw in flaws)
        _, first_flaw = flaws[0]
        return Verdict("unverified", run.device, reason, obligation=first_flaw.obligation)

    def against(self, sources: Sources, reference: Reference) -> Verdict:
        reference = reference.completed()
        patched = self.patched(sources)
        elsewhere = partial(self._elsewhere, sources)
        trial = Trial(self.examination, reference, patched, self.must_be_opened, elsewhere)
        with anticipating(*trial.experiments()):
            return self._tried(trial)

    def _tried(self, trial: Trial) -> Verdict:
        reference = trial.reference
        verdict = partial(Verdict, device=trial.deciding.run.device, reference=reference.name)

        flaw = reference.flaw
        if flaw:
            return verdict("unverified", reason=flaw.reason, obligation=flaw.obligation)
        _check_reach(reference.run, trial.deciding.run)
        if is_our_failure(trial.deciding.run):
            reason = f"the patched program {trial.deciding.run.problem}"
            return verdict("unverified", reason=reason, obligation="evidence")

        # Each inner loop takes only the first reason, since a later one may cost runs.
        for check in CHECKS:
            for reason in check.refutations(trial):
                return verdict("refuted", reason=reason, obligation=check.name)
        for check in CHECKS:
            for reason in check.doubts(trial):
                if check.name == "no rival" and self.is_chosen(reference):
                    return verdict("choice", reason=_summary(trial))
                return verdict("unverified", reason=reason, obligation=check.name)
        assumptions = () if self.is_chosen(reference) else reference.assumptions
        return verdict("verified", reason=_summary(trial), assumptions=assumptions)

    def _elsewhere(self, sources: Sources) -> tuple[list[Run], list[Run]]:
        before = [other.examination.observed for other in self.others if other.examination.observed]
        after = [other.patched(sources).varied("snapshot").run for other in self.others]
        return before, after


def _why_not(reading: str, flaw: Flaw) -> str:
    if flaw.is_ours:
        return f"it may be meant to {meaning(reading)}, but {flaw.reason}"
    return f"it cannot be meant to {meaning(reading)}: {flaw.reason}"


def _check_reach(reference: Run, deciding: Run) -> None:
    failure = deciding.failure
    if not reference.stopped or not failure:
        return
    # Whatever the failure, only a longer reference can tell whether the patch is to blame.
    if failure["iteration"] > reference.iterations + 1:
        raise TooShort(failure["iteration"])


def _rank(verdict: Verdict) -> tuple[int, bool]:
    """Lower is better."""
    return BEST_FIRST.index(verdict.status), not verdict.awaits_choice


def _rank_with_reference(tried: tuple[Reference, Verdict]) -> tuple[tuple[int, bool], bool]:
    reference, verdict = tried
    return _rank(verdict), not reference.is_sound


def _summary(trial: Trial) -> str:
    """The evidence for a patch that is accepted."""
    start = trial.examination.program.start
    if start is None:
        return _evidence(trial)
    last = start.steps_before + min(trial.reference.run.iterations, trial.observed.run.iterations)
    covered = f"steps {start.step} to {last}" if last > start.step else f"step {start.step}"
    return f"{_evidence(trial)}; that covers {covered}, from the saved state, and {LEAD_IN} steps from a fresh start"


def _evidence(trial: Trial) -> str:
    if trial.reference.is_by_slope and not isinstance(trial.slopes, Unmeasurable):
        return _slope_summary(trial.slopes)

    compared = trial.agreement.comparison.informative
    by_iteration = Counter(pair.iteration for pair in compared)
    tensors = max(by_iteration.values())
    largest = max(pair.distance / pair.expected[0] for pair in compared)

    few = {1: "the gradient equals that", 2: "both gradients equal those"}
    gradients = few.get(tensors, f"all {tensors} gradients equal those")
    precision = ", in float64" if trial.agreement.is_widened else ""
    evidence = f"for {plural(len(by_iteration), 'step')}, {gradients} of {trial.reference.program}{precision}"
    return f"{evidence} (largest difference {largest:.2g})"


def _slope_summary(checks: list[SlopeCheck]) -> str:
    *earlier, last = (f"step {check.step}" for check in checks)
    where = f"{', '.join(earlier)} and {last}" if earlier else last
    largest = max(abs(check.gradient / check.slope - 1) for check in checks if not check.is_flat)
    return f"the gradient at {where} equals finite differences (largest difference {largest:.2g})"
