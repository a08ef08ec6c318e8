"""For a write to a leaf: puts an update under `no_grad`, or stops a scratch tensor being a leaf."""

import ast
from collections.abc import Iterator
from itertools import takewhile

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, keyword, parameters_of, receiver
from ...probe.torch_facts import writes_values
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import drop_keyword, replace
from ..editing.statements import module_name, remove, wrap

UPDATE_TITLE = "update under `no_grad`"
SCRATCH_TITLE = "do not make the scratch tensor a leaf"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("reading") == "update":
        yield from _under_no_grad(finding, project)
    else:
        yield from _not_a_leaf(finding, project)


def _not_a_leaf(finding: Finding, project: Project) -> Iterator[Candidate]:
    rank = 10 if finding.facts.get("reading") == "scratch" else 60
    for syntax, call in project.calls(finding.stack("made")[:1], ""):
        if keyword(call, "requires_grad"):
            yield Candidate(SCRATCH_TITLE, (drop_keyword(syntax, call, "requires_grad"),), rank)
        elif called_name(call) == "requires_grad_" and _is_made_here(syntax, receiver(call)):
            yield Candidate(SCRATCH_TITLE, (_without_call(syntax, call),), rank)


def _is_made_here(syntax: Syntax, tensor: ast.expr) -> bool:
    """A function that marks what it is given, as a hook does, is there for that, and has other callers."""
    if isinstance(tensor, ast.Name):
        return tensor.id not in parameters_of(syntax.scope(tensor))
    return isinstance(tensor, ast.Call)


def _without_call(syntax: Syntax, call: ast.Call) -> Edit:
    statement = syntax.statement(call)
    if isinstance(statement, ast.Expr) and statement.value is call:
        return remove(syntax, [statement])
    return replace(syntax, call, syntax.text(receiver(call)))


def _under_no_grad(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, writer in project.find(finding.stack("written")[:1]):
        torch, imports = module_name(syntax, "torch")
        header = f"with {torch}.no_grad():"
        statement = syntax.statement(writer)
        yield Candidate(UPDATE_TITLE, (*imports, wrap(syntax, _in_a_row(syntax, statement), header)), 9)
        yield Candidate(UPDATE_TITLE, (*imports, wrap(syntax, [statement], header)), 10)


def _in_a_row(syntax: Syntax, update: ast.stmt) -> list[ast.stmt]:
    """The update and the writes right beside it. Each of their findings gets this same edit, so they share a block."""
    before = takewhile(_is_update, reversed(syntax.preceding(update)))
    return [*reversed(list(before)), update, *takewhile(_is_update, syntax.following(update))]


def _is_update(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.AugAssign):
        return not isinstance(statement.value, ast.Constant) or not isinstance(statement.value.value, int)
    return isinstance(statement, ast.Expr) and writes_values(called_name(statement.value))
