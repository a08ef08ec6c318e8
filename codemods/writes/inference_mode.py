"""Replaces an `inference_mode`, whose tensors training later uses, by `no_grad`."""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import uncalled
from ..candidate import Candidate, Project
from ..editing.expressions import replace
from ..editing.statements import module_name


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("made")):
        for _, context in syntax.contexts(node):
            if syntax.qualified(uncalled(context)).endswith(".inference_mode"):
                torch, imports = module_name(syntax, "torch")
                edit = replace(syntax, context, f"{torch}.no_grad()")
                yield Candidate("use `no_grad` here", (*imports, edit), 10)
