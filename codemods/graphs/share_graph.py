"""Lets two losses of one step share a graph: one backward for their sum, or a graph that the first one keeps."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name
from ..candidate import Candidate, Project
from ..editing.expressions import set_keyword
from ..editing.statements import replace_statements

NAMES = ("backward", "grad")


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("carried") or not finding.facts.get("freed"):
        return
    for syntax, first in project.calls(finding.stack("spent")[:1], *NAMES):
        for _, second in project.calls(finding.stack("read")[:1], *NAMES):
            losses = [_loss(syntax, call) for call in (first, second)] if second in syntax.parents else [None]
            pair = [syntax.statement(call) for call in (first, second)] if all(losses) else []
            if pair and syntax.following(pair[0])[:1] == pair[1:]:
                text = f"({losses[0]} + {losses[1]}).backward()"
                yield Candidate("sum the losses", (replace_statements(syntax, pair, text),), 18)
        if called_name(first) in NAMES:
            yield Candidate(
                "keep the graph for the second backward", (set_keyword(syntax, first, "retain_graph", "True"),), 50
            )


def _loss(syntax: Syntax, call: ast.Call) -> str | None:
    """The loss of a statement that is a bare `loss.backward()`."""
    if call.args or call.keywords or not isinstance(call.func, ast.Attribute) or call.func.attr != "backward":
        return None
    is_simple = isinstance(call.func.value, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.BinOp)
    is_alone = isinstance(syntax.parents[call], ast.Expr) and "#" not in syntax.file.lines[call.lineno - 1]
    return syntax.text(call.func.value) if is_simple and is_alone else None
