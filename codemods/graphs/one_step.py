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
        spenders = [call for _, call in project.calls(finding.stack("spent")[:1], "backward")]
        for first in spenders or _retaining_before(syntax, syntax.statement(second))[-1:]:
            if first not in syntax.parents:
                continue
            start, end = syntax.statement(first), syntax.statement(second)
            following = syntax.following(start)
            if end not in following:
                continue
            between = list(filter(is_training_call, following[: following.index(end)]))
            steps = {ast.dump(statement) for statement in between if _calls(statement, "step")}
            if steps and steps <= {ast.dump(statement) for statement in syntax.following(end)}:
                edits = [remove(syntax, [statement]) for statement in between]
                edits.append(set_keyword(syntax, first, "retain_graph", "True"))
                yield Candidate("step once, after both backward passes", tuple(edits), 10)


def _retaining_before(syntax: Syntax, statement: ast.stmt) -> list[ast.Call]:
    """No backward has spent a loss that shares only its trunk with the earlier one."""
    block = syntax.block(statement)
    calls = (node.value for node in block[: block.index(statement)] if isinstance(node, ast.Expr))
    return [call for call in calls if isinstance(call, ast.Call) and is_true(keyword(call, "retain_graph"))]


def _calls(statement: ast.stmt, name: str) -> bool:
    return isinstance(statement, ast.Expr) and called_name(statement.value) == name
