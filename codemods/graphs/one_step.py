"""Lets two backward passes through one graph add up, where one optimizer stepped after each."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, is_true, keyword
from ..candidate import Candidate, Project
from ..editing.expressions import set_keyword
from ..editing.statements import is_training_call, remove


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, second in project.calls(finding.stack("read")[:1], "backward"):
        firsts = [call for _, call in project.calls(finding.stack("spent")[:1], "backward")]
        if not firsts:
            firsts = _retaining_before(syntax, syntax.statement(second))[-1:]
        for first in firsts:
            if first in syntax.parents:  # It is in the same file.
                yield from _step_once(syntax, first, second)


def _step_once(syntax: Syntax, first: ast.Call, second: ast.Call) -> Iterator[Candidate]:
    """Drops the training calls between two backward passes, if each step among them comes again."""
    following = syntax.following(syntax.statement(first))
    end = syntax.statement(second)
    if end not in following:
        return
    between = list(filter(is_training_call, following[: following.index(end)]))

    steps = {ast.dump(statement) for statement in between if _is_step(statement)}
    if steps and steps.issubset(map(ast.dump, syntax.following(end))):
        edits = [remove(syntax, [statement]) for statement in between]
        edits.append(set_keyword(syntax, first, "retain_graph", "True"))
        yield Candidate("step once, after both backward passes", tuple(edits), 10, "sum")


def _retaining_before(syntax: Syntax, statement: ast.stmt) -> list[ast.Call]:
    """No backward has spent a loss that shares only its trunk with the earlier one."""
    calls = []
    for earlier in syntax.preceding(statement):
        call = earlier.value if isinstance(earlier, ast.Expr) else None
        if isinstance(call, ast.Call) and is_true(keyword(call, "retain_graph")):
            calls.append(call)
    return calls


def _is_step(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and called_name(statement.value) == "step"
