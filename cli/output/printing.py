"""Sends each part of a report to its stream: what was asked for to stdout, and the rest to stderr."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ...repair.report import Report
from ...repair.settings import Options, OutputFormat, resolve
from . import terminal, text


def finish(report: Report, paths: Sequence[Path], options: Options, diff: bool = False) -> NoReturn:
    _print_report(report, resolve(paths[0], options).output_format, paths if diff else ())
    sys.exit(report.exit_code)


def _print_report(report: Report, output_format: OutputFormat, diff_of: Sequence[Path]) -> None:
    """`diff_of` has the paths that the user gave, if a diff is wanted."""
    terminal.show((f"error: {problem}" for problem in report.problems), sys.stderr)
    if output_format not in ("full", "concise"):
        from .machine import FORMATS

        if output := FORMATS[output_format](report):
            print(output, flush=True)
        verdicts = (line for result in report.results for line in text.verdict_lines(result, report.original))
        terminal.show([*verdicts, *text.closing_lines(report)], sys.stderr)
        return
    # On a terminal each patch stands beside its cause. Elsewhere stdout holds nothing but the diff.
    is_piped = bool(diff_of) and not sys.stdout.isatty()
    stream = sys.stderr if is_piped else sys.stdout
    for result in report.results:
        terminal.show(text.result_lines(result, report.original, concise=output_format == "concise"), stream)
        if diff_of and not is_piped:
            terminal.show_diff(text.diff_lines(result), stream)
    terminal.show(text.closing_lines(report), stream)
    if is_piped and report.has_patch:
        _print_patch(report, diff_of)


def _print_patch(report: Report, paths: Sequence[Path]) -> None:
    """Names are relative to the current folder, unless a path lies outside it: `git apply` refuses `..`."""
    base = Path(os.path.commonpath(path.resolve() if path.is_dir() else path.resolve().parent for path in paths))
    if base.is_relative_to(Path.cwd()):
        base = Path.cwd()
    else:
        terminal.show([f"the diff applies in {base}"], sys.stderr)
    sys.stdout.buffer.write(report.diff(base))
    sys.stdout.flush()
