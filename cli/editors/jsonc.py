"""Reads JSON that has comments and trailing commas, and adds to it without moving what is there."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ...source import jsontext

# Both patterns match strings too, so that a `//` or a `,]` inside one is passed over.
STRING = r'"(?:[^"\\\r\n]|\\.)*"'
COMMENT = re.compile(rf"{STRING}|(?P<blank>\A\ufeff|//[^\r\n]*|/\*.*?\*/)", re.DOTALL)
# The comma of `[,]` trails no item, so it is left for the parser to refuse.
TRAILING_COMMA = re.compile(rf"{STRING}|[\[{{]\s*,|(?P<blank>,(?=\s*[\]}}]))")


def loads(text: str) -> Any:
    """A text of comments alone is an empty object, as it is to VS Code.

    Raises json.JSONDecodeError.
    """
    plain = _plain(text)
    return json.loads(plain) if plain.strip() else {}


def line_of(text: str, key: str | None = None) -> int:
    """Where the top object's member has its value or, with no key, where the top value starts."""
    plain = _plain(text)
    value = jsontext.top(plain) if key is None else jsontext.member(plain, 0, key)
    return text.count("\n", 0, value.start) + 1


def add_member(text: str, key: str, value: Any) -> str:
    """Adds a last member to the top object."""
    if not _plain(text).strip():
        text = _with_empty_object(text)
    entry = f"{json.dumps(key)}: {json.dumps(value, indent=_indent_unit(text))}"
    return _append(text, jsontext.top(_plain(text)), [entry])


def extend_array(text: str, key: str, values: Sequence[Any]) -> str:
    """Adds values at the end of the array that is the top object's member `key`."""
    entries = [json.dumps(value, indent=_indent_unit(text)) for value in values]
    return _append(text, jsontext.member(_plain(text), 0, key), entries)


def _plain(text: str) -> str:
    """The text as plain JSON, with every value where it was."""
    return _blanked(TRAILING_COMMA, _blanked(COMMENT, text))


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Spaces keep every offset and line number true of the original."""

    def blank(match: re.Match[str]) -> str:
        if match["blank"]:
            return re.sub(r"[^\r\n]", " ", match[0])
        return match[0]

    return pattern.sub(blank, text)


def _with_empty_object(comments: str) -> str:
    newline = _newline(comments)
    ends_in_comment = comments.lstrip("\ufeff") and not comments.endswith("\n")
    if ends_in_comment:
        comments += newline
    return comments + "{}" + newline


def _append(text: str, container: jsontext.Extent, entries: Sequence[str]) -> str:
    """Inserts entries before the closing bracket of an array or object, below any comment there."""
    closer = container.end - 1
    code = _blanked(COMMENT, text)[:closer].rstrip()
    separator = "" if code[-1] in "[{," else ","
    trailing_comma = "," if code[-1] == "," else ""

    newline = _newline(text)
    margin = _margin(text, container.start)
    indentation = margin + _indent_unit(text)
    lines = (",\n".join(entries) + trailing_comma).split("\n")
    block = "".join(indentation + line + newline for line in lines)

    position = _line_start(text, closer)
    closer_shares_its_line = text[position:closer].strip()
    if closer_shares_its_line:
        position = closer
        block = newline + block + margin

    # The separator goes right after the last item, where no `//` comment can swallow it.
    code_end = len(code)
    return text[:code_end] + separator + text[code_end:position] + block + text[position:]


def _margin(text: str, offset: int) -> str:
    """The indentation of the line that holds an offset."""
    line = text[_line_start(text, offset) : offset]
    return line.removesuffix(line.lstrip(" \t"))


def _line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _indent_unit(text: str) -> str:
    first_indented_key = re.search(r'\n([ \t]+)"', _blanked(COMMENT, text))
    if first_indented_key:
        return first_indented_key[1]
    return "    "
