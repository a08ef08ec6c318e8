"""Takes a forward pass out of the `no_grad` that left its loss without a graph."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, uncalled
from ..candidate import Candidate, Project
from ..editing.statements import remove_decorator, unwrap

TITLE = "record the forward pass"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.spans("unrecorded")):
        for block, context in syntax.contexts(node):
            if not is_no_grad(syntax, context):
                continue
            if not isinstance(block, ast.With | ast.AsyncWith):
                yield Candidate(TITLE, (remove_decorator(syntax, context),), 70, "reconnected")
            elif isinstance(block, ast.With) and all(is_no_grad(syntax, item.context_expr) for item in block.items):
                yield Candidate(TITLE, (unwrap(syntax, block),), 70, "reconnected")


def is_no_grad(syntax: Syntax, context: ast.expr) -> bool:
    return syntax.qualified(uncalled(context)).endswith((".no_grad", ".inference_mode"))
