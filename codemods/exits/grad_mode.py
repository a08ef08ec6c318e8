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
                    edit = remove_decorator(syntax, decorator)
                    yield Candidate(TITLE, (edit,), 70, "reconnected")
            if isinstance(block, ast.With) and _is_only_no_grad(syntax, block):
                edit = replace_statements(syntax, [block], source_of(syntax, block.body))
                yield Candidate(TITLE, (edit,), 70, "reconnected")


def _is_only_no_grad(syntax: Syntax, block: ast.With) -> bool:
    return all(_is_no_grad(syntax, item.context_expr) for item in block.items)


def _is_no_grad(syntax: Syntax, context: ast.expr) -> bool:
    manager = context.func if isinstance(context, ast.Call) else context
    return syntax.qualified(manager).endswith((".no_grad", ".inference_mode"))
