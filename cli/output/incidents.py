"""Words what a live watch has seen."""

import shlex
from collections.abc import Iterator, Sequence

from ...explain.incidents import Explanation
from ...probe.protocol import DEFAULT_STEPS, STEPS_PAST_FAULT
from ...repair.report import Result, Rewrite
from . import text
from .terminal import UNSURE, Line

ONLY_A_GUESS = "this is a guess, since safegrad did not trace the cause"


def lines(explanation: Explanation, command: Sequence[str] = (), path: str = ".") -> Iterator[Line]:
    """`command` is the one that runs the training, if there is one."""
    yield Line(_heading(explanation), "bold")
    *found, _ = text.result_lines(_as_result(explanation), explanation.sources, with_changes=True)
    suggestion = explanation.suggestion
    # The other edits belong to the first cause. Only a cause's heading is not indented.
    second = next((index for index, line in enumerate(found) if index and not line.text.startswith(" ")), len(found))
    yield from found[:second]
    for other in suggestion.others if suggestion else ():
        yield Line(text.with_cells(f"   or       {other}", explanation.sources))
    yield from found[second:]
    if explanation.is_guess:
        yield Line(ONLY_A_GUESS, UNSURE)
    if suggestion:
        yield Line("that edit is unverified: it may run, and train wrongly", UNSURE)
    if command:
        yield Line(f"to repair it and verify the patch: {shlex.join(fix_command(explanation.step, command, path))}")


def _heading(explanation: Explanation) -> str:
    if explanation.is_crash:
        return f"safegrad: the crash at step {explanation.step}"
    if explanation.is_possible:
        return f"safegrad: possibly a silent fault, from step {explanation.step}"
    return f"safegrad: a silent fault, from step {explanation.step}"


def _as_result(explanation: Explanation) -> Result:
    findings = explanation.findings
    suggestion = explanation.suggestion
    if suggestion is None:
        return Result("found", "", findings)
    rewrite = Rewrite(findings[0], suggestion.title, explanation.sources, suggestion.patched)
    fixes = dict.fromkeys(suggestion.covered, suggestion.title)
    return Result("unverified", "", findings, fixes=fixes, rewrites=(rewrite,))


def fix_command(step: int, command: Sequence[str], path: str) -> list[str]:
    steps = step + STEPS_PAST_FAULT
    reach = ["--steps", str(steps)] if steps > DEFAULT_STEPS else []
    return ["safegrad", "fix", path, *reach, "--", *command]
