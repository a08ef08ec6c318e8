"""Hides the lines of a cell that are IPython's own, in a way that can be taken back."""

import io
import re

from .text import parse

COMMENT = "# safegrad: not run: "
HIDDEN = f"pass  {COMMENT}"
# IPython also takes a few commands without their `%`.
# Alone in a cell, `cd /data` is not a division.
COMMANDS = "(pip|conda|cd|ls|pwd|cat|cp|mv|rm|mkdir)"
LONE_COMMAND = re.compile(rf"""{COMMANDS}( +[-\w/.~"'][^=\n]*)?\s*""")
# `!ls`, `%time f()` or `?f`; `files = !ls`; `f??`; `pip install x`.
OWN_LINE = re.compile(rf"\s*([!%?]|[\w.,\s]+=\s*[!%]|[\w.*]+\?+\s*$|{COMMANDS}\s+[^\s=(])")
CELL_MAGIC = re.compile(r"\s*%%(\w*)")
RUN_AS_PYTHON = ("time", "timeit", "capture", "prun")  # cell magics whose body is Python
# IPython lets a whole cell be indented.
INDENTED = re.compile(r"(\s*\n)?[ \t]+[^\s#]")
OPENER = "if True:"


def hidden(source: str) -> str:
    """The cell as Python, below one added line.

    Raises SyntaxError for what is neither Python nor IPython's.
    """
    cell_lines = io.StringIO(source, newline="").readlines()
    if _holds_no_python(source):
        return "\n" + "".join(HIDDEN + line for line in cell_lines)

    added_line = f"{OPENER}\n" if INDENTED.match(source) else "\n"
    lines = [added_line, *cell_lines]
    # Only a line that Python rejects is IPython's: `% n` may continue an expression.
    while True:
        try:
            parse("".join(lines))
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            if not OWN_LINE.match(lines[index]):
                raise
            _hide(lines, index)
        else:
            return "".join(lines)


def restored(text: str) -> str:
    """The cell again, from the text below the added line."""
    return text.replace(HIDDEN, "").replace(COMMENT, "")


def _holds_no_python(source: str) -> bool:
    magic = CELL_MAGIC.match(source)
    if magic and magic[1] not in RUN_AS_PYTHON:
        return True
    return LONE_COMMAND.fullmatch(source) is not None


def _hide(lines: list[str], index: int) -> None:
    """Hides a line, and those that a backslash joins to it."""
    code = lines[index].lstrip()
    lines[index] = lines[index].removesuffix(code) + HIDDEN + code
    while lines[index].rstrip("\r\n").endswith("\\") and index + 1 < len(lines):
        index += 1
        # A comment alone, unlike a second `pass`, fits a block of any depth.
        lines[index] = COMMENT + lines[index]
