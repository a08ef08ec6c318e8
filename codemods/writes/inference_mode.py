"""Replaces an `inference_mode`, whose tensors training later uses, by `no_grad`."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import replace
from ..editing.statements import module_name


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("made")):
        for block in syntax.ancestors(node):
            for context in [
                *getattr(block, "decorator_list", []),
                *(item.context_expr for item in getattr(block, "items", [])),
            ]:
                if syntax.qualified(context.func if isinstance(context, ast.Call) else context).endswith(
                    ".inference_mode"
                ):
                    torch, imports = module_name(syntax, "torch")
                    yield Candidate(
                        "use `no_grad` here", (*imports, replace(syntax, context, f"{torch}.no_grad()")), 10
                    )
