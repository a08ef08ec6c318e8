"""The cells that a kernel has run, the variables that each reads and binds, and those that the running cell needs."""

import ast
import linecache
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ...source import ipython
from ...source.text import parse
from . import host

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class CellNames:
    reads: frozenset[str]  # errs on the side of too many
    binds: frozenset[str]
    imports: frozenset[str]


@lru_cache(maxsize=4096)
def names_of(source: str) -> CellNames | None:
    """The variables that a cell reads, binds and imports. None if it does not parse."""
    try:
        tree = parse(ipython.hidden(source))
    except SyntaxError:
        return None
    reads: set[str] = set()
    assigned: set[str] = set()  # for certain, by the statements so far
    for statement in tree.body:
        reads |= set(_read_in(statement)) - assigned
        if isinstance(statement, ast.Assign | ast.FunctionDef | ast.ClassDef):
            assigned.update(_bound_in(statement))
    imports = (name for node in ast.walk(tree) if isinstance(node, ast.alias) for name in _bound_in(node))
    return CellNames(frozenset(reads), frozenset(_bound_in(tree)), frozenset(imports))


def _read_in(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Name(id=name, ctx=ast.Load()) | ast.AugAssign(target=ast.Name(id=name)):
                yield name


def _bound_in(root: ast.AST) -> Iterator[str]:
    """The names that a statement binds in its own scope, and not those inside its functions or comprehensions."""
    nodes = [root]
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.alias(name=module, asname=alias):
                yield alias or module.partition(".")[0]
            case _ if not isinstance(node, (*FUNCTIONS, *COMPREHENSIONS)):
                nodes += ast.iter_child_nodes(node)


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
        """The earlier cells whose functions still exist, and the last to bind each variable that is needed.

        A cell that was since edited and run again is thus left out.
        """
        own = names_of(source)
        needed = set(own.reads if own else ())
        imported: set[str] = set()
        kept = []
        for cell in reversed(self.cells(named).values()):
            names = names_of(cell.source)
            if names is None or cell.number >= self.running:
                continue
            is_live = cell.filename in self.functions or cell.filename in named
            is_earlier_attempt = same_code(cell.source, source)
            is_needed = bool(names.binds & needed or names.imports - imported)
            if is_live or (is_needed and not is_earlier_attempt):
                kept.append(cell)
                needed = (needed - names.binds) | names.reads
                imported |= names.imports
        return kept[::-1]


def same_code(one: str, other: str) -> bool:
    """Whether two cells are equal, apart from blank lines and lines that hold only a comment."""
    return _code_lines(one) == _code_lines(other)


def _code_lines(source: str) -> list[str]:
    lines = (line.rstrip() for line in source.split("\n"))
    return [line for line in lines if line and not line.lstrip().startswith("#")]
