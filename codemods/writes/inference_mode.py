"""Replaces an `inference_mode`, whose tensors training later uses, by `no_grad`."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax
from ..candidate import Candidate, Project
from ..editing.expressions import replace
from ..editing.statements import module_name


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("made")):
        for context in _contexts_around(syntax, node):
            manager = context.func if isinstance(context, ast.Call) else context
            if syntax.qualified(manager).endswith(".inference_mode"):
                torch, imports = module_name(syntax, "torch")
                edit = replace(syntax, context, f"{torch}.no_grad()")
                yield Candidate("use `no_grad` here", (*imports, edit), 10)


def _contexts_around(syntax: Syntax, node: ast.AST) -> Iterator[ast.expr]:
    """The decorators and the context managers that enclose a node, the innermost block's first."""
    for block in syntax.ancestors(node):
        yield from getattr(block, "decorator_list", [])
        for item in getattr(block, "items", []):
            yield item.context_expr
