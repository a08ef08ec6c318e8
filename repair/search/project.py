"""Repairs a project's programs one after another, without harming any."""

from dataclasses import replace
from functools import partial

from ...source.text import Sources, changed_files
from ...verification.examination import Examination
from ...verification.judge import Judge, TooShort
from ...verification.running.runner import Runner
from ...verification.running.runs import Program
from ...verification.verdicts import Verdict
from ..programs.examine import examined_judges, findings_of
from ..report import Result
from ..review import Reviewer
from ..selection import selected
from ..settings import Progress, Settings
from ..wording.all_clear import without_fault
from ..wording.explanation import notes
from .rounds import Rounds


def repair_programs(
    runner: Runner,
    programs: list[Program],
    sources: Sources,
    settings: Settings,
    progress: Progress,
    reviewer: Reviewer | None = None,
) -> list[tuple[Judge, Result]]:
    """Each patch is made on top of those before it."""
    judges = examined_judges(runner, programs, sources, settings, progress)
    # The programs that are right, as they came or with a patch. Later patches must not harm them.
    settled = [judge for judge in judges if judge.examination.is_clean]
    harm = partial(_harm, settled)

    outcomes = []
    patched = sources
    for judge in judges:
        examination = judge.examination
        is_silenced = _is_silenced(examination, settings)
        if is_silenced and examination.silent_difference:
            # The fault that is ignored has ended the examination early, and must not hide those that are not.
            examination = judge.examination = examination.surveyed()
            is_silenced = not examination.survey.violations
        if not examination.has_fault or is_silenced:
            result = without_fault(examination, is_silenced)
            details = (*result.details, *notes(examination.survey.noted, sources, settings))
            outcomes.append((judge, replace(result, details=details)))
            continue

        judge.others = list(settled)
        result, last_judge = Rounds(settings, progress, harm, reviewer).repair(judge, patched)
        patched = result.after or patched
        if result.verdict and result.verdict.is_accepted:
            settled.append(last_judge)
        outcomes.append((judge, result))
    return outcomes


def _is_silenced(examination: Examination, settings: Settings) -> bool:
    """Whether the program has findings, and the user ignores them all."""
    if not examination.has_fault:
        return False
    found = findings_of(examination)
    return bool(found) and not selected(found, examination.sources, settings)


def _harm(settled: list[Judge], sources: Sources) -> Verdict | None:
    """What a patch does to a program that was right without it."""
    for judge in settled:
        if _is_untouched(judge.examination, sources):
            continue
        try:
            verdict = judge.verdict(sources)
        except TooShort as later:
            reason = f"it fails at step {later.iteration}"
            verdict = Verdict("refuted", "", reason, obligation="evidence")
        # That program need not reach the patch, so a lack of evidence is no harm.
        if verdict.status == "refuted" or verdict.obligation not in (None, "evidence"):
            return replace(verdict, reason=f"in `{judge.examination.program}`, {verdict.reason}")
    return None


def _is_untouched(examination: Examination, sources: Sources) -> bool:
    """Whether the program ran to its end without running any file that the patch changes."""
    observed = examination.observed
    if not observed or not observed.succeeded or observed.stopped:
        return False
    files = changed_files(examination.sources, sources)
    return not any(observed.ran(file.path) for file in files)
