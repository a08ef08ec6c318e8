"""`safegrad fix`: diagnose, patch, verify, write."""

from collections.abc import Sequence
from pathlib import Path

from ..source.discovery import load
from ..source.writing import write_patch
from ..verification.verdicts import plural
from .examine import programs, start_runner
from .reach import unrefuted
from .report import Report, Result
from .review import Reviewer
from .settings import Progress, Settings


def fix(
    paths: Sequence[Path], settings: Settings, write: bool, verify: bool, progress: Progress, reviewer: Reviewer | None
) -> Report:
    sources, problems = load(paths, settings.exclusion)
    to_run = programs(paths, sources, settings) if verify else []
    outcomes = []
    if to_run or (verify and settings.device == "cuda"):
        with start_runner(sources, settings) as runner:
            # libcst is imported while the runner's process imports torch, and not at all where nothing is rewritten.
            from .programs import repair_programs

            outcomes = repair_programs(runner, to_run, sources, settings, progress, reviewer)
    results = [result for _, result in outcomes]
    patched = next((result.after for result in reversed(results) if result.after), sources)
    unreached = unrefuted(sources, patched, [(judge.examination, result) for judge, result in outcomes], settings)
    if unreached:
        from .unverified import patch_statically

        results.append(patch_statically(unreached, sources, patched, settings, not to_run, reviewer))
        patched = results[-1].after or patched
    elif not to_run and not problems:
        reason = "no script there reaches a backward; name a command after `--`" if verify else "--no-verify"
        summary = f"no fault in the source of {plural(len(sources), 'file')}. Nothing was run: {reason}"
        results.append(Result("clean", summary))
    if write:
        write_patch(sources, patched)
    return Report(tuple(results), sources, patched, tuple(problems), write)
