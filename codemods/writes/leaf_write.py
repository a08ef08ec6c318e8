"""Mends a write to a leaf: an update goes under `no_grad`, and a scratch tensor stops being a leaf."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import called_name, keyword
from ..candidate import Candidate, Project
from ..editing.expressions import drop_keyword, replace
from ..editing.statements import indent_unit, indented, module_name, replace_statements, source_of, wrap


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("reading") == "update":
        yield from _under_no_grad(finding, project)
        return
    rank = 10 if finding.facts.get("reading") == "scratch" else 60
    for syntax, call in project.calls(finding.stack("made")[:1], ""):
        if keyword(call, "requires_grad"):
            yield Candidate(
                "do not make the scratch tensor a leaf", (drop_keyword(syntax, call, "requires_grad"),), rank
            )
        elif called_name(call) == "requires_grad_" and isinstance(call.func, ast.Attribute):
            yield Candidate(
                "do not make the scratch tensor a leaf", (replace(syntax, call, syntax.text(call.func.value)),), rank
            )


def _under_no_grad(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, writer in project.find(finding.stack("written")[:1]):
        torch, imports = module_name(syntax, "torch")
        statement, header = syntax.statement(writer), f"with {torch}.no_grad():"
        block = syntax.block(statement)
        above = block[: block.index(statement)][-1:]
        if above and syntax.text(above[0]).startswith(header):
            text = source_of(syntax, above) + indented(source_of(syntax, [statement]), indent_unit(syntax))
            yield Candidate("update under `no_grad`", (replace_statements(syntax, [*above, statement], text),), 9)
        yield Candidate("update under `no_grad`", (*imports, wrap(syntax, statement, header)), 10)
