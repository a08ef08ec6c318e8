"""Hides the lines of a cell that are IPython's own, in a way that can be taken back."""

import io
import re

from . import timing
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
            if not _unwrap_timed(lines, index):
                _hide(lines, index)
        else:
            return "".join(lines)


def restored(text: str) -> str:
    """The cell again, from the text below the added line."""
    return timing.restored(text).replace(HIDDEN, "").replace(COMMENT, "")


def _holds_no_python(source: str) -> bool:
    magic = CELL_MAGIC.match(source)
    if magic and magic[1] not in RUN_AS_PYTHON:
        return True
    return LONE_COMMAND.fullmatch(source) is not None


def _unwrap_timed(lines: list[str], index: int) -> bool:
    """Leaves only the code of a `%time` line. False for any other line."""
    end = index + 1
    while timing.is_continued(lines[end - 1]) and end < len(lines):
        end += 1
    written = "".join(lines[index:end])
    code = timing.as_code(written, _is_in_function(lines, index))
    above = lines[index - 1]
    if code is None or timing.restored(above + code) != timing.restored(above) + written:
        return False
    lines[index:end] = io.StringIO(code, newline="").readlines()
    return True


def _is_in_function(lines: list[str], index: int) -> bool:
    depth = len(lines[index]) - len(lines[index].lstrip())
    for line in reversed(lines[:index]):
        code = line.lstrip()
        indent = len(line) - len(code)
        if code and not code.startswith(("#", ")")) and indent < depth:
            if code.startswith(("def ", "async def ")):
                return True
            depth = indent
    return False


def _hide(lines: list[str], index: int) -> None:
    """Hides a line, and those that a backslash joins to it."""
    code = lines[index].lstrip()
    lines[index] = lines[index].removesuffix(code) + HIDDEN + code
    while timing.is_continued(lines[index]) and index + 1 < len(lines):
        index += 1
        # A comment alone, unlike a second `pass`, fits a block of any depth.
        lines[index] = COMMENT + lines[index]
