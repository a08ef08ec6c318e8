"""Makes a tensor from a batched one, so that `vmap` gives each sample its own."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace

TITLE = "make the tensor from a batched one"
# `x.new_zeros` and its kin take the same arguments as these.
FACTORIES = ("torch.zeros", "torch.ones", "torch.empty", "torch.full")
MOST_VARIABLES = 2


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("made")[:1]):
        if not isinstance(node, ast.expr):
            continue
        for variable in finding.holders[:MOST_VARIABLES]:
            yield Candidate(TITLE, (_made_from(syntax, node, variable.expression),), 12)


def _made_from(syntax: Syntax, node: ast.expr, batched: str) -> Edit:
    if isinstance(node, ast.Call) and syntax.qualified(node.func) in FACTORIES:
        return replace(syntax, node.func, f"{batched}.new_{called_name(node)}")
    return replace(syntax, node, f"{atom(syntax.text(node))}.add({batched}.new_zeros(()))")
