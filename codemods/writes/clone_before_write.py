"""Points a variable at a copy just before it is written to."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Function, Loop, Syntax, names_bound, names_read, nodes_in, parameters_of
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import replace
from ..editing.operands import written_variable
from ..editing.statements import insert_before

TITLE = "write to a copy"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("reading") in ("update", "scratch") or finding.facts.get("writer") == "step":
        return
    for syntax, writer in project.find(finding.stack("written")[:1]):
        name = written_variable(syntax, writer)
        if name is None or name == "self":
            continue
        statement = syntax.statement(writer)
        scope = syntax.scope(statement)
        if isinstance(scope, Function) and name not in (*parameters_of(scope), *names_bound(scope)):
            yield Candidate(TITLE, tuple(_own_copy(syntax, scope, name)), 50)
            continue

        rebinding = f"{name} = {name}.clone()"
        # One copy before a loop is cheaper than one in every round, where it is enough.
        loop = next((node for node in syntax.around(statement) if isinstance(node, Loop)), None)
        if loop and name not in names_bound(loop):
            yield Candidate(TITLE, (insert_before(syntax, loop, rebinding),), 50)
        yield Candidate(TITLE, (insert_before(syntax, statement, rebinding),), 50)


def _own_copy(syntax: Syntax, function: Function, name: str) -> Iterator[Edit]:
    """A variable from outside the function cannot be rebound in it, so the copy gets a new name."""
    copy = syntax.unused_name(f"own_{name}")
    first = next(statement for statement in function.body if name in names_read(statement))
    yield insert_before(syntax, first, f"{copy} = {name}.clone()")
    for node in nodes_in(function.body):
        if isinstance(node, ast.Name) and node.id == name:
            yield replace(syntax, node, copy)
