"""Points a variable at a copy just before it is written to."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Function, Loop, Syntax, names_bound, names_read, parameters_of
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import replace
from ..editing.statements import insert_before


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("reading") in ("update", "scratch"):
        return
    for syntax, writer in project.find(finding.stack("written")[:1]):
        name = _written_variable(syntax, writer)
        if name is None or name == "self":
            continue
        statement = syntax.statement(writer)
        scope = syntax.scope(statement)
        if isinstance(scope, Function) and name not in (*parameters_of(scope), *names_bound(scope)):
            yield Candidate("write to a copy", tuple(_own_copy(syntax, scope, name)), 50)
            continue
        # One copy before a loop is cheaper than one in every round, where it is enough.
        loop = next((node for node in syntax.ancestors(statement) if isinstance(node, Loop)), None)
        if loop and syntax.scope(loop) is scope and name not in names_bound(loop):
            yield Candidate("write to a copy", (insert_before(syntax, loop, f"{name} = {name}.clone()"),), 50)
        yield Candidate("write to a copy", (insert_before(syntax, statement, f"{name} = {name}.clone()"),), 50)


def _own_copy(syntax: Syntax, function: Function, name: str) -> Iterator[Edit]:
    """A variable from outside the function cannot be rebound in it, so the copy gets a name of its own."""
    copy = syntax.unused_name(f"own_{name}")
    first = next(statement for statement in function.body if name in names_read(statement))
    yield insert_before(syntax, first, f"{copy} = {name}.clone()")
    mentions = (node for statement in function.body for node in ast.walk(statement) if isinstance(node, ast.Name))
    yield from (replace(syntax, node, copy) for node in mentions if node.id == name)


def _written_variable(syntax: Syntax, node: ast.AST) -> str | None:
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Assign):
            node = node.targets[0]
        elif isinstance(node, ast.AugAssign):
            node = node.target
        elif isinstance(node, ast.Call):
            is_method = (
                isinstance(node.func, ast.Attribute)
                and node.func.attr.endswith("_")
                and not syntax.qualified(node.func)
            )
            node = node.func if is_method or not node.args else node.args[0]
        elif isinstance(node, ast.Subscript | ast.Attribute | ast.Expr):
            node = node.value
        else:
            return None
    return node.id
