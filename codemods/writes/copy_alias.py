"""Makes `b = a` a copy, where the program writes to `b` and then reads both names, as if they were two tensors."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, walk_scope
from ..candidate import Candidate, Project
from ..editing.expressions import call_on

TITLE = "copy the tensor where it gets a second name"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, write in project.find(finding.stack("written")[:1]):
        statement, name = syntax.statement(write), _written_name(write)
        binding = _last_binding(syntax, statement, name)
        if binding is None or not isinstance(binding.value, ast.Name):
            continue
        if _is_read_next(syntax, statement, name) and _is_read_next(syntax, statement, binding.value.id):
            yield Candidate(TITLE, (call_on(syntax, binding.value, "clone"),), 10)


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
    found = (node for node in walk_scope(syntax.scope(statement)) if isinstance(node, ast.Name) and node.id == name)
    return sorted(found, key=lambda node: (syntax.statement(node).lineno, isinstance(node.ctx, ast.Store)))


def _last_binding(syntax: Syntax, statement: ast.stmt, name: str) -> ast.Assign | None:
    earlier = (node for node in _mentions(syntax, statement, name) if node.lineno < statement.lineno)
    binders = [syntax.parents[node] for node in earlier if isinstance(node.ctx, ast.Store)]
    binders = [binder for binder in binders if not isinstance(binder, ast.AugAssign)]
    return binders[-1] if binders and isinstance(binders[-1], ast.Assign) else None


def _is_read_next(syntax: Syntax, statement: ast.stmt, name: str) -> bool:
    last_line = statement.end_lineno or statement.lineno
    following = next((node for node in _mentions(syntax, statement, name) if node.lineno > last_line), None)
    return following is not None and isinstance(following.ctx, ast.Load)
