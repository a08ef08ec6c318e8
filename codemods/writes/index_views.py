"""Takes the rows of a tensor one at a time.

Autograd allows a write to such a view, but not to one of `unbind`'s.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, keyword
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace

TITLE = "index the tensor instead of unbinding it"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    sources = list(project.expressions(finding.expressions("sources")))
    for syntax, node, _ in sources[:1]:
        tensor = atom(syntax.text(node))
        index = syntax.unused_name("i")
        user = syntax.parents[node]
        if isinstance(user, ast.Attribute):
            user = syntax.parents[user]

        if isinstance(user, ast.Call) and called_name(user) == "unbind":
            dim = _unbound_dim(syntax, user, node)
            rows = f"[{tensor}.select({dim}, {index}) for {index} in range({tensor}.size({dim}))]"
            yield Candidate(TITLE, (replace(syntax, user, rows),), 25)
        elif called_name(user) not in ("chunk", "split"):
            # Iterating over a tensor unbinds it too.
            rows = f"[{tensor}[{index}] for {index} in range(len({tensor}))]"
            yield Candidate(TITLE, (replace(syntax, node, rows),), 25)


def _unbound_dim(syntax: Syntax, unbind: ast.Call, tensor: ast.expr) -> str:
    if dim := keyword(unbind, "dim"):
        return syntax.text(dim)
    for argument in unbind.args:
        if argument is not tensor:
            return syntax.text(argument)
    return "0"
