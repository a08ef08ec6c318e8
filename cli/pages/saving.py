"""Writes the page that `--html` names."""

import os
import sys
from pathlib import Path

from ...source.errors import InputError
from ..output import terminal


def refuse_unwritable(page: Path | None) -> None:
    """Before the run. `--html train.py` is a slip that would cost the user their program."""
    if page is None:
        return
    if page.suffix in (".py", ".ipynb") or os.path.isdir(page):
        raise InputError(f"--html {page}: name the page to write, such as report.html")
    if not os.path.isdir(page.parent):
        raise InputError(f"--html {page}: there is no folder {page.parent}")


def save(page: Path, html: str) -> None:
    try:
        page.write_text(html, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{page}: cannot be written: {error.strerror}") from None
    terminal.show([f"wrote {page}"], sys.stderr)
