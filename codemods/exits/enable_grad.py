"""Turns grad mode on for a derivative that is taken under `no_grad`, and for nothing around it."""

import ast
import contextlib
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.statements import (
    NotApplicable,
    decorate,
    module_name,
    wrap,
)
from .grad_mode import is_no_grad

TITLE = "turn grad mode on for the derivative"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    with contextlib.suppress(NotApplicable):
        if edits := tuple(_around_closure_calls(finding, project)):
            yield Candidate("call the closure with grad mode on", edits, 10)

    found = list(project.find(finding.spans("needing")))
    if not found:
        return
    syntax, first = found[0]
    function = syntax.scope(first)
    if isinstance(function, ast.FunctionDef) and not _turns_it_off(syntax, function, first):
        torch, imports = module_name(syntax, "torch")
        yield Candidate(TITLE, (*imports, decorate(syntax, function, f"{torch}.enable_grad()")), 20)
    statements = _statements_around(syntax, [node for _, node in found])
    yield Candidate(TITLE, _enabled(syntax, statements), 30)


def _around_closure_calls(finding: Finding, project: Project) -> Iterator[Edit]:
    """Wraps each `closure()` of a custom optimizer, as torch's own optimizers do."""
    edits: dict[Edit, None] = {}
    for syntax, call in project.find(finding.spans("calls")):
        statement = syntax.statement(call)
        if hasattr(statement, "body"):
            raise NotApplicable("the call heads a block, which is to stay without a graph")
        edits.update(dict.fromkeys(_enabled(syntax, [statement])))
    yield from edits


def _turns_it_off(syntax: Syntax, function: ast.FunctionDef, node: ast.AST) -> bool:
    """Whether the function has the `no_grad` itself."""
    own = (context for block, context in syntax.contexts(node) if function in (block, syntax.scope(block)))
    return any(is_no_grad(syntax, context) for context in own)


def _statements_around(syntax: Syntax, nodes: list[ast.expr | ast.stmt]) -> list[ast.stmt]:
    """The fewest adjacent statements that hold all of the nodes."""
    lineages = [{node, *syntax.ancestors(node)} for node in nodes]
    for outer in (nodes[0], *syntax.ancestors(nodes[0])):
        if not isinstance(outer, ast.stmt):
            continue
        block = syntax.block(outer)
        if all(lineage.intersection(block) for lineage in lineages):
            holding = set().union(*lineages)
            indices = [index for index, statement in enumerate(block) if statement in holding]
            return block[indices[0] : indices[-1] + 1]
    raise NotApplicable("the operations share no block")


def _enabled(syntax: Syntax, statements: list[ast.stmt]) -> tuple[Edit, ...]:
    torch, imports = module_name(syntax, "torch")
    return (*imports, wrap(syntax, statements, f"with {torch}.enable_grad():"))
