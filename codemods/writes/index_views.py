"""Takes the rows of a tensor one at a time.

Autograd allows a write to such a view, but not to one of `unbind`'s.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted, keyword, passed_for
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace

TITLE = "index the tensor instead of unbinding it"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    sources = list(project.expressions(finding.expressions("sources")))
    for syntax, node, _ in sources[:1]:
        tensor = atom(syntax.text(node))
        index = syntax.unused_name("i", "j", "k", within=syntax.statement(node))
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
            is_listed = isinstance(user, ast.Call) and dotted(user.func) == "list"
            yield Candidate(TITLE, (replace(syntax, user if is_listed else node, rows),), 25)
            yield from _as_list_of_one(finding, project, syntax, node)


def _as_list_of_one(finding: Finding, project: Project, syntax: Syntax, iterated: ast.expr) -> Iterator[Candidate]:
    """A function that expects several weights is given one, and takes its rows for them: `penalise(head.weight)`."""
    for caller_syntax, caller in project.calls(finding.stack("made")[1:2], ""):
        given = passed_for(dotted(iterated), syntax.scope(iterated), caller)
        if given is not None and finding.facts.get("writer") == "step":
            edit = replace(caller_syntax, given, f"[{caller_syntax.text(given)}]")
            yield Candidate("pass the weight in a list", (edit,), 24)


def _unbound_dim(syntax: Syntax, unbind: ast.Call, tensor: ast.expr) -> str:
    if dim := keyword(unbind, "dim"):
        return syntax.text(dim)
    for argument in unbind.args:
        if argument is not tensor:
            return syntax.text(argument)
    return "0"
