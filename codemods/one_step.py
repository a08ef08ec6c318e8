"""Lets two backward passes through one graph add up, where one optimizer stepped after each."""

import ast
from collections.abc import Iterator

from ..analysis.findings import Finding
from ..analysis.syntax import called_name
from .candidate import Candidate, Project
from .expressions import set_keyword
from .statements import is_training_call, remove


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, second in project.calls(finding.stack("read")[:1], "backward"):
        for _, first in project.calls(finding.stack("spent")[:1], "backward"):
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


def _calls(statement: ast.stmt, name: str) -> bool:
    return isinstance(statement, ast.Expr) and called_name(statement.value) == name
