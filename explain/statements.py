"""The project's statements, in order of how directly they feed a given line.

This goes by names alone, and is fit only for ranking guesses.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..analysis.slicing import GROWING
from ..analysis.syntax import (
    Function,
    Loop,
    Syntax,
    beginning,
    called_name,
    last_name,
    nodes_in,
    statements_in,
    syntax_of,
)
from ..probe.torch_facts import writes_values
from ..source.text import SourceFile, Sources


@dataclass(frozen=True)
class Statement:
    """Of a compound statement, only the header counts."""

    syntax: Syntax
    node: ast.stmt

    @property
    def line(self) -> int:
        return beginning(self.node).lineno

    @cached_property
    def parts(self) -> list[ast.AST]:
        blocks = ast.stmt | ast.ExceptHandler | ast.match_case
        children = [child for child in ast.iter_child_nodes(self.node) if not isinstance(child, blocks)]
        return list(nodes_in(children))

    @cached_property
    def calls(self) -> set[str]:
        return {called_name(part) for part in self.parts} - {""}

    @cached_property
    def attributes(self) -> set[str]:
        return {part.attr for part in self.parts if isinstance(part, ast.Attribute)}

    @cached_property
    def reads(self) -> set[str]:
        loaded = [part for part in self.parts if isinstance(getattr(part, "ctx", None), ast.Load)]
        names = set(map(last_name, loaded))
        if isinstance(self.node, ast.AugAssign):
            names.add(_base_name(self.node.target))
        return names - {"", "self", *self.syntax.imports.keys() & {"torch", "nn", "F", "np"}}

    @cached_property
    def writes(self) -> set[str]:
        """The names of what it changes in place."""
        names = set()
        if isinstance(self.node, ast.AugAssign):
            names.add(_base_name(self.node.target))
        for part in self.parts:
            if isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store):
                names.add(_base_name(part))
            elif isinstance(part, ast.Call) and writes_values(called_name(part)):
                names.add(_base_name(part.func))
            elif isinstance(part, ast.keyword) and part.arg == "out":
                names.add(_base_name(part.value))
        return names

    @cached_property
    def binds(self) -> set[str]:
        """The names whose value it sets or changes. A `return` sets that of its function and its class."""
        names = set(self.writes)
        for part in self.parts:
            if isinstance(getattr(part, "ctx", None), ast.Store):
                names.add(last_name(part))
            elif isinstance(part, ast.Call) and called_name(part) in GROWING:
                names.add(_base_name(part.func))
        if isinstance(self.node, ast.Return):
            names.update(scope.name for scope in self.enclosing if isinstance(scope, Function | ast.ClassDef))
        return names - {"", "_"}

    @cached_property
    def enclosing(self) -> list[ast.AST]:
        return list(self.syntax.ancestors(self.node))

    @cached_property
    def loops(self) -> list[ast.AST]:
        return [node for node in self.enclosing if isinstance(node, Loop)]

    @property
    def scope(self) -> ast.AST:
        return self.syntax.scope(self.node)

    @property
    def function(self) -> str:
        return getattr(self.scope, "name", "")

    def passes(self, keyword: str) -> bool:
        """Whether it has this keyword argument, with a value other than False."""
        values = [part.value for part in self.parts if isinstance(part, ast.keyword) and part.arg == keyword]
        return any(not isinstance(value, ast.Constant) or value.value for value in values)


def statements_of(sources: Sources) -> list[Statement]:
    found = []
    for file in sources.values():
        syntax = syntax_of(file)
        found += [Statement(syntax, node) for node in statements_in(syntax.tree)]
    return found


def statement_at(statements: Sequence[Statement], file: SourceFile, line: int) -> Statement | None:
    in_file = [each for each in statements if each.syntax.file.path == file.path]
    around = [each for each in in_file if each.line <= line <= (each.node.end_lineno or each.line)]
    return max(around, key=lambda each: each.line, default=None)


def nearest_feeders(starts: Sequence[Statement], statements: Sequence[Statement]) -> Iterator[Statement]:
    """The starts, then the statements that set what they read, and so on, each round in order of distance.

    Unlike a slice, it ignores the order of running, and so gets through loops, calls and files.
    """
    by_name: defaultdict[str, list[Statement]] = defaultdict(list)
    for statement in statements:
        for name in statement.binds:
            by_name[name].append(statement)

    pending = list(starts)
    seen = set()
    for statement in pending:
        if statement in seen:
            continue
        seen.add(statement)
        yield statement
        setting = [each for name in sorted(statement.reads) for each in by_name.pop(name, [])]
        pending += sorted(setting, key=lambda each: distance(each, statement))


def distance(one: Statement, other: Statement) -> tuple[bool, bool, int]:
    return one.syntax is not other.syntax, one.scope is not other.scope, abs(one.line - other.line)


def _base_name(node: ast.AST) -> str:
    """`h` for `h[0]`, `self.h.data` and `h.view(-1).add_`."""
    while True:
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                return node.attr
            case ast.Attribute() | ast.Subscript():
                node = node.value
            case ast.Call():
                node = node.func
            case _:
                return last_name(node)
