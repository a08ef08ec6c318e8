"""Makes `b = a` a copy.

This is for a program that writes to `b` and then reads both names, as if they were two tensors.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, walk_scope
from ..candidate import Candidate, Project
from ..editing.expressions import call_on
from ..editing.statements import last_line

TITLE = "copy the tensor where it gets a second name"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, write in project.find(finding.stack("written")[:1]):
        statement = syntax.statement(write)
        name = _written_name(write)
        binding = _last_binding(syntax, statement, name)
        if binding is None or not isinstance(binding.value, ast.Name):
            continue
        original = binding.value
        if _is_read_next(syntax, statement, name) and _is_read_next(syntax, statement, original.id):
            yield Candidate(TITLE, (call_on(syntax, original, "clone"),), 10)


def _written_name(write: ast.AST) -> str:
    """The variable at the root of `b[0] = 1`, `b += 1` or `b.add_(1)`."""
    while not isinstance(write, ast.Name):
        if isinstance(write, ast.Assign):
            write = write.targets[0]
        elif isinstance(write, ast.AugAssign):
            write = write.target
        elif isinstance(write, ast.Call):
            write = write.func
        elif isinstance(write, ast.Expr | ast.Subscript | ast.Attribute):
            write = write.value
        else:
            return ""
    return write.id


def _mentions(syntax: Syntax, statement: ast.stmt, name: str) -> list[ast.Name]:
    """In the order in which they run, where a statement reads before it binds."""

    def order(node: ast.Name) -> tuple[int, bool]:
        return syntax.statement(node).lineno, isinstance(node.ctx, ast.Store)

    nodes = walk_scope(syntax.scope(statement))
    found = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    return sorted(found, key=order)


def _last_binding(syntax: Syntax, statement: ast.stmt, name: str) -> ast.Assign | None:
    """What last bound the name above the statement, if that is a plain assignment."""
    for node in reversed(_mentions(syntax, statement, name)):
        if node.lineno >= statement.lineno or not isinstance(node.ctx, ast.Store):
            continue
        binder = syntax.parents[node]
        if isinstance(binder, ast.Assign):
            return binder
        # `b += 1` leaves the name with the same tensor.
        if not isinstance(binder, ast.AugAssign):
            return None
    return None


def _is_read_next(syntax: Syntax, statement: ast.stmt, name: str) -> bool:
    for node in _mentions(syntax, statement, name):
        if node.lineno > last_line(statement):
            return isinstance(node.ctx, ast.Load)
    return False
