"""Turns a cell into plain Python, in a way that can be taken back.

    !ls               becomes    pass  # safegrad: not run: !ls
    %time train()     becomes    train()  # safegrad: timed statement [%time ]

The magic of a timed line stands in a comment at its end, and so goes wherever a patch moves that line.
"""

import ast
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

ASSIGNMENT = r"[\w.][\w., \t]*=[ \t]*"
TIME = r"%time[ \t]+(?:--no-raise-error[ \t]+)?"
TIMEIT = r"%timeit[ \t]+(?:-[nrpv][ \t]*\w+[ \t]+|-[cqot]+[ \t]+)*"
# `t = %timeit -o f()` binds the timings and not the value, so all before `f()` is the magic.
TIMED_LINE = re.compile(
    rf"(?P<indent>[ \t]*)(?:(?P<target>{ASSIGNMENT})(?={TIME}))?"
    rf"(?P<magic>{TIME}|(?:{ASSIGNMENT})?{TIMEIT})(?P<code>.*?)(?P<end>\r?\n)?",
    re.DOTALL,
)
MARK = "# safegrad: timed"
# The magic stood before the statement, or before the value that the statement assigns.
MARKED = re.compile(rf" {{0,2}}{MARK} (?P<part>statement|value) \[(?P<magic>[^\]]*)\]")
# The names that `%timeit` binds are its own, like those in the body of a class.
OWN_SCOPE = "class _Timed: "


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
    return _with_magics(text).replace(HIDDEN, "").replace(COMMENT, "")


def _holds_no_python(source: str) -> bool:
    magic = CELL_MAGIC.match(source)
    if magic and magic[1] not in RUN_AS_PYTHON:
        return True
    return LONE_COMMAND.fullmatch(source) is not None


def _unwrap_timed(lines: list[str], index: int) -> bool:
    """Leaves only the code of a `%time` line. False for any other line."""
    end = index + 1
    while _is_continued(lines[end - 1]) and end < len(lines):
        end += 1
    written = "".join(lines[index:end])
    code = _timed_code(written, _is_in_function(lines, index))
    above = lines[index - 1]
    if code is None or _with_magics(above + code) != _with_magics(above) + written:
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
    while _is_continued(lines[index]) and index + 1 < len(lines):
        index += 1
        # A comment alone, unlike a second `pass`, fits a block of any depth.
        lines[index] = COMMENT + lines[index]


def _timed_code(line: str, is_in_function: bool) -> str | None:
    """`%time f()` as `f()`, with the magic in a comment. None for a line that times no Python code.

    `line` includes the lines that backslashes join to it.
    """
    match = TIMED_LINE.fullmatch(line)
    if match is None:
        return None
    target = match["target"] or ""
    code = target + match["code"]
    try:
        statements = parse(code).body
    except SyntaxError:
        return None
    if not statements:
        return None

    # In a function, `%time` gets a copy of the variables.
    has_own_scope = not target and (is_in_function or "%timeit" in match["magic"])
    if has_own_scope and _are_assignments(statements):
        code = OWN_SCOPE + code
    part = "value" if target else "statement"
    return f"{match['indent']}{code}  {MARK} {part} [{match['magic']}]{match['end'] or ''}"


def _are_assignments(statements: list[ast.stmt]) -> bool:
    """Whether one of them binds a name, as `x = f()` does. A loop does not count: it cannot follow `class ...:`."""
    for statement in statements:
        if isinstance(statement, ast.Assign):
            parts = (node for target in statement.targets for node in ast.walk(target))
            if any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) for node in parts):
                return True
    return False


def _with_magics(text: str) -> str:
    if MARK not in text:
        return text
    lines: list[str] = []
    for line in io.StringIO(text, newline="").readlines():
        if MARKED.search(line):
            while lines and _is_continued(lines[-1]) and "#" not in lines[-1]:
                line = lines.pop() + line
            line = _with_magic(line)
        lines.append(line)
    return "".join(lines)


def _is_continued(line: str) -> bool:
    return line.rstrip("\r\n").endswith("\\")


def _with_magic(line: str) -> str:
    mark = MARKED.search(line)
    assert mark
    unmarked = line[: mark.start()] + line[mark.end() :]
    code = unmarked.lstrip(" \t")
    indent = unmarked.removesuffix(code)
    assignment = re.match(ASSIGNMENT, code) if mark["part"] == "value" else None
    target = assignment[0] if assignment else ""
    return indent + target + mark["magic"] + code.removeprefix(target).removeprefix(OWN_SCOPE)


def shift(line: str, index: int) -> int:
    """How much further to the right the user sees the character at an index of a line."""
    mark = MARKED.search(line)
    if mark is None:
        return 0
    code = line.lstrip(" \t")
    assignment = re.match(ASSIGNMENT, code) if mark["part"] == "value" else None
    if assignment and index < len(line) - len(code) + assignment.end():
        return 0
    added = OWN_SCOPE if code.startswith(OWN_SCOPE) else ""
    return len(mark["magic"]) - len(added)
