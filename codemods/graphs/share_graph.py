"""Lets two losses of one step share a graph.

Either one backward runs on their sum, or the first backward keeps the graph.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import set_keyword
from ..editing.flags import set_by_caller
from ..editing.statements import replace_statements

KEEP = "keep the graph for the second backward"
BACKWARD_CALLS = ("backward", "grad")
SUMMABLE = ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.BinOp


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if not finding.facts.get("freed"):
        return
    if finding.facts.get("carried"):
        # Until a step changes the weights, each backward may reach back through the state.
        if not finding.expressions("outdated") and (edits := keeping(finding, project)):
            yield Candidate(KEEP, edits, 60)
        return
    # With its graph kept, the backward would still find other weights than those that it saved.
    if finding.facts.get("needs_weights"):
        return
    for syntax, first in project.calls(finding.stack("spent")[:1], *BACKWARD_CALLS):
        for _, second in project.calls(finding.stack("read")[:1], *BACKWARD_CALLS):
            if second in syntax.parents:  # It is in the same file.
                yield from _summed(syntax, first, second)
    if edits := keeping(finding, project):
        is_enough = finding.facts.get("needs_freed") and not finding.expressions("outdated")
        # One call that meets its own graph again usually lacks a forward, and not the graph.
        is_two_calls = finding.stack("spent") != finding.stack("read")
        rank = 19 if is_enough and is_two_calls else 50
        for edit in set_by_caller(project, finding.stack("spent"), "retain_graph", "True"):
            yield at_old_weights(finding, KEEP, (edit,), rank)
        yield at_old_weights(finding, KEEP, edits, rank)


def at_old_weights(finding: Finding, title: str, edits: tuple[Edit, ...], rank: int) -> Candidate:
    """A patch that keeps an outdated loss at its old value, as a detach does, and so cannot match a recomputation."""
    return Candidate(title, edits, rank, "detached" if finding.expressions("outdated") else "same")


def keeping(finding: Finding, project: Project) -> tuple[Edit, ...]:
    """The edits by which the backward that freed the graph keeps it."""
    calls = project.calls(finding.stack("spent")[:1], *BACKWARD_CALLS)
    return tuple(
        set_keyword(syntax, call, "retain_graph", "True")
        for syntax, call in calls
        if called_name(call) in BACKWARD_CALLS
    )


def _summed(syntax: Syntax, first: ast.Call, second: ast.Call) -> Iterator[Candidate]:
    """One backward for two that directly follow each other."""
    first_loss, second_loss = _loss(syntax, first), _loss(syntax, second)
    if not first_loss or not second_loss:
        return
    upper, lower = syntax.statement(first), syntax.statement(second)
    if syntax.following(upper)[:1] == [lower]:
        text = f"({first_loss} + {second_loss}).backward()"
        yield Candidate("sum the losses", (replace_statements(syntax, [upper, lower], text),), 18)


def _loss(syntax: Syntax, call: ast.Call) -> str | None:
    """The loss of a statement that is a bare `loss.backward()`."""
    if call.args or call.keywords or not isinstance(syntax.parents[call], ast.Expr):
        return None
    if not isinstance(call.func, ast.Attribute) or call.func.attr != "backward":
        return None
    # Replacing the line would lose its comment.
    if "#" in syntax.file.lines[call.lineno - 1]:
        return None
    loss = call.func.value
    return syntax.text(loss) if isinstance(loss, SUMMABLE) else None
