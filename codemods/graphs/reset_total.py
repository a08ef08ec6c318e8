"""Starts each step's loss from zero, where one total is added to for the whole of training.

A detach would give the same gradients, but every later loss would include the earlier ones.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Loop, Syntax, called_name, dotted, names_read, statements_in
from ..candidate import Candidate, Project
from ..editing.statements import insert_after, insert_before

TITLE = "start the total afresh at each step"
ACCUMULATING = ast.Add | ast.Sub | ast.Div


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for user_syntax, use in project.find(finding.stack("used")[:1]):
        name = _target(user_syntax.statement(use))
        if not name:
            continue
        for syntax, call in project.calls(finding.stack("read")[:1], "backward"):
            backward = syntax.statement(call)
            reset = _zeroing_of(syntax, backward, name)
            if reset is None or not _is_loss(syntax, backward, name):
                continue
            block = syntax.block(backward)
            if isinstance(syntax.parents[backward], Loop):
                yield Candidate(TITLE, (insert_before(syntax, block[0], reset),), 8, "detached")
            yield Candidate(TITLE, (insert_after(syntax, block[-1], reset),), 9, "detached")


def _zeroing_of(syntax: Syntax, backward: ast.stmt, name: str) -> str | None:
    """The code that starts the total from zero, if every later store only accumulates."""
    stores = [node for node in statements_in(syntax.scope(backward)) if _target(node) == name]
    if not stores:
        return None
    first, *later = stores
    if _is_zero(first) and all(_accumulates(store, name) for store in later):
        return syntax.text(first)
    return None


def _target(statement: ast.stmt) -> str:
    if isinstance(statement, ast.AugAssign):
        return dotted(statement.target)
    if isinstance(statement, ast.Assign):
        return dotted(statement.targets[0])
    return ""


def _is_zero(statement: ast.stmt) -> bool:
    """True of assigning `0`, `torch.tensor(0.0)` or `torch.zeros(...)`."""
    if not isinstance(statement, ast.Assign):
        return False
    value = statement.value
    if isinstance(value, ast.Call) and called_name(value) == "tensor" and value.args:
        value = value.args[0]
    if isinstance(value, ast.Constant):
        return value.value == 0
    return called_name(value) == "zeros"


def _is_loss(syntax: Syntax, backward: ast.stmt, name: str) -> bool:
    """Whether the backward is on the total, or on a multiple of it."""
    read = names_read(backward)
    if name in read:
        return True
    bindings = [node for node in syntax.block(backward) if _target(node) in read]
    return any(_has_operand(statement, name) for statement in [backward, *bindings])


def _has_operand(statement: ast.stmt, name: str) -> bool:
    if not isinstance(statement, ast.Assign) or not isinstance(statement.value, ast.BinOp):
        return False
    return name in (dotted(statement.value.left), dotted(statement.value.right))


def _accumulates(statement: ast.stmt, name: str) -> bool:
    """`0.9 * total + x` does not: an average that decays is meant to carry over."""
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.op, ACCUMULATING)
    value = getattr(statement, "value", None)
    while isinstance(value, ast.BinOp) and isinstance(value.op, ACCUMULATING):
        value = value.left
    return value is not None and dotted(value) == name
