"""For a write to a leaf: puts an update under `no_grad`, or stops a scratch tensor being a leaf."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import called_name, keyword
from ..candidate import Candidate, Project
from ..editing.expressions import drop_keyword, replace
from ..editing.statements import indent_unit, indented, module_name, replace_statements, source_of, wrap

UPDATE_TITLE = "update under `no_grad`"
SCRATCH_TITLE = "do not make the scratch tensor a leaf"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("reading") == "update":
        yield from _under_no_grad(finding, project)
    else:
        yield from _not_a_leaf(finding, project)


def _not_a_leaf(finding: Finding, project: Project) -> Iterator[Candidate]:
    rank = 10 if finding.facts.get("reading") == "scratch" else 60
    for syntax, call in project.calls(finding.stack("made")[:1], ""):
        if keyword(call, "requires_grad"):
            edit = drop_keyword(syntax, call, "requires_grad")
        elif called_name(call) == "requires_grad_" and isinstance(call.func, ast.Attribute):
            edit = replace(syntax, call, syntax.text(call.func.value))
        else:
            continue
        yield Candidate(SCRATCH_TITLE, (edit,), rank)


def _under_no_grad(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, writer in project.find(finding.stack("written")[:1]):
        torch, imports = module_name(syntax, "torch")
        header = f"with {torch}.no_grad():"
        statement = syntax.statement(writer)

        # Updates in a row can share one block.
        above = syntax.preceding(statement)[-1:]
        if above and syntax.text(above[0]).startswith(header):
            text = source_of(syntax, above)
            text += indented(source_of(syntax, [statement]), indent_unit(syntax))
            joined = replace_statements(syntax, [*above, statement], text)
            yield Candidate(UPDATE_TITLE, (joined,), 9)
        yield Candidate(UPDATE_TITLE, (*imports, wrap(syntax, [statement], header)), 10)
