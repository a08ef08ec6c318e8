"""Sends the comparison to stdout, and exits with its verdict."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ...repair.settings import Options
from ...source.errors import InputError
from ..output import terminal
from ..pages import saving
from .api import compare


def show_comparison(
    commands: Sequence[str], without: Any, options: Options, as_json: bool, page: Path | None, verbose: bool
) -> NoReturn:
    if options.get("run") or len(commands) not in (1, 2):
        raise InputError("give each command as one string, as in `safegrad compare 'python a.py' 'python b.py'`")
    saving.refuse_unwritable(page)
    with terminal.progress(keeps_all=verbose) as progress:
        found = compare(*commands, without=without, progress=progress, **options)

    if as_json:
        print(found.json(), flush=True)
    terminal.show(found.lines(), sys.stderr if as_json else sys.stdout)
    if page is not None:
        saving.save(page, found.html())
    sys.exit(found.exit_code)
