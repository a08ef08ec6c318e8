"""Takes a forward pass out of the `no_grad` that left its loss without a graph."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import insert_at
from ..editing.statements import indentation, newline, remove_decorator, replace_statements, source_of

TITLE = "record the forward pass"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(site.span for site in finding.expressions("unrecorded")):
        for block in syntax.ancestors(node):
            for decorator in getattr(block, "decorator_list", []):
                if is_no_grad(syntax, decorator):
                    edit = remove_decorator(syntax, decorator)
                    yield Candidate(TITLE, (edit,), 70, "reconnected")
            if isinstance(block, ast.With) and _is_only_no_grad(syntax, block):
                edit = replace_statements(syntax, [block], source_of(syntax, block.body))
                yield Candidate(TITLE, (edit,), 70, "reconnected")


def _is_only_no_grad(syntax: Syntax, block: ast.With) -> bool:
    return all(is_no_grad(syntax, item.context_expr) for item in block.items)


def is_no_grad(syntax: Syntax, context: ast.expr) -> bool:
    manager = context.func if isinstance(context, ast.Call) else context
    return syntax.qualified(manager).endswith((".no_grad", ".inference_mode"))


def decorate(syntax: Syntax, function: ast.FunctionDef, decorator: str) -> Edit:
    """Adds it below the others, where it gets the function itself and no `staticmethod`."""
    line = f"{indentation(syntax, function)}@{decorator}{newline(syntax)}"
    return insert_at(syntax, syntax.file.line_starts[function.lineno - 1], line)
