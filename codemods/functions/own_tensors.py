"""Gives a custom Function copies of the tensors that it shares, and declares those that it changes."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.index import index_of
from ...analysis.syntax import called_name, parameters_of, walk_scope
from ...faults.function.rule import NOT_DIRTY, SAVED_TOO_EARLY, WRITES_GRADIENT
from ..candidate import Candidate, Project
from ..editing.expressions import call_on
from ..editing.statements import first_statement, insert_before


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, method in project.find(finding.stack("defined")):
        if not isinstance(method, ast.FunctionDef):
            continue
        context, *parameters = parameters_of(method)
        names = [parameters[position] for position in finding.facts.get("positions", ()) if position < len(parameters)]
        if finding.kind == WRITES_GRADIENT and names:
            text = "\n".join(f"{name} = {name}.clone()" for name in names)
            edit = insert_before(syntax, first_statement(method), text)
            yield Candidate("work on a copy of the gradient", (edit,), 10)
        elif finding.kind == NOT_DIRTY and names:
            edit = insert_before(syntax, first_statement(method), f"{context}.mark_dirty({', '.join(names)})")
            yield Candidate("mark the input as dirty", (edit,), 10)
        elif finding.kind == SAVED_TOO_EARLY:
            edits = [call_on(syntax, value, "clone") for value in _saved(method, finding.facts["positions"])]
            yield Candidate("save a copy", tuple(edits), 10)
        for attribute in finding.facts.get("names", ()):
            values = index_of(syntax.file).values_of(f"{context}.{attribute}", method)
            edits = [call_on(syntax, tensor, "clone") for value in values for tensor in getattr(value, "elts", [value])]
            yield Candidate("keep a copy on `ctx`", tuple(edits), 10)


def _saved(method: ast.FunctionDef, positions: list[int]) -> Iterator[ast.expr]:
    for call in walk_scope(method):
        if isinstance(call, ast.Call) and called_name(call) == "save_for_backward":
            yield from (value for position, value in enumerate(call.args) if position in positions)
