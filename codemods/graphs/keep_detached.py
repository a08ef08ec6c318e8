"""Detaches a value as it is added to a total or put into a container."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import (
    Assignment,
    Syntax,
    called_name,
    names_read,
    nodes_in,
    parameters_of,
    targets_of,
    walk_scope,
)
from ..candidate import Candidate, Project
from ..editing.detaching import detach
from .detach_value import STORING_CALLS

MOST_SITES = 5
AT_THE_CALL = -1
# These may return the very tensor, so that its last read is the one before them.
MOVING = ("cpu", "cuda", "to", "float", "double", "contiguous", "type")


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    """The finding's reads begin with the one that stores the value, and go back from there."""
    reads = [read for read in project.expressions(finding.expressions("reads")) if _passes_on(*read[:2])]
    for rank, (syntax, node, site) in enumerate(reads[:MOST_SITES]):
        # A meter often keeps its last value too, so its caller is the better place.
        is_handed_in = rank > 0 and _is_argument(syntax, node) and _is_parameter(*reads[0][:2])
        is_best = is_handed_in and site.layout == "tensor" and called_name(syntax.parents[node]) not in STORING_CALLS
        edits = [edit for same in _same_reads(syntax, node) for edit in detach(syntax, same, site)]
        yield Candidate("keep the value without its graph", tuple(edits), AT_THE_CALL if is_best else rank)


def _same_reads(syntax: Syntax, node: ast.expr) -> list[ast.expr]:
    """The reads of the variable or item in every assignment to the same target.

    In `total = loss if total is None else total + loss`, the first `loss` would keep one graph for good.
    """
    statement = syntax.statement(node)
    is_variable = isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
    if not is_variable or not isinstance(statement, ast.Assign | ast.AugAssign):
        return [node]
    text = ast.unparse(node)
    target = _target(statement)
    assignments = (each for each in walk_scope(syntax.scope(statement)) if isinstance(each, ast.Assign | ast.AugAssign))
    values = [each.value for each in assignments if _target(each) == target]
    # In `x = f(x)`, the other assignments make the value, and do not keep it.
    if target == text:
        values = [statement.value]
    names = (part for part in nodes_in(values) if isinstance(part, type(node)) and ast.unparse(part) == text)
    return [other for other in names if _passes_on(syntax, other)] or [node]


def _target(assignment: Assignment) -> str:
    return ast.unparse(targets_of(assignment)[0])


def _passes_on(syntax: Syntax, node: ast.expr) -> bool:
    """Whether the value goes somewhere else. False for the `loss` of `loss.backward()`, or of `if loss > 0`."""
    parent = syntax.parents[node]
    call = syntax.parents.get(parent)
    if isinstance(call, ast.Call) and call.func is parent and called_name(call) in MOVING:
        return _passes_on(syntax, call)
    return not isinstance(parent, ast.Attribute | ast.Expr | ast.Compare | ast.FormattedValue)


def _is_argument(syntax: Syntax, node: ast.expr) -> bool:
    return isinstance(syntax.parents[node], ast.Call | ast.keyword) and isinstance(syntax.statement(node), ast.Expr)


def _is_parameter(syntax: Syntax, node: ast.expr) -> bool:
    """Whether the expression reads a parameter of its method, other than `self`."""
    return not set(parameters_of(syntax.scope(node))[1:]).isdisjoint(names_read(node))
