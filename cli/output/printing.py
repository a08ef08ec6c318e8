"""Sends each part of a report to its stream: what was asked for to stdout, and the rest to stderr."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TextIO

from ...repair.report import Report
from ...repair.settings import Options, Settings, resolve
from ...repair.wording.causes import merged
from . import terminal, text


def finish(
    report: Report, paths: Sequence[Path], options: Options, diff: bool = False, by_program: bool = False
) -> NoReturn:
    """`by_program` is for `verify`, whose JSON lists the programs and not the findings."""
    settings = resolve(paths[0], options)
    output_format = settings.output_format
    concise = output_format == "concise"
    terminal.show_errors(report.problems)

    if output_format not in ("full", "concise"):
        _print_for_machine(report, settings, by_program)
    elif diff and not sys.stdout.isatty():
        # A piped diff has stdout to itself. On a terminal, each patch stands beside its cause.
        _print_for_person(report, sys.stderr, concise, with_diffs=False)
        if report.has_patch:
            _print_patch(report, paths)
    else:
        _print_for_person(report, sys.stdout, concise, with_diffs=diff)
    sys.exit(report.exit_code)


def _print_for_machine(report: Report, settings: Settings, by_program: bool) -> None:
    from .machine import formatted, verdicts
    from .secrets import Secrets

    secrets = Secrets(settings.run or (), os.environ, report.original)
    by_cause = replace(report, results=tuple(map(merged, report.results)))
    output = verdicts(by_cause, secrets) if by_program else formatted(by_cause, settings.output_format, secrets)
    if output:
        print(output, flush=True)
    for result in report.results:
        terminal.show(text.verdict_lines(result, report.original), sys.stderr)
    terminal.show(text.closing_lines(report), sys.stderr)


def _print_for_person(report: Report, stream: TextIO, concise: bool, with_diffs: bool) -> None:
    for result in report.results:
        terminal.show(text.result_lines(result, report.original, concise, not with_diffs), stream)
        if with_diffs:
            terminal.show(text.diff_lines(result), stream)
    terminal.show(text.closing_lines(report), stream)


def _print_patch(report: Report, paths: Sequence[Path]) -> None:
    """Names are relative to the current folder, unless a path lies outside it: `git apply` refuses `..`."""
    folders = [path.resolve() if path.is_dir() else path.resolve().parent for path in paths]
    base = Path(os.path.commonpath(folders))
    if base.is_relative_to(Path.cwd()):
        base = Path.cwd()
    else:
        terminal.show([f"the diff applies in {base}"], sys.stderr)
    sys.stdout.buffer.write(report.diff(base))
    sys.stdout.flush()
