"""Rewrites `w = w - 0.1 * w.grad` as `w = (w - 0.1 * w.grad).detach().requires_grad_()`."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import call_on
from ..editing.statements import insert_after


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    """The update's last operation may be in place, as in `w *= 0.99` or `w.clamp_(-1, 1)`."""
    for syntax, update in project.find(finding.stack("made")[:1]):
        if isinstance(update, ast.AugAssign):
            name = syntax.text(update.target)
            edit = insert_after(syntax, update, f"{name} = {name}.detach().requires_grad_()")
        elif isinstance(update, ast.expr):
            statement = syntax.statement(update)
            is_alone = isinstance(statement, ast.Expr) and statement.value is update
            edit = call_on(syntax, update, "detach_" if is_alone else "detach", "requires_grad_")
        else:
            continue
        yield Candidate("make a leaf of the update", (edit,), 10)
