"""The cells that a kernel has run, the variables that each reads and binds, and those that the running cell needs."""

import ast
import linecache
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ...analysis.slicing import Flow, backward_slice
from ...analysis.syntax import names_bound, names_bound_by, names_read, variable_name
from ...source import ipython
from ...source.text import parse
from . import host

# `import torch` counts as setting this name too, so that the last cell to import each module can be asked for.
IMPORTED = "import {}"


@lru_cache(maxsize=4096)
def names_of(source: str) -> Flow | None:
    """The variables that a cell sets, and those that it may read from earlier cells. None if it does not parse."""
    try:
        tree = parse(ipython.hidden(source))
    except SyntaxError:
        return None
    reads: set[str] = set()
    assigned: set[str] = set()  # for certain, by the statements so far
    for statement in tree.body:
        reads |= set(names_read(statement)) - assigned
        if isinstance(statement, ast.Assign | ast.FunctionDef | ast.ClassDef):
            assigned.update(names_bound_by(statement))
    imports = (IMPORTED.format(variable_name(node)) for node in ast.walk(tree) if isinstance(node, ast.alias))
    return Flow(tuple(sorted(reads)), frozenset((*names_bound(tree), *imports)))


@dataclass(frozen=True)
class Cell:
    number: int  # its execution count
    filename: str  # what IPython calls its code
    source: str


def execution_counts(shell: Any) -> dict[str, int]:
    """Each cell's execution count, by the file name that IPython gave its code."""
    counts = {}
    for filename in list(linecache.cache):
        if label := shell.compile.format_code_name(filename):
            counts[filename] = int(label[1].removeprefix("In[").removesuffix("]"))
    return counts


class CellHistory:
    """The cells run so far. They come from IPython's records, and so include those before `%load_ext safegrad`."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.numbers = execution_counts(shell)
        self.functions: dict[str, list[Any]] = host("definitions").live_functions(self.numbers)
        self.running = max(self.numbers.values(), default=0)

    def cells(self, named: Collection[str] = ()) -> dict[int, Cell]:
        """Code that a front end runs unseen shares its number with a cell, and so does the cell's updated version.

        Of those, the one that is `named` counts, else the last that has live functions, else the one that was typed.
        """
        ranked = []
        for position, (filename, number) in enumerate(self.numbers.items()):
            typed = self._as_typed(number, filename)
            is_live = filename in self.functions
            if filename in named or is_live or typed is not None:
                source = typed or "".join(linecache.getlines(filename))
                rank = (number, filename in named, is_live, position)
                ranked.append((rank, Cell(number, filename, source)))
        return {cell.number: cell for _, cell in sorted(ranked)}

    def _as_typed(self, number: int, filename: str) -> str | None:
        typed = self.shell.history_manager.input_hist_raw[number : number + 1]
        translated = self.shell.history_manager.input_hist_parsed[number : number + 1]
        compiled = "".join(linecache.getlines(filename))
        if typed and translated and translated[0].split() == compiled.split():
            return typed[0]
        return None

    def behind(self, source: str, named: Collection[str] = ()) -> list[Cell]:
        """The earlier cells whose functions still exist, and the last to make each import and each needed variable.

        A cell that was since edited and run again is thus left out, and so is an earlier attempt at this one.
        """
        earlier = [cell for cell in self.cells(named).values() if cell.number < self.running]
        live = {cell for cell in earlier if cell.filename in self.functions or cell.filename in named}
        flows = {}
        for cell in earlier:
            flow = names_of(cell.source)
            if flow and (cell in live or not same_code(cell.source, source)):
                flows[cell] = flow
        imports = [name for flow in flows.values() for name in flow.sets if not name.isidentifier()]
        own = names_of(source)
        return backward_slice(flows, [*imports, *(own.reads if own else ())], always=live)


def same_code(one: str, other: str) -> bool:
    """Whether two cells are equal, apart from blank lines and lines that hold only a comment."""
    return _code_lines(one) == _code_lines(other)


def _code_lines(source: str) -> list[str]:
    lines = (line.rstrip() for line in source.split("\n"))
    return [line for line in lines if line and not line.lstrip().startswith("#")]
