"""Reads JSON that has comments and trailing commas, and adds to it without moving what is there."""

import json
import re
from collections.abc import Sequence
from typing import Any

# Both patterns match strings too, so that a `//` or a `,]` inside one is passed over.
STRING = r'"(?:[^"\\\r\n]|\\.)*"'
COMMENT = re.compile(rf"{STRING}|(?P<blank>\A\ufeff|//[^\r\n]*|/\*.*?\*/)", re.DOTALL)
TRAILING_COMMA = re.compile(rf"{STRING}|[\[{{]\s*,|(?P<blank>,(?=\s*[\]}}]))")


def loads(text: str) -> Any:
    """A text of comments alone is an empty object, as it is to VS Code. Raises json.JSONDecodeError."""
    plain = _plain(text)
    return json.loads(plain) if plain.strip() else {}


def line_of(text: str, key: str | None = None) -> int:
    """Where the top object's member has its value or, with no key, where the top value starts."""
    plain = _plain(text)
    start = _top(plain)[0] if key is None else _members(plain)[key][0]
    return text.count("\n", 0, start) + 1


def add_member(text: str, key: str, value: Any) -> str:
    """Adds a last member to the top object."""
    if not _plain(text).strip():
        ends_in_comment = text.lstrip("\ufeff") and not text.endswith("\n")
        text += f"{_newline(text) if ends_in_comment else ''}{{}}{_newline(text)}"
    return _append(text, *_top(_plain(text)), [f"{json.dumps(key)}: {json.dumps(value, indent=_indent_unit(text))}"])


def extend_array(text: str, key: str, values: Sequence[Any]) -> str:
    """Adds values at the end of the array that is the top object's member `key`."""
    entries = [json.dumps(value, indent=_indent_unit(text)) for value in values]
    return _append(text, *_members(_plain(text))[key], entries)


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Spaces keep every offset and line number true of the original."""
    return pattern.sub(lambda match: re.sub(r"[^\r\n]", " ", match[0]) if match["blank"] else match[0], text)


def _plain(text: str) -> str:
    return _blanked(TRAILING_COMMA, _blanked(COMMENT, text))


def _top(plain: str) -> tuple[int, int]:
    return len(plain) - len(plain.lstrip()), len(plain.rstrip())


def _members(plain: str) -> dict[str, tuple[int, int]]:
    """The start and end of each value in the top object. Of two with one key, the last counts."""
    spans, end = {}, 0
    while key := re.compile(rf"({STRING})\s*:\s*").search(plain, end):
        _, end = json.JSONDecoder().raw_decode(plain, key.end())
        spans[json.loads(key[1])] = key.end(), end
    return spans


def _append(text: str, start: int, end: int, entries: Sequence[str]) -> str:
    """Inserts entries before the closing bracket of `text[start:end]`, below any comment there."""
    newline, closer = _newline(text), end - 1
    code = _blanked(COMMENT, text)[:closer].rstrip()
    separator = "" if code[-1] in "[{," else ","
    trailing = "," if code[-1] == "," else ""
    opening_line = text[_line_start(text, start) : start]
    margin = opening_line.removesuffix(opening_line.lstrip(" \t"))
    lines = (",\n".join(entries) + trailing).split("\n")
    block = "".join(f"{margin}{_indent_unit(text)}{line}{newline}" for line in lines)
    at = _line_start(text, closer)
    if text[at:closer].strip():
        at, block = closer, f"{newline}{block}{margin}"
    return f"{text[: len(code)]}{separator}{text[len(code) : at]}{block}{text[at:]}"


def _line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _indent_unit(text: str) -> str:
    first = re.search(r'\n([ \t]+)"', _blanked(COMMENT, text))
    return first[1] if first else "    "
