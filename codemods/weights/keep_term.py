"""Keeps a term of the loss in its graph. The run has shown which cuts feed it, so all of them go at once."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import end_of, start_of
from ..editing.statements import module_name
from ..exits import numpy_to_torch, reconnect

TITLE = "keep the term in the graph"
MOST_WAYS = 6


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    # `reconnect` ranks its candidates by the number of cuts that they remove.
    widest_first = sorted(reconnect.propose(finding, project), key=lambda candidate: -candidate.rank)
    for rank, candidate in enumerate(widest_first[:MOST_WAYS], 2):
        yield replace(candidate, title=TITLE, rank=rank)

    cuts = tuple(finding.spans("cuts"))
    found = list(project.find(cuts))
    if any(_wraps_a_list(node) for _, node in found):
        edits = (edit for syntax, node in found for edit in _removal(syntax, node))
        yield Candidate(TITLE, tuple(dict.fromkeys(edits)), 0, "reconnected")
    for syntax, node in found[:1]:
        if ".numpy()" in syntax.text(syntax.statement(node)):
            for candidate in numpy_to_torch.propose(replace(finding, stacks={"used": cuts}), project):
                yield replace(candidate, rank=1)


def _wraps_a_list(node: ast.AST) -> bool:
    is_wrapping = isinstance(node, ast.Call) and called_name(node) in reconnect.REWRAPPING
    return is_wrapping and isinstance(next(iter(getattr(node, "args", ())), None), ast.List | ast.ListComp)


def _removal(syntax: Syntax, node: ast.AST) -> tuple[Edit, ...]:
    """The edits for one cut. For `torch.tensor([a.item()])` they leave the list alone: `a.item()` is a cut too."""
    if not isinstance(node, ast.Call) or not _wraps_a_list(node):
        return next(reconnect.repairs(syntax, node), ())
    torch, imports = module_name(syntax, "torch")
    path, items = syntax.file.path, node.args[0]
    head = Edit(path, start_of(syntax, node), start_of(syntax, items), f"{torch}.stack(")
    return *imports, head, Edit(path, end_of(syntax, items), end_of(syntax, node), ")")
