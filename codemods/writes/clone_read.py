"""Clones the read of a tensor that is overwritten later: only the slice that was saved."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax
from ..candidate import Candidate, Project
from ..editing.expressions import call_on
from ..editing.operands import is_only_written
from .harmless_clones import changes_no_value

TITLE = "clone the read"
MOST_RESULTS = 2
MOST_READS = 3


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    operation = next((node for _, node in project.find(finding.stack("saved")[:1])), None)

    def cloning(title: str, syntax: Syntax, nodes: list[ast.expr], rank: int) -> Candidate:
        edits = tuple(call_on(syntax, node, "clone") for node in nodes)
        # Only a finding from the source is patched without a run, so the others are spared the proof.
        is_static = finding.step is None
        is_harmless = is_static and all(changes_no_value(syntax, node, operation) for node in nodes)
        return Candidate(title, edits, rank, is_clone=True, keeps_values=is_harmless)

    # An operation that saves its own result keeps it safe if the program carries on with a copy.
    results = list(project.expressions(finding.expressions("results")))
    for syntax, node, _ in results[:MOST_RESULTS]:
        if not is_only_written(syntax, node):
            yield cloning("clone the saved result", syntax, [node], 20)

    reads = list(project.expressions(finding.expressions("reads")))
    read_nodes = {node for _, node, _ in reads}
    alias_nodes = {node for _, node, _ in project.expressions(finding.expressions("aliases"))}
    for depth, (syntax, saver) in enumerate(project.find(finding.stack("saved"))):
        rank = 20 if depth == 0 else 40
        for wanted in (read_nodes, alias_nodes):
            if operands := _outermost_operands(syntax, saver, wanted):
                yield cloning(TITLE, syntax, operands, rank)

    # The tensor reached the operation inside a container or an object.
    for syntax, node, _ in reads[:MOST_READS]:
        yield cloning(TITLE, syntax, [node], 45)


def _outermost_operands(syntax: Syntax, saver: ast.AST, wanted: set[ast.expr]) -> list[ast.expr]:
    """Those that are inside no other: `x[0]` and not its `x`, which both match where only the line is known."""
    operands = [node for node in _operands(saver) if isinstance(node, ast.expr) and node in wanted]
    return [node for node in operands if set(operands).isdisjoint(syntax.ancestors(node))]


def _operands(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.stmt) and not isinstance(node, ast.AugAssign):
        # Any part of the statement may be the operation.
        yield from ast.walk(node)
        return
    for child in ast.iter_child_nodes(node):
        yield child
        is_method = isinstance(node, ast.Call) and child is node.func
        if is_method or isinstance(child, ast.keyword | ast.List | ast.Tuple | ast.Starred):
            yield from _operands(child)
