"""Clones the read of a tensor that is overwritten later: the slice that was saved, and only that."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ..candidate import Candidate, Project
from ..editing.expressions import call_on


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    # An operation that saves its own result keeps it safe if the program carries on with a copy.
    for syntax, node, _ in list(project.expressions(finding.expressions("results")))[:2]:
        if not isinstance(syntax.parents[node], ast.Expr):
            yield Candidate("clone the saved result", (call_on(syntax, node, "clone"),), 20, keeps_values=True)
    reads = [node for _, node, _ in project.expressions(finding.expressions("reads"))]
    aliases = [node for _, node, _ in project.expressions(finding.expressions("aliases"))]
    for depth, (syntax, saver) in enumerate(project.find(finding.stack("saved"))):
        operands = [node for node in _operands(saver) if isinstance(node, ast.expr)]
        for chosen in ([node for node in operands if node in reads], [node for node in operands if node in aliases]):
            # Without columns, a slice and the base inside it are both on the line.
            chosen = [node for node in chosen if not any(outer in chosen for outer in syntax.ancestors(node))]
            if chosen:
                edits = tuple(call_on(syntax, node, "clone") for node in chosen)
                yield Candidate("clone the read", edits, 20 if depth == 0 else 40, keeps_values=True)
    # The tensor reached the operation inside a container or an object.
    for syntax, node, _ in list(project.expressions(finding.expressions("reads")))[:3]:
        yield Candidate("clone the read", (call_on(syntax, node, "clone"),), 45, keeps_values=True)


def _operands(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.stmt) and not isinstance(node, ast.AugAssign):
        yield from ast.walk(node)
        return
    for child in ast.iter_child_nodes(node):
        yield child
        is_method = isinstance(node, ast.Call) and child is node.func
        if is_method or isinstance(child, ast.keyword | ast.List | ast.Tuple | ast.Starred):
            yield from _operands(child)
