"""Detaches one expression: where a stale value is stored, or where it is used as a constant."""

import ast
import dataclasses
from collections.abc import Iterator

from ...analysis.findings import Finding, Site
from ...analysis.syntax import Assignment, Syntax, argument, called_name, dotted
from ...faults.left_graph.rule import DEEPCOPY
from ...probe.torch_facts import writes_values
from ..candidate import Candidate, Project, Treatment
from ..editing.detaching import detach
from ..editing.expressions import call_on
from ..editing.statements import module_name, wrap

AS_CONSTANT = "detach the value where it is a constant"
AS_STORED = "detach the value as it is stored"
MOST_SITES = 4
MOST_ENTRIES = 8
UNTRAINS_PENALTY = 40  # for a detach that an earlier loss would feel too
RESETTING_CALLS = ("zero_", "fill_", "copy_")
WITHOUT_GRAPH = ("detach", "data", "item", "shape", "size", "dim", "device", "dtype")
STORING_CALLS = {"append", "appendleft", "extend", "insert", "add", "put", "push", "copy_"}


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    is_carried = bool(finding.facts.get("carried")) or finding.kind == DEEPCOPY
    if finding.facts.get("user") in RESETTING_CALLS:
        yield from _at_reset(finding, project)
    is_constant = is_carried or not finding.facts.get("trains")
    if is_constant and not is_carried and _is_differentiated_by(finding, project):
        yield from _as_leaf(finding, project, 12)
        return
    if finding.facts.get("is_wasted") and not is_carried:
        yield from _in_earlier_loss(finding, project)
    yield from _whole_value(finding, project, is_carried, "detached" if is_constant else "cut")
    if finding.kind == DEEPCOPY:
        return

    if is_carried:
        yield from _at_write(finding, project, "constant" if finding.facts.get("has_trained") else "detached")
        for syntax, node, site in _stores(finding, project)[::-1][:1]:
            yield Candidate("detach the value as it is computed", detach(syntax, node, site), 10, "constant")
    is_input = is_constant or finding.facts.get("by_grad")
    if is_input and not is_carried and not finding.expressions("outdated"):
        yield from _as_leaf(finding, project, 45)
    yield from _at_entries(finding, project, 21 if is_carried else 13)
    is_one_enough = not is_carried and len(finding.expressions("entries")) <= 1
    yield from _as_constant(project, finding.expressions("discarded"), 14 if is_one_enough else 24)


def _whole_value(finding: Finding, project: Project, is_carried: bool, gives: Treatment) -> Iterator[Candidate]:
    """Detaches all of the value. If weights were trained through it, that `gives` a cut, which changes training."""
    is_the_loss = finding.facts.get("user") == "backward"
    if is_the_loss and gives == "cut":
        return
    found = list(_at_stores(finding, project, is_carried))
    if finding.kind != DEEPCOPY:
        found += _as_constant(project, finding.expressions("reads"), 22)
    for candidate in found:
        yield dataclasses.replace(candidate, gives=gives)


def _at_entries(finding: Finding, project: Project, rank: int) -> Iterator[Candidate]:
    """One patch for all the ways into the loss, since the fault stays while one of them is left."""
    entries = list(project.expressions(finding.expressions("entries")))
    if not 0 < len(entries) <= MOST_ENTRIES:
        return
    edits = [edit for entry in entries for edit in detach(*entry)]
    yield Candidate(AS_CONSTANT, tuple(edits), rank, "detached")


def _in_earlier_loss(finding: Finding, project: Project) -> Iterator[Candidate]:
    """As `critic(fake.detach())`, which spares the backward that `retain_graph=True` would go on wasting."""
    scopes = {syntax.scope(node) for syntax, node in project.find(finding.stack("spent"))}
    uses = [
        (syntax, node, site)
        for syntax, node, site in project.expressions(finding.expressions("stores"))
        if syntax.scope(node) in scopes
        and dotted(node)
        and not _is_stored(syntax, node)
        and _is_computed_with(syntax, node)
    ]
    if 0 < len(uses) <= MOST_ENTRIES:
        edits = tuple(edit for use in uses for edit in detach(*use))
        yield Candidate("detach the value in the loss that does not train it", edits, 11, "same")


