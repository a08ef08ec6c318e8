"""Prints lines, in colour on a terminal."""

import os
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple, TextIO

# Styles, in Rich's words.
BAD = "bold red"
GOOD = "bold green"
UNSURE = "yellow"
ASIDE = "dim"

# Source text and file names must not steer the terminal, break a line or reorder it.
CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Line(NamedTuple):
    text: str
    style: str | None = None


def show(lines: Iterable[Line | str], stream: TextIO) -> None:
    has_colour = _has_colour(stream)
    for line in lines:
        text, style = Line(line) if isinstance(line, str) else line
        text = CONTROL.sub(_escaped, text)
        if style and has_colour:
            text = _styled(text, style)
        stream.write(f"{text}\n")
    stream.flush()


def show_errors(messages: Iterable[str]) -> None:
    show((Line(f"error: {message}", BAD) for message in messages), sys.stderr)


def show_progress(message: str) -> None:
    show([Line(message, ASIDE)], sys.stderr)


def _has_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return stream.isatty()


def _escaped(control: re.Match[str]) -> str:
    return repr(control[0]).strip("'")


def _styled(text: str, style: str) -> str:
    """A `Style` leaves the text alone, where a `Console` would expand its tabs and wrap it."""
    # Rich is slow to import, and piped output has no use for it.
    from rich.style import Style

    return Style.parse(style).render(text)
