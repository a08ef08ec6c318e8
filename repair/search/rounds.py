"""Repairs one program until it is clean. A crash hides the silent faults behind it, and so does many a silent one.

Each round examines the program with the patches so far, and its patch is verified against that. Where a later round
ends without a patch, nothing is written: the patches so far would leave a program that runs, and may train wrongly.

A silent fault may also leave the crash's patch without evidence, as where every gradient is cleared before its step.
Then the two patches are verified as one, against the program with both faults put right.
"""

from collections.abc import Callable
from dataclasses import replace

from ...source.text import Sources
from ...verification.judge import Judge, TooShort
from ...verification.readings.names import AS_IT_IS, kinds
from ...verification.readings.survey import Wishes
from ...verification.verdicts import Verdict
from ..programs.examine import examine, examine_further, findings_of
from ..report import Result, Rewrite
from ..review import Reviewer
from ..selection import selected
from ..settings import Progress, Settings
from ..wording.all_clear import cut_short
from ..wording.explanation import assumption_lines, change_lines, later_notes
from .choice import Repair
from .growing import finding_before
from .offers import Offer

MOST_ROUNDS = 4
PREFER = "   --prefer "


class Rounds:
    def __init__(
        self,
        settings: Settings,
        progress: Progress,
        harm: Callable[[Sources], Verdict | None],
        reviewer: Reviewer | None,
    ) -> None:
        self.settings = settings
        self.progress = progress
        self.harm = harm
        self.reviewer = reviewer

    def repair(self, judge: Judge, start: Sources, rounds: int = MOST_ROUNDS) -> tuple[Result, Judge]:
        """Also gives the judge of the last patch."""
        repair, result = self._round(judge, start)
        if not result.after and (offer := self._with_the_faults_behind(repair)):
            return repair.taken(offer), judge
        if repair.observed is None or result.status not in ("verified", "choice"):
            return result, judge
        following = self._judge_of_what_is_left(repair, result.after) if rounds > 1 else None
        if following is None:
            notes = later_notes(judge.examination.survey, repair.observed, result.after, self.settings)
            return replace(result, details=(*result.details, *notes)), judge

        later, last_judge = self.repair(following, result.after, rounds - 1)
        later = _moved_back(later, judge.examination.sources, result.after)
        if not later.after:
            return _question(result, later), judge
        return _joined(result, later), last_judge

    def _round(self, judge: Judge, start: Sources) -> tuple[Repair, Result]:
        while True:
            repair = Repair(judge, start, self.settings, self.progress, self.harm, self.reviewer)
            try:
                return repair, repair.result()
            except TooShort as later:
                judge.examination = examine_further(judge.examination, later.iteration)

    def _with_the_faults_behind(self, repair: Repair) -> Offer | None:
        first = next(iter(repair.lacking_only_evidence()), None)
        wholes = repair.examination.with_violations_cured([first.reference]) if first else []
        if first is None or not wholes:
            return None
        patched = first.result.after
        without_review = Rounds(self.settings, self.progress, self.harm, None)
        later, _ = without_review.repair(self._judge_of(repair, patched), patched, rounds=1)
        if not later.after:
            return None
        verdict = repair.judge.against(later.after, wholes[0])
        if not verdict.is_accepted:
            return None
        both = _joined(first.result, _moved_back(later, repair.examination.sources, patched))
        details = (*assumption_lines(verdict), *cut_short(wholes[0].completed().run))
        result = replace(both, status=verdict.status, summary=str(verdict), verdict=verdict, details=details)
        stages = tuple((result.findings.index(each.finding), each.after) for each in result.rewrites)
        return Offer(result, wholes[0], stages)

    def _judge_of(self, repair: Repair, patched: Sources) -> Judge:
        first = repair.examination
        examination = examine(
            first.original.runner, first.program, patched, settings=self.settings, unpatched=repair.start, earlier=first
        )
        judge = Judge(examination, self.settings.chosen)
        judge.others = repair.judge.others
        return judge

    def _judge_of_what_is_left(self, repair: Repair, patched: Sources) -> Judge | None:
        """None if the patched program is clean, or the user wants the rest left as it is."""
        assert repair.observed is not None
        chosen = self.settings.chosen
        has_suspects = any(map(Wishes(is_patched=True).suspects, repair.observed.violations))
        if not has_suspects or AS_IT_IS in kinds(chosen or ""):
            return None
        following = self._judge_of(repair, patched)
        examination = following.examination
        found = selected(findings_of(examination), patched, self.settings) if examination.survey.violations else []
        return following if found else None


def _moved_back(result: Result, original: Sources, patched: Sources) -> Result:
    """Findings have their places in the program as the user has it."""
    moved = {id(finding): finding_before(finding, original, patched) for finding in result.findings}
    rewrites = (Rewrite(moved[id(each.finding)], each.title, each.before, each.after) for each in result.rewrites)
    return replace(result, findings=tuple(moved.values()), rewrites=tuple(rewrites))


def _joined(first: Result, later: Result) -> Result:
    """One patch, whose status is the weaker of the two."""
    fixes = {len(first.findings) + index: title for index, title in later.fixes.items()}
    weaker, other = (first, later) if later.status == "verified" else (later, first)
    which = "later" if other is later else "earlier"
    return replace(
        weaker,
        findings=(*first.findings, *later.findings),
        details=(*weaker.details, f"and for the {which} findings, {other.summary}", *other.details),
        fixes={**first.fixes, **fixes},
        before=first.before,
        after=later.after,
        rewrites=(*first.rewrites, *later.rewrites),
    )


def _question(first: Result, later: Result) -> Result:
    details = [
        *later.details,
        "it may be meant to stay as it is",
        f"{PREFER}{AS_IT_IS} leaves it, and repairs the rest",
    ]
    if first.verdict and first.status == "choice":
        # The next command has to repeat the answer that was given already.
        details = [_with_answer(line, str(first.verdict.reference)) for line in details]
    details += [
        "the patch for the rest waits for your answer",
        *change_lines(first.before, first.after),
    ]
    return replace(later, findings=(*first.findings, *later.findings), details=tuple(details))


def _with_answer(line: str, reading: str) -> str:
    return f"{PREFER}{reading},{line.removeprefix(PREFER)}" if line.startswith(PREFER) else line
