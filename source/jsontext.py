"""Finds values in JSON text, so that one can be replaced without respelling the rest."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

DECODER = json.JSONDecoder()
TOKEN_START = re.compile(r"[^\s,:]")
LINE = re.compile(r"[^\n]*\n|[^\n]+")


class Extent(NamedTuple):
    """Where a value is written: from the character at `start` up to the one at `end`."""

    start: int
    end: int


def top(text: str) -> Extent:
    """The value that is the whole text."""
    return Extent(len(text) - len(text.lstrip()), len(text.rstrip()))


def items(text: str, start: int) -> Iterator[Extent]:
    """Each item of the array or object at `start`. An object's keys are items too."""
    end = start + 1
    while (token := TOKEN_START.search(text, end)) and token[0] not in "]}":
        _, end = DECODER.raw_decode(text, token.start())
        yield Extent(token.start(), end)


def member(text: str, start: int, key: str) -> Extent:
    """The key's value in the first object from `start`. Of two with one key, the last counts."""
    found = list(items(text, text.index("{", start)))
    values = {}
    for name, value in zip(found[::2], found[1::2], strict=True):
        values[json.loads(text[name.start : name.end])] = value
    return values[key]


def line_start(text: str, value: Extent, line: int) -> int:
    """Where the string starts that holds a line, from 1, of a string or an array of strings."""
    start = value.start
    if text[start] != "[":
        return start
    lines_before = 0
    for start, end in items(text, value.start):
        lines_before += json.loads(text[start:end]).count("\n")
        if lines_before >= line:
            break
    return start


def respelled(old: str, text: str, ensure_ascii: bool) -> str:
    """The JSON for `text`, laid out like `old`, which is a string or an array of lines."""
    old_lines = list(items(old, 0)) if old.startswith("[") else []
    if not old_lines:
        return json.dumps(text, ensure_ascii=ensure_ascii)

    opening = old[: old_lines[0].start]
    closing = old[old_lines[-1].end :]
    separator = "," + opening.removeprefix("[")
    if len(old_lines) > 1:
        separator = old[old_lines[0].end : old_lines[1].start]

    # JSON can escape a character in several ways, and a line that stays keeps its own.
    spellings = {json.loads(old[start:end]): old[start:end] for start, end in old_lines}
    spelled = []
    for line in LINE.findall(text):
        spelled.append(spellings.get(line) or json.dumps(line, ensure_ascii=ensure_ascii))
    return opening + separator.join(spelled) + closing
