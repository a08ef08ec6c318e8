"""Detaches one expression: where a stale value is stored, or where it is used as a constant."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding, Site
from ...analysis.syntax import Syntax, called_name
from ...faults.left_graph.rule import DEEPCOPY
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, call_on, replace
from ..editing.statements import module_name
from .detach_state import detached

MOST_SITES = 4
STORING_CALLS = {"append", "appendleft", "extend", "insert", "add", "put", "push", "copy_"}


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    is_carried = bool(finding.facts.get("carried")) or finding.kind == DEEPCOPY
    if finding.facts.get("user") in ("zero_", "fill_", "copy_"):
        for syntax, call in project.calls(finding.stack("used")[:1], "zero_", "fill_", "copy_"):
            if isinstance(call.func, ast.Attribute):
                yield Candidate(
                    "detach the state as it is reset", (call_on(syntax, call.func.value, "detach_"),), 9, "detached"
                )
    stores = [found for found in project.expressions(finding.expressions("stores")) if _is_stored(*found[:2])]
    for syntax, node, site in (stores if is_carried else stores[::-1])[:MOST_SITES]:
        # Detaching all of a growing list at each step would cost more and more.
        rank = 9 if called_name(getattr(syntax.statement(node), "value", None)) == "append" else 20
        yield Candidate(
            "detach the value as it is stored", _detach(syntax, node, site), rank if is_carried else 16, "detached"
        )
        if site.layout == "tensor" and not is_carried:
            yield Candidate(
                "make the input a leaf", (call_on(syntax, node, "detach", "requires_grad_"),), 45, "detached"
            )
    if finding.kind == DEEPCOPY:
        return
    for role, rank in (("discarded", 24 if is_carried else 14), ("reads", 22)):
        for syntax, node, site in list(project.expressions(finding.expressions(role)))[:MOST_SITES]:
            yield Candidate("detach the value where it is a constant", _detach(syntax, node, site), rank, "detached")


def _is_stored(syntax: Syntax, node: ast.expr) -> bool:
    parent = syntax.parents[node]
    if isinstance(parent, ast.Tuple | ast.List | ast.Dict | ast.ListComp):
        return _is_stored(syntax, parent)
    if isinstance(parent, ast.Call) and node in parent.args:
        return called_name(parent) in STORING_CALLS or called_name(parent)[:1].isupper()
    return isinstance(parent, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return)


def _detach(syntax: Syntax, node: ast.expr, site: Site) -> tuple[Edit, ...]:
    if site.layout == "tensor":
        return (call_on(syntax, node, "detach"),)
    torch, imports = module_name(syntax, "torch")
    text = detached(atom(syntax.text(node)), site.layout, torch)
    return (*(imports if f"{torch}." in text else ()), replace(syntax, node, text))
