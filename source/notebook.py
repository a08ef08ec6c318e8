"""A Jupyter notebook as one program. Edits to it change only their own lines of the JSON."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from . import ipython, jsontext
from .errors import InputError
from .text import SourceFile, refuse_if_large, shown

# The line below a heading, mostly blank, keeps it from being taken for a comment
# on the cell's first statement.
HEADING = "# safegrad: cell {}\n"
HEADINGS = re.compile(rf"^# safegrad: cell (\d+)\n(?:{ipython.OPENER})?\n", re.MULTILINE)
IS_CODE = {"code": True, "markdown": False, "raw": False}


@dataclass(frozen=True)
class Notebook(SourceFile):
    """`text` is the code cells in order, each under a heading, with IPython's own lines hidden."""

    stored: str = field(default="", repr=False)

    @classmethod
    def decode(cls, path: Path, data: bytes) -> "Notebook":
        try:
            encoding = json.detect_encoding(data)
            stored = data.decode(encoding)
            cells = _code_cells(stored)
        except json.JSONDecodeError as error:
            raise InputError(f"{shown(path)}:{error.lineno}: not valid JSON: {error.msg}") from None
        except KeyError as error:
            raise InputError(f"{shown(path)}: not a notebook of format 4: {error} is missing or unknown") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{shown(path)}: not a notebook of format 4: {error}") from None
        refuse_if_large(path, sum(map(len, cells.values())))
        return cls(path, _program(path, cells), encoding, stored)

    @cached_property
    def cells(self) -> dict[int, str]:
        """The source of each code cell, by its place among all cells, from 1."""
        _, *pieces = HEADINGS.split(self.text)
        cells = {}
        for number, text in zip(pieces[::2], pieces[1::2], strict=True):
            cells[int(number)] = ipython.restored(text.removesuffix("\n"))
        return cells

    @cached_property
    def _headings(self) -> list[tuple[int, int]]:
        """The line and number of each cell's heading."""
        headings = []
        for line, text in enumerate(self.lines, 1):
            # The pattern also wants the line below the heading.
            if match := HEADINGS.match(text + "\n"):
                headings.append((line, int(match[1])))
        return headings

    def cell_and_line(self, line: int) -> tuple[int | None, int]:
        for heading_line, cell in reversed(self._headings):
            if heading_line <= line:
                return cell, max(line - heading_line - 1, 1)
        return None, max(line - 1, 1)

    def parses(self) -> bool:
        """An edit across cells can give a program that no notebook holds, and none can store."""
        try:
            reloaded = _program(self.path, self.cells)
        except InputError:
            return False
        if list(self.cells) != list(_code_cells(self.stored)):
            return False
        return _filled_lines(reloaded) == _filled_lines(self.text) and super().parses()

    def encode(self) -> bytes:
        stored = self.stored
        cell_array = jsontext.member(stored, 0, "cells")
        cells = list(jsontext.items(stored, cell_array.start))
        # From the last cell up, so that the places of the cells above stay true.
        for number, old_source in reversed(_code_cells(stored).items()):
            source = self.cells[number]
            if source != old_source:
                start, end = jsontext.member(stored, cells[number - 1].start, "source")
                spelled = jsontext.respelled(stored[start:end], source, self.stored.isascii())
                stored = stored[:start] + spelled + stored[end:]
        return stored.encode(self.encoding)


def _code_cells(stored: str) -> dict[int, str]:
    document = json.loads(stored)
    if not _is_python(document.get("metadata", {})):
        return {}
    sources = {}
    for number, cell in enumerate(document["cells"], 1):
        if IS_CODE[cell["cell_type"]]:
            sources[number] = "".join(cell["source"])
    return sources


def _is_python(metadata: dict[str, Any]) -> bool:
    language = metadata.get("kernelspec", {}).get("language")
    if not language:
        language = metadata.get("language_info", {}).get("name")
    return not language or language.lower().startswith("python")


def _program(path: Path, cells: dict[int, str]) -> str:
    pieces = []
    for number, source in cells.items():
        try:
            pieces += [HEADING.format(number), ipython.hidden(source), "\n"]
        except SyntaxError as error:
            line = (error.lineno or 2) - 1  # without the line that `hidden` adds
            raise InputError(f"{shown(path)}:cell {number}:{line}: syntax error: {error.msg}") from None
    return "".join(pieces)


def _filled_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line]
