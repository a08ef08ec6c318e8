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


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for user_syntax, use in project.find(finding.stack("used")[:1]):
        name = _target(user_syntax.statement(use))
        for syntax, backward in project.calls(finding.stack("read")[:1], "backward"):
            statement = syntax.statement(backward)
            stores = [node for node in statements_in(syntax.scope(statement)) if name and _target(node) == name]
            if not (stores and _is_zero(stores[0]) and _is_loss(syntax, statement, name)):
                continue
            if all(_accumulates(store, name) for store in stores[1:]):
                block, reset = syntax.block(statement), syntax.text(stores[0])
                if isinstance(syntax.parents[statement], Loop):
                    yield Candidate(TITLE, (insert_before(syntax, block[0], reset),), 8, "detached")
                yield Candidate(TITLE, (insert_after(syntax, block[-1], reset),), 9, "detached")


def _target(statement: ast.stmt) -> str:
    if isinstance(statement, ast.AugAssign):
        return dotted(statement.target)
    return dotted(statement.targets[0]) if isinstance(statement, ast.Assign) else ""


def _is_zero(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Assign) else None
    value = value.args[0] if isinstance(value, ast.Call) and called_name(value) == "tensor" and value.args else value
    return called_name(value) == "zeros" or (isinstance(value, ast.Constant) and value.value == 0)


def _is_loss(syntax: Syntax, backward: ast.stmt, name: str) -> bool:
    """Whether the backward is on the total, or on a multiple of it."""
    sources = [backward, *(node for node in syntax.block(backward) if _target(node) in names_read(backward))]
    values = (node.value for node in sources if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp))
    return name in names_read(backward) or any(name in (dotted(value.left), dotted(value.right)) for value in values)


def _accumulates(statement: ast.stmt, name: str) -> bool:
    """`0.9 * total + x` does not: an average that decays is meant to carry over."""
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.op, ast.Add | ast.Sub | ast.Div)
    value = getattr(statement, "value", None)
    while isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add | ast.Sub | ast.Div):
        value = value.left
    return value is not None and dotted(value) == name
