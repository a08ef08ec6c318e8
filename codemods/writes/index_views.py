"""Takes the rows of a tensor one at a time. Autograd allows a write to such a view, but not to one of `unbind`'s."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import called_name, keyword
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace

TITLE = "index the tensor instead of unbinding it"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node, _ in list(project.expressions(finding.expressions("sources")))[:1]:
        tensor, index = atom(syntax.text(node)), syntax.unused_name("i")
        call = (
            syntax.parents[syntax.parents[node]]
            if isinstance(syntax.parents[node], ast.Attribute)
            else syntax.parents[node]
        )
        if isinstance(call, ast.Call) and called_name(call) == "unbind":
            given = keyword(call, "dim") or next((argument for argument in call.args if argument is not node), None)
            dim = syntax.text(given) if given else "0"
            rows = f"[{tensor}.select({dim}, {index}) for {index} in range({tensor}.size({dim}))]"
            yield Candidate(TITLE, (replace(syntax, call, rows),), 25)
        elif called_name(call) not in ("chunk", "split"):
            yield Candidate(
                TITLE, (replace(syntax, node, f"[{tensor}[{index}] for {index} in range(len({tensor}))]"),), 25
            )
