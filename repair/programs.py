"""Repairs a project's programs one after another, without harming any."""

from dataclasses import replace
from functools import partial

from ..faults.diagnosis import findings
from ..source.text import Sources, changed_files
from ..verification.judge import Judge, TooShort
from ..verification.running.runner import Runner
from ..verification.running.runs import Program
from ..verification.verdicts import Verdict
from .all_clear import without_fault
from .choice import Repair
from .examine import announced, examine
from .report import Result
from .review import Reviewer
from .selection import selected
from .settings import Progress, Settings


def repair_programs(
    runner: Runner,
    programs: list[Program],
    sources: Sources,
    settings: Settings,
    progress: Progress,
    reviewer: Reviewer | None = None,
) -> list[tuple[Judge, Result]]:
    """Each patch is made on top of those before it."""
    runner.wait_until_ready()
    judges = [Judge(examine(runner, announced(program, progress), sources), settings.chosen) for program in programs]
    settled = [judge for judge in judges if judge.examination.is_clean]
    results, patched = [], sources
    for judge in judges:
        examination = judge.examination
        found = findings(sources, examination.aided, examination.plain) if examination.has_fault else []
        is_silenced = bool(found) and not selected(found, sources, settings)
        if not examination.has_fault or is_silenced:
            results.append((judge, without_fault(examination, bool(settings.run), is_silenced)))
            continue
        judge.others = list(settled)
        result = None
        while result is None:
            try:
                result = Repair(judge, patched, settings, progress, partial(_harm, settled), reviewer).result()
            except TooShort as later:
                judge.examination = examine(runner, examination.program, sources, later.iteration)
        patched = result.after or patched
        settled += [judge] if result.status in ("verified", "choice") else []
        results.append((judge, result))
    return results


def _harm(settled: list[Judge], sources: Sources) -> Verdict | None:
    """What a patch does to a program that was right without it."""
    for judge in settled:
        aided = judge.examination.aided
        files = changed_files(judge.examination.sources, sources)
        if aided and aided.succeeded and not aided.stopped and not any(aided.ran(file.path) for file in files):
            continue
        try:
            verdict = judge.verdict(sources)
        except TooShort as later:
            verdict = Verdict("refuted", "", f"it fails at step {later.iteration}", obligation="evidence")
        # That program need not reach the patch, so a lack of evidence is no harm.
        if verdict.status == "refuted" or verdict.obligation not in (None, "evidence"):
            return replace(verdict, reason=f"in `{judge.examination.program}`, {verdict.reason}")
    return None