def _is_computed_with(syntax: Syntax, node: ast.expr) -> bool:
    """False for the `fake` of `fake.shape` and of `fake.detach()`."""
    parent = syntax.parents[node]
    return not isinstance(parent, ast.Attribute) or parent.attr not in WITHOUT_GRAPH


def _at_write(finding: Finding, project: Project, gives: Treatment) -> Iterator[Candidate]:
    """For state that gets its graph from a write, as in `self.queue[i] = keys` and `self.mean.lerp_(mean, 0.1)`."""
    for syntax, node in project.find(finding.stack("made")[:1]):
        statement = syntax.statement(node)
        match statement:
            case ast.Assign(targets=[ast.Subscript() as target], value=value) if node in (statement, target):
                yield Candidate(AS_STORED, (call_on(syntax, value, "detach"),), 9, gives)
            case ast.Expr(value=ast.Call() as call) if call is node and writes_values(called_name(call)):
                torch, imports = module_name(syntax, "torch")
                edit = wrap(syntax, [statement], f"with {torch}.no_grad():")
                yield Candidate("update the state under `no_grad`", (*imports, edit), 9, gives)


def _at_reset(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, call in project.calls(finding.stack("used")[:1], *RESETTING_CALLS):
        if isinstance(call.func, ast.Attribute):
            edit = call_on(syntax, call.func.value, "detach_")
            yield Candidate("detach the state as it is reset", (edit,), 9, "detached")


def _at_stores(finding: Finding, project: Project, is_carried: bool) -> Iterator[Candidate]:
    stores = _stores(finding, project)
    if not is_carried:
        stores.reverse()

    for syntax, node, site in stores[:MOST_SITES]:
        edits = detach(syntax, node, site)
        rank = _store_rank(syntax.statement(node), is_carried)
        is_where_made = any(site.span.contains(span) for span in finding.stack("made"))
        if is_where_made and finding.facts.get("has_trained"):
            rank += UNTRAINS_PENALTY
        yield Candidate(AS_STORED, edits, rank, "detached")


def _is_differentiated_by(finding: Finding, project: Project) -> bool:
    """Whether the value is the `inputs` of `autograd.grad`, which a plain detach would make raise."""
    for syntax, read, _ in project.expressions(finding.expressions("reads")):
        for call in syntax.ancestors(read):
            if isinstance(call, ast.Call) and called_name(call) == "grad":
                inputs = argument(call, 1, "inputs")
                if read in (inputs, *getattr(inputs, "elts", ())):
                    return True
    return False


def _as_leaf(finding: Finding, project: Project, rank: int) -> Iterator[Candidate]:
    """For an input that was derived from a leaf, and whose own gradient the program takes."""
    for syntax, node, site in _stores(finding, project)[::-1][:MOST_SITES]:
        if site.layout == "tensor":
            edit = call_on(syntax, node, "detach", "requires_grad_")
            yield Candidate("make the input a leaf", (edit,), rank, "detached")


def _stores(finding: Finding, project: Project) -> list[tuple[Syntax, ast.expr, Site]]:
    """The expressions by which the value is assigned, returned or put into a container, latest first."""
    passed_on = project.expressions(finding.expressions("stores"))
    return [(syntax, node, site) for syntax, node, site in passed_on if _is_stored(syntax, node)]


def _store_rank(store: ast.stmt, is_carried: bool) -> int:
    if not is_carried:
        return 16
    # Detaching all of a growing list at each step would cost more and more.
    if called_name(getattr(store, "value", None)) == "append":
        return 9
    return 20


def _as_constant(project: Project, sites: tuple[Site, ...], rank: int) -> Iterator[Candidate]:
    for syntax, node, site in list(project.expressions(sites))[:MOST_SITES]:
        edits = detach(syntax, node, site)
        yield Candidate(AS_CONSTANT, edits, rank, "detached")


def _is_stored(syntax: Syntax, node: ast.expr) -> bool:
    parent = syntax.parents[node]
    if isinstance(parent, ast.Tuple | ast.List | ast.Dict | ast.ListComp):
        return _is_stored(syntax, parent)
    if isinstance(parent, ast.Call) and node in parent.args:
        name = called_name(parent)
        is_constructor = name[:1].isupper()
        return is_constructor or name in STORING_CALLS
    return isinstance(parent, Assignment | ast.Return)
