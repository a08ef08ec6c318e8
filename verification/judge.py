"""Gives a patch its verdict. Nothing else in safegrad may call a patch verified."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..probe.protocol import OTHER
from ..source.text import Sources
from .comparing.compare import compare
from .examination import Examination
from .obligations import OBLIGATIONS
from .oracles.references import Reference
from .oracles.slopes import Unmeasurable
from .running.experiments import Experiment
from .running.runs import Layered, Run
from .trial import Trial
from .verdicts import Verdict, plural


class TooShort(Exception):
    """The patched program met a fault beyond the point at which the reference was stopped."""

    def __init__(self, iteration: int) -> None:
        super().__init__(iteration)
        self.iteration = iteration


class Judge:
    def __init__(self, examination: Examination, chosen: str | None = None) -> None:
        self.examination = examination
        self.chosen = chosen  # the reading that the user says was meant
        self.others: list[Judge] = []  # of the project's other programs, which may reach lines that this one does not
        # The patched version's other files, and those of them that a run has to open for the verdict to cover them.
        self.layered: Layered = ()
        self.must_be_opened: tuple[Path, ...] = ()

    def patched(self, sources: Sources) -> Experiment:
        original = self.examination.original
        return replace(original, sources=sources, program=replace(original.program, layered=self.layered))

    def chosen_references(self) -> list[Reference]:
        """Empty if the user chose nothing, or a reading that this program does not have."""
        if self.chosen is None:
            return []
        found = self._named(self.examination.references)
        return found or self._named(self.examination.mixed_references if "," in self.chosen else ())

    def _named(self, references: Iterable[Reference]) -> list[Reference]:
        return [reference for reference in references if reference.name == self.chosen and reference.flaw is None]

    def verdict(self, sources: Sources) -> Verdict:
        """The best that any reference gives."""
        if chosen := self.chosen_references():
            return min((self.against(sources, reference) for reference in chosen), key=_rank)
        tried = self._against_each(sources, self.examination.references)
        if not any(verdict.is_accepted for _, verdict in tried) and self.patched(sources).run.succeeded:
            tried += self._against_each(sources, self.examination.mixed_references)
        if not tried:
            return self._without_reference(sources)
        _, verdict = min(tried, key=lambda pair: (_rank(pair[1]), not pair[0].is_sound))
        is_disputed = not any(reference.is_sound for reference, _ in tried)
        if verdict.status == "refuted" and is_disputed and self.patched(sources).run.succeeded:
            # Each reading has a rival, so the user may have meant one that nobody thought of.
            reason = f"the program has several readings, and the patch follows none of them: {verdict.reason}"
            return Verdict("unverified", verdict.device, reason, obligation="no rival")
        return verdict

    def _against_each(self, sources: Sources, references: Iterable[Reference]) -> list[tuple[Reference, Verdict]]:
        tried = []
        for reference in sorted(references, key=lambda reference: not reference.is_sound):
            if reference.flaw is None:
                tried.append((reference, self.against(sources, reference)))
                if tried[-1][1].is_accepted:
                    break
        return tried

    def _without_reference(self, sources: Sources) -> Verdict:
        examination, run = self.examination, self.patched(sources).run
        if not run.succeeded:
            return Verdict("refuted", run.device, f"the patched program {run.problem}", obligation="evidence")
        difference = compare(examination.plain, run).difference if examination.is_clean else None
        if difference and difference.is_jump and not difference.follows_rounding:
            return Verdict("refuted", run.device, difference.text, "original", "evidence")
        flaws = [(reference.name, reference.flaw) for reference in examination.references if reference.flaw]
        if not flaws:
            reason = f"the original program {examination.plain.problem}"
            return Verdict("unverified", run.device, reason, obligation="evidence")
        reason = "; ".join(f"the {name} reference is void: {flaw.reason}" for name, flaw in flaws)
        return Verdict("unverified", run.device, reason, obligation=flaws[0][1].obligation)

    def against(self, sources: Sources, reference: Reference) -> Verdict:
        reference = reference.completed()
        elsewhere = partial(self._elsewhere, sources)
        trial = Trial(self.examination, reference, self.patched(sources), self.must_be_opened, elsewhere)
        verdict = partial(Verdict, device=trial.deciding.run.device, reference=reference.name)
        if reference.flaw:
            return verdict("unverified", reason=reference.flaw.reason, obligation=reference.flaw.obligation)
        _check_reach(reference.run, trial.deciding.run)
        for obligation in OBLIGATIONS:
            for reason in obligation.refutations(trial):
                return verdict("refuted", reason=reason, obligation=obligation.name)
        for obligation in OBLIGATIONS:
            for reason in obligation.doubts(trial):
                if obligation.name == "no rival" and reference.name == self.chosen:
                    return verdict("choice", reason=_summary(trial))
                return verdict("unverified", reason=reason, obligation=obligation.name)
        return verdict("verified", reason=_summary(trial))

    def _elsewhere(self, sources: Sources) -> tuple[list[Run], list[Run]]:
        before = [other.examination.aided for other in self.others if other.examination.aided]
        return before, [other.patched(sources).varied("snapshot").run for other in self.others]


def _check_reach(reference: Run, deciding: Run) -> None:
    failure = deciding.failure
    if reference.stopped and failure and failure["kind"] != OTHER and failure["iteration"] > reference.iterations + 1:
        raise TooShort(failure["iteration"])


def _rank(verdict: Verdict) -> tuple[int, bool]:
    return ("verified", "choice", "unverified", "refuted").index(verdict.status), not verdict.awaits_choice


def _summary(trial: Trial) -> str:
    if trial.reference.is_by_slope and not isinstance(trial.slopes, Unmeasurable):
        *earlier, last = (f"step {check.step}" for check in trial.slopes)
        where = f"{', '.join(earlier)} and {last}" if earlier else last
        largest = max(abs(check.gradient / check.slope - 1) for check in trial.slopes if not check.is_flat)
        return f"the gradient at {where} equals finite differences (largest difference {largest:.2g})"
    compared = trial.agreement.comparison.informative
    by_iteration = Counter(pair.iteration for pair in compared)
    tensors = max(by_iteration.values())
    largest = max(pair.distance / pair.expected[0] for pair in compared)
    counts = f"{plural(tensors, 'tensor')} over {plural(len(by_iteration), 'step')}"
    verb = "equals" if tensors == 1 else "equal"
    precision = " in float64" if trial.agreement.is_widened else ""
    return f"{counts} {verb} the {trial.reference.name} reference{precision} (largest difference {largest:.2g})"
