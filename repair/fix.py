"""`safegrad fix`: diagnose, patch, verify, write."""

from collections.abc import Sequence
from pathlib import Path

from ..source.discovery import load
from ..source.text import Sources
from ..source.writing import write_patch
from ..verification.verdicts import plural
from .entry_points import programs
from .examine import start_runner
from .reach import unrefuted
from .report import Report, Result
from .review import Reviewer
from .settings import Progress, Settings


def fix(
    paths: Sequence[Path],
    settings: Settings,
    write: bool,
    verify: bool,
    progress: Progress,
    reviewer: Reviewer | None,
) -> Report:
    sources, problems = load(paths, settings.exclusion)
    to_run = programs(paths, sources, settings) if verify else []

    outcomes = []
    # `--device cuda` without a GPU is an error even if there is nothing to run.
    if to_run or (verify and settings.device == "cuda"):
        with start_runner(sources, settings) as runner:
            # libcst is imported while the runner's process imports torch,
            # and not at all where nothing is rewritten.
            from .programs import repair_programs

            outcomes = repair_programs(runner, to_run, sources, settings, progress, reviewer)
    results = [result for _, result in outcomes]
    # Each patch includes those before it.
    patched = sources
    for result in results:
        patched = result.after or patched

    examined = [(judge.examination, result) for judge, result in outcomes]
    unreached = unrefuted(sources, patched, examined, settings)
    if unreached:
        from .unverified import patch_statically

        result = patch_statically(unreached, sources, patched, settings, not to_run, reviewer)
        results.append(result)
        patched = result.after or patched
    elif not to_run and not problems:
        results.append(_nothing_was_run(sources, verify))

    if write:
        write_patch(sources, patched)
    return Report(tuple(results), sources, patched, tuple(problems), write)


def _nothing_was_run(sources: Sources, verify: bool) -> Result:
    no_script = "no script there reaches a backward; name a command after `--`"
    reason = no_script if verify else "--no-verify"
    files = plural(len(sources), "file")
    return Result("clean", f"no fault in the source of {files}. Nothing was run: {reason}")
