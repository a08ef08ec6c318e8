"""Prints lines, in colour on a terminal."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import TextIO

# The parameters of ANSI's "select graphic rendition", by how a line starts.
REPORT_STYLES = {
    r"SG\d+ |\S.*:\d+:\d+: SG\d+ |not fixed|refuted|error:": "1;31",
    "verified on": "1;32",
    "unverified|choice": "33",
}
DIFF_STYLES = {r"(---|\+\+\+) ": "1", r"\+": "32", "-": "31", "@@": "36"}
# Source text and file names must not steer the terminal, break a line or reorder it.
CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def show(lines: Iterable[str], stream: TextIO) -> None:
    _write(lines, stream, REPORT_STYLES)


def show_diff(lines: Iterable[str], stream: TextIO) -> None:
    _write(lines, stream, DIFF_STYLES)


def _write(lines: Iterable[str], stream: TextIO, styles: Mapping[str, str]) -> None:
    has_colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for line in lines:
        line = CONTROL.sub(lambda match: repr(match[0])[1:-1], line)
        style = has_colour and next((style for start, style in styles.items() if re.match(start, line)), None)
        stream.write(f"\x1b[{style}m{line}\x1b[0m\n" if style else f"{line}\n")
    stream.flush()
