"""`compare` in Python."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack, get_args

from ...probe.comparing.format import Feature
from ...repair.comparing import running
from ...repair.comparing.programs import words_of
from ...repair.comparing.report import EXIT_CODES, ComparisonReport
from ...repair.settings import Options, Progress, resolve
from ...source.errors import InputError
from ..output.secrets import Secrets
from ..output.terminal import Line, plain_text
from . import machine, page, text

Command = str | Sequence[str]


class Comparison:
    """Whether two configurations train the same, and where they part. `str` gives what `safegrad compare` prints."""

    def __init__(self, report: ComparisonReport) -> None:
        self._report = report
        self._secrets = _secrets_of(report.commands, report)
        self.verdict = report.verdict
        self.message = self._secrets.hide(report.message)
        self.steps = report.steps
        self.difference = report.difference
        self.notes = tuple(map(self._secrets.hide, report.notes))
        self.exit_code = EXIT_CODES[report.verdict]

    def __bool__(self) -> bool:
        """So that `assert compare(a, b)` holds only if they train the same."""
        return self.verdict == "same"

    def __repr__(self) -> str:
        return plain_text(self.lines())

    def lines(self) -> list[Line]:
        return [line._replace(text=self._secrets.hide(line.text)) for line in text.lines_of(self._report)]

    def json(self) -> str:
        return machine.as_json(self._report, self._secrets)

    def html(self) -> str:
        return page.as_html(self._report, self._secrets)


def compare(
    first: Command,
    second: Command | None = None,
    *,
    without: Feature | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Runs two commands in the current folder, isolated as under `fix`, or one with and `without` a feature."""
    if without is not None and without not in get_args(Feature):
        raise InputError(f"--without takes one of {', '.join(get_args(Feature))}")
    if (second is None) == (without is None):
        raise InputError("give two commands, each as one string, or --without and one command")
    commands = words_of(first), words_of(first if second is None else second)
    settings = resolve(Path.cwd(), options)
    secrets = _secrets_of(commands)

    def tell(message: str) -> None:
        if progress:
            progress(secrets.hide(message))

    return Comparison(running.compare(commands, without, settings, tell))


def _secrets_of(commands: Sequence[Sequence[str]], report: ComparisonReport | None = None) -> Secrets:
    return Secrets([word for command in commands for word in command], os.environ, report.sources if report else {})
