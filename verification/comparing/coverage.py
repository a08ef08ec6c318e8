"""Finds the code that a patch changes and that no run has reached."""

import ast
from collections.abc import Iterator, Set

from ...probe.protocol import Place, conditional_parts
from ...source.diffs import hunks
from ...source.text import SourceFile, Sources, shown

# What a run records as having run: a statement, or a part of an expression that has a condition.
Part = ast.stmt | ast.expr


def unreached_change(old: Sources, new: Sources, before: Set[Place], after: Set[Place]) -> str | None:
    """A changed statement or expression that the patched runs skipped, or a deleted one that the original's did."""
    for hunk in hunks(old, new):
        added = list(_parts(new[hunk.path], hunk.new))
        removed = list(_parts(old[hunk.path], hunk.old)) if hunk.path in old else []

        deleted = _changed(removed, added)
        if any(isinstance(part, ast.expr) for part in added):
            # An expression that was replaced is judged by what replaces it.
            deleted = [part for part in deleted if isinstance(part, ast.stmt)]

        for parts, ran in ((_changed(added, removed), after), (deleted, before)):
            for part in parts:
                if not _ran(part, str(hunk.path), ran):
                    return _describe(part, f"{shown(hunk.path)}:{part.lineno}")
    return None


def _changed(parts: list[Part], other_version: list[Part]) -> list[Part]:
    """Every statement counts as changed, and each expression that the other version lacks."""
    kept = {ast.dump(part) for part in other_version}
    return [part for part in parts if isinstance(part, ast.stmt) or ast.dump(part) not in kept]


def _describe(part: Part, place: str) -> str:
    return f"`{ast.unparse(part)}` at {place}" if isinstance(part, ast.expr) else place


def _ran(part: Part, path: str, ran: Set[Place]) -> bool:
    place = (path, part.lineno, part.col_offset, part.end_lineno, part.end_col_offset)
    return place in ran


def _parts(file: SourceFile, lines: range) -> Iterator[Part]:
    """The statements on these lines, and the parts of their expressions that run only on a condition."""
    if not lines:
        return
    for node in ast.walk(file.tree):
        if isinstance(node, ast.stmt) and _can_run(node) and _overlaps(*_own_lines(node), lines):
            yield node
        for part in conditional_parts(node):
            last_line = part.end_lineno or part.lineno
            if _overlaps(part.lineno, last_line, lines) and not _passes_none_on(node, part):
                yield part


def _overlaps(first: int, last: int, lines: range) -> bool:
    return first < lines.stop and lines.start <= last


def _can_run(statement: ast.stmt) -> bool:
    """A `__future__` import and a docstring are only declarations."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module != "__future__"
    return not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))


def _own_lines(statement: ast.stmt) -> tuple[int, int]:
    """Of a block, only the header."""
    decorators = getattr(statement, "decorator_list", [])
    first = min(node.lineno for node in (statement, *decorators))
    body = getattr(statement, "body", None)
    if body:
        return first, max(body[0].lineno - 1, statement.lineno)
    return first, statement.end_lineno or first


def _passes_none_on(node: ast.AST, arm: ast.expr) -> bool:
    """In `None if x is None else x.detach()`, the first arm is `x` as it was."""
    match node:
        case ast.IfExp(test=ast.Compare(ops=[operator], comparators=[ast.Constant(value=None)]) as test):
            none_arm = node.body if isinstance(operator, ast.Is) else node.orelse
            return arm is none_arm and ast.unparse(arm) in ("None", ast.unparse(test.left))
    return False
