"""Works out from the source which expressions held a tensor, since real training is not instrumented.

Given that `rnn(x, state)` used an old value which the variable `state` holds, it finds that `state` in the call.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..analysis import wording
from ..analysis.findings import Finding, Site
from ..analysis.resets import owners_of, uncompiled
from ..analysis.syntax import Syntax, called_name, dotted, names_bound, syntax_of, walk_scope, words_in
from ..codemods.candidate import Project
from ..codemods.editing.operands import application
from ..faults.registry import SYMPTOMS
from ..probe.vocabulary import SiteRole
from ..source.text import Sources

ADDING = ("append", "appendleft", "add", "push")


def with_sites(finding: Finding, sources: Sources) -> Finding:
    sites: dict[SiteRole, tuple[Site, ...]] = dict(finding.sites)
    for role, found in _sites(finding, Project(sources)):
        sites[role] = sites.get(role) or found
    located = wording.finding(
        finding.kind, sources, finding.stacks, sites, finding.holders, finding.facts, finding.step
    )
    return replace(located, notes=finding.notes) if located else finding


def _sites(finding: Finding, project: Project) -> Iterator[tuple[SiteRole, tuple[Site, ...]]]:
    if SYMPTOMS[finding.kind].piles_up:
        yield "reads", tuple(_totals(finding, project))
        yield "reads", tuple(_kept_values(finding.facts["names"][0].rpartition(".")[2], project))
    for syntax, node in project.find(finding.stack("saved")[:1]):
        if finding.facts.get("output"):
            yield "results", (Site(syntax.span(node)),)
        else:
            yield "reads", _operands(syntax, node, finding.facts.get("positions", []))
    for syntax, node in list(project.find(finding.stack("used")))[:1]:
        yield "reads", tuple(_held_reads(finding, project)) or _operands(syntax, node, [0])[: not finding.holders]
        yield "stores", tuple(_stores(finding, project))


def _operands(syntax: Syntax, node: ast.AST, positions: list[int]) -> tuple[Site, ...]:
    applied = application(syntax, node)
    if applied is None:
        return ()
    return tuple(Site(syntax.span(operand)) for operand in applied.tensors_at(positions))


def _held_reads(finding: Finding, project: Project) -> Iterator[Site]:
    """The expressions that read an old value, such as `state` in `rnn(x, state)`, each with its containers."""
    for syntax, node in project.find(finding.stack("used")):
        for read in ast.walk(node):
            owners = owners_of(read, list(finding.holders)) if isinstance(read, ast.expr) else {}
            for owner, holder in list(owners.items())[:1]:
                subscripts = re.findall(r"\[(.)", uncompiled(holder.expression)[len(owner) :])
                layout = _layout(subscripts)
                if layout[0] == "tuple" and _is_read_by_field(syntax, read):
                    layout[0] = "subclass"
                yield Site(syntax.span(read), layout)


def _is_read_by_field(syntax: Syntax, read: ast.AST) -> bool:
    """Whether it is read like a named tuple, as `state` is in `state.h`."""
    member = syntax.parents[read]
    return isinstance(member, ast.Attribute) and getattr(syntax.parents[member], "func", None) is not member


def _layout(subscripts: list[str]) -> Any:
    """The containers around a tensor, from the first character of each subscript that leads to it.

    `state[0]` is taken for a tuple, `state[0][1]` for a list of tuples, and `state["h"]` for a dict.
    """
    if not subscripts:
        return "tensor"
    first, *inner = subscripts
    kind = "dict" if not first.isdigit() else "list" if inner else "tuple"
    return [kind, [_layout(inner)]]


def _stores(finding: Finding, project: Project) -> Iterator[Site]:
    """Where the value is put away, and the assignments by which it gets there. The latest comes first."""
    # A call that leads to the use too returns something else.
    callers = finding.stack("used")[1:]
    for syntax, node in reversed(list(project.find(span for span in finding.stack("made") if span not in callers))):
        statement = syntax.statement(node)
        names = names_bound(statement)
        for later in walk_scope(syntax.scope(statement)):
            yield from (Site(syntax.span(value)) for value in _put_away(later) if dotted(value) in names)
        if finding.facts.get("is_wasted"):
            yield from _reads_before_spending(finding, syntax, statement)
        if isinstance(node, ast.expr) and not _is_unpacked(syntax, node):
            yield Site(syntax.span(node))


def _reads_before_spending(finding: Finding, syntax: Syntax, statement: ast.stmt) -> Iterator[Site]:
    """Those of the variables that hold the value, from the statement that binds them to the backward that spent it."""
    held = {holder.expression for holder in finding.holders}.intersection(names_bound(statement))
    last = max((span.line for span in finding.stack("spent") if span.path == syntax.file.path), default=0)
    names = (node for node in walk_scope(syntax.scope(statement)) if isinstance(node, ast.Name))
    for read in names:
        if isinstance(read.ctx, ast.Load) and read.id in held and statement.lineno < read.lineno <= last:
            yield Site(syntax.span(read))


def _is_unpacked(syntax: Syntax, node: ast.expr) -> bool:
    parent = syntax.parents[node]
    return isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Tuple | ast.List)


def _put_away(node: ast.AST) -> list[ast.expr]:
    """What a node adds to a container, or assigns to an attribute or an item."""
    if isinstance(node, ast.Call) and called_name(node) in ADDING:
        return [inner for argument in node.args for inner in getattr(argument, "elts", [argument])]
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute | ast.Subscript):
        return [node.value]
    return []


def _totals(finding: Finding, project: Project) -> Iterator[Site]:
    """The whole right side of `mean = 0.9 * mean + 0.1 * value`."""
    for syntax, node in project.find(finding.stack("added")[:1]):
        statement = syntax.statement(node)
        if isinstance(statement, ast.Assign) and statement.value is node:
            yield Site(syntax.span(node))


def _kept_values(holder: str, project: Project) -> Iterator[Site]:
    """The values in `holder += value` and `holder.append(value)`."""
    for file in project.sources.values():
        syntax = syntax_of(file)
        for node in ast.walk(syntax.tree) if holder in file.text else ():
            if isinstance(node, ast.AugAssign) and holder in words_in(node.target):
                yield Site(syntax.span(node.value))
            elif isinstance(node, ast.Call) and called_name(node) in ADDING and node.args:
                is_plain = not isinstance(node.args[0], ast.Tuple | ast.List | ast.Dict)
                if holder in words_in(node.func):
                    yield Site(syntax.span(node.args[0]), "tensor" if is_plain else ["tuple", ["tensor", "other"]])
