"""Makes a write go to a new tensor, which the other names of the old one do not see.

masked = frames.clone()   # where it gets its second name
x = x / length            # or at the write itself
"""

import ast
from collections.abc import Iterator
from dataclasses import replace

from ...analysis.findings import Finding
from ...analysis.index import index_of
from ...analysis.syntax import Assignment, Syntax
from ...probe.vocabulary import Role
from ..candidate import Candidate, Project
from ..editing.expressions import call_on
from ..editing.operands import written_variable
from ..editing.statements import insert_before
from . import out_of_place

TITLE = "copy the tensor where it gets a second name"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    # State that a write has made is read by that same write, one step later.
    role: Role = "written" if finding.stack("written") else "used"
    for candidate in (*out_of_place.inplace_off(finding, project), *out_of_place.at(finding, project, role)):
        yield replace(candidate, rank=10, gives="copy")
    # A helper that writes to its argument gets a copy from its caller.
    for depth, (syntax, write) in enumerate(project.find(finding.stack(role))):
        statement = syntax.statement(write)
        name = written_variable(syntax, write)
        if name is None or name == "self":
            continue
        if original := _bound_to(syntax, statement, name):
            yield Candidate(TITLE, (call_on(syntax, original, "clone"),), 11 + depth, "copy")
        rebinding = insert_before(syntax, statement, f"{name} = {name}.clone()")
        yield Candidate("write to a copy", (rebinding,), 20 + depth, "copy")


def _bound_to(syntax: Syntax, statement: ast.stmt, name: str) -> ast.expr | None:
    """The `a` of the last `name = a` above the statement, if that is another name for a tensor, or a part of one."""
    values = index_of(syntax.file).values_of(name, syntax.scope(statement))
    above = [value for value in values if value.lineno < statement.lineno]
    value = next((value for value in reversed(above) if isinstance(syntax.parents[value], Assignment)), None)
    return value if isinstance(value, ast.Name | ast.Attribute | ast.Subscript) else None
