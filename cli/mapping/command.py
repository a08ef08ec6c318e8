"""Sends the map to stdout, and what else there is to say to stderr."""

import sys
from pathlib import Path

from ...repair.settings import Options
from ..output import terminal
from ..output.terminal import UNSURE, Line
from ..pages import saving
from .api import map_weights


def show_map(path: Path, options: Options, as_json: bool, page: Path | None, verbose: bool) -> None:
    saving.refuse_unwritable(page)
    with terminal.progress(keeps_all=verbose) as progress:
        found = map_weights(path, progress=progress, **options)

    if as_json:
        print(found.json(), flush=True)
    elif found.weights:
        terminal.show(found.lines(), sys.stdout)
    terminal.show((Line(note, UNSURE) for note in found.notes), sys.stderr)
    if not found.weights:
        terminal.show_errors(["no map: safegrad saw no weight"])
        sys.exit(1)
    if page is not None:
        saving.save(page, found.html())
