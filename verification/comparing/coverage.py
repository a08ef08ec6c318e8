"""Finds the code that a patch changes and that no run has reached."""

import ast
from collections.abc import Iterator

from ...probe.protocol import conditional_parts
from ...source.diffs import hunks
from ...source.text import SourceFile, Sources, shown
from ..running.runs import Run


def unreached_change(old: Sources, new: Sources, before: list[Run], after: list[Run]) -> str | None:
    """A changed statement or expression that the patched runs skipped, or a deleted one that the original's did."""
    for hunk in hunks(old, new):
        added = list(_parts(new[hunk.path], hunk.new))
        removed = list(_parts(old[hunk.path], hunk.old)) if hunk.path in old else []
        for parts, others, runs in ((added, removed, after), (removed, added, before)):
            kept = {ast.dump(node) for node in others}
            for node in parts:
                is_changed = isinstance(node, ast.stmt) or ast.dump(node) not in kept
                # An expression that was replaced is judged by what replaces it.
                is_replaced = parts is removed and isinstance(node, ast.expr) and _has_expressions(added)
                if is_changed and not is_replaced and not _ran(node, str(hunk.path), runs):
                    return _describe(node, f"{shown(hunk.path)}:{node.lineno}")
    return None


def _has_expressions(parts: list[ast.stmt | ast.expr]) -> bool:
    return any(isinstance(node, ast.expr) for node in parts)


def _describe(node: ast.stmt | ast.expr, place: str) -> str:
    return f"`{ast.unparse(node)}` at {place}" if isinstance(node, ast.expr) else place


def _ran(node: ast.stmt | ast.expr, path: str, runs: list[Run]) -> bool:
    place = (path, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
    return any(place in run.places for run in runs)


def _parts(file: SourceFile, lines: range) -> Iterator[ast.stmt | ast.expr]:
    """The statements on these lines, and the parts of their expressions that run only on a condition."""
    for node in ast.walk(file.tree) if lines else ():
        if isinstance(node, ast.stmt) and _can_run(node) and _overlaps(*_own_lines(node), lines):
            yield node
        for part in conditional_parts(node):
            if _overlaps(part.lineno, part.end_lineno or part.lineno, lines) and not _passes_none_on(node, part):
                yield part


def _overlaps(first: int, last: int, lines: range) -> bool:
    return first < lines.stop and lines.start <= last


def _can_run(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module != "__future__"
    return not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))


def _own_lines(statement: ast.stmt) -> tuple[int, int]:
    """Of a block, only the header."""
    first = min([statement.lineno, *(decorator.lineno for decorator in getattr(statement, "decorator_list", []))])
    if body := getattr(statement, "body", None):
        return first, max(body[0].lineno - 1, statement.lineno)
    return first, statement.end_lineno or first


def _passes_none_on(node: ast.AST, arm: ast.expr) -> bool:
    """In `None if x is None else x.detach()`, the first arm is `x` as it was."""
    match node:
        case ast.IfExp(test=ast.Compare(ops=[operator], comparators=[ast.Constant(value=None)]) as test):
            none_arm = node.body if isinstance(operator, ast.Is) else node.orelse
            return arm is none_arm and ast.unparse(arm) in ("None", ast.unparse(test.left))
    return False
