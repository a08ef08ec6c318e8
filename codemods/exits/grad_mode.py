"""Takes a forward pass out of the `no_grad` that left its loss without a graph."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax
from ..candidate import Candidate, Project
from ..editing.statements import remove_decorator, replace_statements, source_of

TITLE = "record the forward pass"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(site.span for site in finding.expressions("unrecorded")):
        for block in syntax.ancestors(node):
            for decorator in getattr(block, "decorator_list", []):
                if _is_no_grad(syntax, decorator):
                    yield Candidate(TITLE, (remove_decorator(syntax, decorator),), 70, "reconnected")
            if isinstance(block, ast.With) and all(_is_no_grad(syntax, item.context_expr) for item in block.items):
                edit = replace_statements(syntax, [block], source_of(syntax, block.body))
                yield Candidate(TITLE, (edit,), 70, "reconnected")


def _is_no_grad(syntax: Syntax, context: ast.expr) -> bool:
    return syntax.qualified(getattr(context, "func", context)).endswith((".no_grad", ".inference_mode"))
