"""Makes two tensors of one, where a program writes to it and then reads it under two names, as if they differed.

The second name comes from `b = a` before the write, or from the write itself, as in `b = a.relu_()`.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, names_bound, walk_scope
from ..candidate import Candidate, Project
from ..editing.expressions import call_on
from ..editing.statements import last_line
from . import out_of_place
from .targets import written_variable

TITLE = "copy the tensor where it gets a second name"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, write in project.find(finding.stack("written")[:1]):
        statement = syntax.statement(write)
        if _is_taken_for_a_function(syntax, write):
            yield from out_of_place.propose(finding, project)
        name = written_variable(syntax, write)
        if name is None:
            continue
        binding = _last_binding(syntax, statement, name)
        if binding is None or not isinstance(binding.value, ast.Name):
            continue
        original = binding.value
        if _is_read_next(syntax, statement, name) and _is_read_next(syntax, statement, original.id):
            yield Candidate(TITLE, (call_on(syntax, original, "clone"),), 10)


def _is_taken_for_a_function(syntax: Syntax, write: ast.AST) -> bool:
    """Whether the program uses a write's result, and then reads the operand too."""
    if not isinstance(write, ast.Call) or isinstance(syntax.parents[write], ast.Expr):
        return False
    operand = next(iter(write.args), None)
    if isinstance(write.func, ast.Attribute) and write.func.attr.endswith("_"):
        is_method = not syntax.qualified(write.func).startswith("torch.")
        if is_method:
            operand = write.func.value
    statement = syntax.statement(write)
    if not isinstance(operand, ast.Name) or operand.id in names_bound(statement):
        return False
    return _is_read_next(syntax, statement, operand.id)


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
