"""A Jupyter notebook, or the cells of a running kernel, as one program.

Edits to a notebook change only their own lines of the JSON.
"""

import ast
import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from . import ipython, jsontext
from .errors import InputError
from .text import SourceFile, parse, refuse_if_large, refuse_if_out_of_memory, shown

# The line below a heading, mostly blank, keeps it from being taken for a comment
# on the cell's first statement.
HEADING = "# safegrad: cell {}\n"
HEADINGS = re.compile(rf"^# safegrad: cell (\d+)\n(?:{ipython.OPENER})?\n", re.MULTILINE)
IS_CODE = {"code": True, "markdown": False, "raw": False}

# Runs and reports know each source by a path.
KERNEL_FILE = "<kernel>.ipynb"


@dataclass(frozen=True)
class Notebook(SourceFile):
    """`text` is the code cells in order, each under a heading, with IPython's own lines hidden."""

    stored: str = field(default="", repr=False)
    order: tuple[int, ...] = ()  # the numbers of the code cells, as they run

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
        refuse_if_out_of_memory(path, "\n".join(cells.values()))
        return cls(path, program_of(path, cells), encoding, stored, tuple(cells))

    def in_counted_order(self) -> "Notebook | None":
        """With the cells in the order in which Jupyter last ran them. None if that is the same."""
        stored_cells = json.loads(self.stored)["cells"] if self.order else []
        ranks = {}
        latest = 0
        for number in sorted(self.order):
            count = stored_cells[number - 1].get("execution_count")
            # People run the imports at the top again, each time that they add one.
            is_leading_import = latest == 0 and _only_imports(self.cells[number])
            if not isinstance(count, int) or is_leading_import:
                # It follows all the cells above it.
                count = latest
            ranks[number] = count
            latest = max(latest, count)

        order = tuple(sorted(ranks, key=ranks.__getitem__))
        if order == self.order:
            return None
        text = program_of(self.path, {number: self.cells[number] for number in order})
        return replace(self, text=text, order=order)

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

    def shown_character(self, line: int, column: int) -> int:
        index = self.character(line, column)
        return index + ipython.shift(self.lines[line - 1], index)

    def as_written(self, text: str) -> str:
        return ipython.restored(text)

    def is_stored_as(self, data: bytes) -> bool:
        return data == self.stored.encode(self.encoding)

    def stored_line(self, line: int) -> int:
        """The line of the JSON that holds a line of the text."""
        cell, line_in_cell = self.cell_and_line(line)
        if cell is None:
            return 1
        start = jsontext.line_start(self.stored, self._source_extent(cell), line_in_cell)
        return self.stored.count("\n", 0, start) + 1

    @cached_property
    def _cell_extents(self) -> list[jsontext.Extent]:
        cell_array = jsontext.member(self.stored, 0, "cells")
        return list(jsontext.items(self.stored, cell_array.start))

    def _source_extent(self, cell: int) -> jsontext.Extent:
        return jsontext.member(self.stored, self._cell_extents[cell - 1].start, "source")

    def parses(self) -> bool:
        """Whether it parses cell by cell too.

        An edit across two cells can give a program that no notebook could store.
        """
        try:
            reloaded = program_of(self.path, self.cells)
        except InputError:
            return False
        if tuple(self.cells) != self.order:
            return False
        return _filled_lines(reloaded) == _filled_lines(self.text) and super().parses()

    def encode(self) -> bytes:
        stored = self.stored
        # From the last cell up, so that the places of the cells above stay true.
        for number, old_source in reversed(_code_cells(stored).items()):
            source = self.cells[number]
            if source != old_source:
                start, end = self._source_extent(number)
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


def program_of(path: Path, cells: dict[int, str]) -> str:
    pieces = []
    for number, source in cells.items():
        try:
            pieces += [HEADING.format(number), ipython.hidden(source), "\n"]
        except SyntaxError as error:
            line = (error.lineno or 2) - 1  # without the line that `hidden` adds
            raise InputError(f"{shown(path)}:cell {number}:{line}: syntax error: {error.msg}") from None
    return "".join(pieces)


def _only_imports(source: str) -> bool:
    """A hidden line is a `pass`."""
    statements = parse(ipython.hidden(source)).body
    return all(isinstance(node, ast.Import | ast.ImportFrom | ast.Pass) for node in statements)


def _filled_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line]


@dataclass(frozen=True)
class Cells(Notebook):
    @classmethod
    def of(cls, cells: dict[int, str]) -> Self:
        path = Path.cwd() / KERNEL_FILE
        return cls(path, program_of(path, cells), order=tuple(cells))

    @cached_property
    def extents(self) -> dict[int, range]:
        """The lines of the text that belong to each cell, with the one that is added above its first."""
        ends = [line for line, _ in self._headings[1:]]
        ends.append(len(self.lines) + 1)
        return {cell: range(line + 1, end) for (line, cell), end in zip(self._headings, ends, strict=True)}

    @cached_property
    def lines_run_earlier(self) -> frozenset[int]:
        """The lines of top-level assignments and calls in every cell but the last. A run does not repeat them."""
        last = self.extents[self.order[-1]]
        plain = (node for node in self.tree.body if isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr))
        return frozenset(node.lineno for node in plain if node.lineno < last.start)

    def encode(self) -> bytes:
        return self.text.encode(self.encoding)
