"""Takes a forward pass out of the `no_grad` that left its loss without a graph."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, uncalled
from ..candidate import Candidate, Project
from ..editing.expressions import replace
from ..editing.statements import insert_after, remove, remove_decorator, source_of, unwrap

TITLE = "record the forward pass"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.spans("unrecorded")):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "sample":
            # A distribution has its `no_grad` inside.
            edit = replace(syntax, node.func, syntax.text(node.func).removesuffix("sample") + "rsample")
            yield Candidate("draw with `rsample`, which records a graph", (edit,), 69, "reconnected")
        for block, context in syntax.contexts(node):
            if not is_no_grad(syntax, context):
                continue
            if not isinstance(block, ast.With | ast.AsyncWith):
                yield Candidate(TITLE, (remove_decorator(syntax, context),), 70, "reconnected")
            elif isinstance(block, ast.With) and all(is_no_grad(syntax, item.context_expr) for item in block.items):
                yield from _ending_earlier(syntax, block, node)
                yield Candidate(TITLE, (unwrap(syntax, block),), 70, "reconnected")


def _ending_earlier(syntax: Syntax, block: ast.With, node: ast.AST) -> Iterator[Candidate]:
    """What comes before the node, such as a teacher's forward, stays in the block. The latest node is tried first."""
    start = next((index for index, each in enumerate(block.body) if node in ast.walk(each)), 0)
    if start:
        moved = block.body[start:]
        edits = remove(syntax, moved), insert_after(syntax, block, source_of(syntax, moved))
        yield Candidate("end the block before the term", edits, 70 - start, "reconnected")


def is_no_grad(syntax: Syntax, context: ast.expr) -> bool:
    return syntax.qualified(uncalled(context)).endswith((".no_grad", ".inference_mode"))
