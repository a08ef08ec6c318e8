"""Replaces `f(..., out=t)`, which autograd cannot follow, by `t.copy_(f(...))`, which it can."""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import keyword
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace, rewritten, without_keyword


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, call in project.calls(finding.stack("written")[:1], ""):
        if out := keyword(call, "out"):
            computed = rewritten(syntax.text(call), lambda node: without_keyword(node, "out"))
            copy = f"{atom(syntax.text(out))}.copy_({computed})"
            yield Candidate("copy the result in", (replace(syntax, call, copy),), 10)
