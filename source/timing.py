"""Turns a `%time` or `%timeit` line into the code that it runs, in a way that can be taken back.

The magic moves into a comment at the end of its line, which goes wherever a patch moves that line.
"""

import ast
import io
import re

from .text import parse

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


def as_code(line: str, is_in_function: bool) -> str | None:
    """For a line with those that backslashes join to it. None unless it times Python code."""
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
    """Whether they bind a name. A loop cannot follow `class` on its line, and is left as it is."""
    for statement in statements:
        if isinstance(statement, ast.Assign):
            parts = (node for target in statement.targets for node in ast.walk(target))
            if any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) for node in parts):
                return True
    return False


def restored(text: str) -> str:
    if MARK not in text:
        return text
    lines: list[str] = []
    for line in io.StringIO(text, newline="").readlines():
        if MARKED.search(line):
            while lines and is_continued(lines[-1]) and "#" not in lines[-1]:
                line = lines.pop() + line
            line = _with_magic(line)
        lines.append(line)
    return "".join(lines)


def is_continued(line: str) -> bool:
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
