"""Ends a `torch.set_grad_enabled(False)` with the evaluation that it was meant for."""

import ast
from collections.abc import Iterable, Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, keyword
from ...source.text import Span
from ..candidate import Candidate, Project
from ..editing.statements import (
    indent_unit,
    indented,
    insert_after,
    insert_before,
    module_name,
    nodes_in,
    preceding,
    remove,
    replace_statements,
    source_of,
)
from .grad_mode import decorate

TITLE = "turn grad mode on again after the evaluation"
SWITCH = "set_grad_enabled"
LEAVING = ast.Return | ast.Break | ast.Continue | ast.Raise
MOST_PLACES = 3  # among the forward passes of one block, where training may begin


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    stack = finding.stack("switched")
    # A mode that is computed, as from `phase == "train"`, is off on purpose.
    if not any(_is_off(call) for _, call in project.calls(stack[:1], SWITCH)):
        return
    passes = _statements(project, [site.span for site in finding.expressions("unrecorded")])
    training = _statements(project, finding.stack("read"))

    # The switch may be in a helper that leaves the evaluation to its caller.
    for syntax, node in project.find(stack):
        start = syntax.statement(node)
        if training.isdisjoint(syntax.following(start)):
            found = list(_after_block(syntax, start, passes))
        else:
            found = list(_before_training(syntax, start, passes, training))
        if found:
            yield from found
            return


def _statements(project: Project, spans: Iterable[Span]) -> set[ast.AST]:
    """The statements at these places, and the blocks around them in their functions."""
    statements: set[ast.AST] = set()
    for syntax, node in project.find(spans):
        for outer in (node, *syntax.ancestors(node)):
            if isinstance(outer, ast.FunctionDef):
                break
            statements.add(outer)
    return statements


def _after_block(syntax: Syntax, start: ast.stmt, passes: set[ast.AST]) -> Iterator[Candidate]:
    """The evaluation is the rest of the switch's block."""
    rest = syntax.following(start)
    if passes.isdisjoint(rest):
        return
    torch, imports = module_name(syntax, "torch")
    function = syntax.parents[start]
    is_own_switch = _is_switch(start)
    if is_own_switch and isinstance(function, ast.FunctionDef) and _only_prepares(syntax, start):
        edits = (*imports, decorate(syntax, function, f"{torch}.no_grad()"), remove(syntax, [start]))
        yield Candidate(TITLE, edits, 5)
    elif not any(isinstance(node, LEAVING) for node in nodes_in(rest)):
        edit = insert_after(syntax, rest[-1], f"{torch}.{SWITCH}(True)")
        yield Candidate(TITLE, (*imports, edit), 5)
    else:
        # Only a block ends on every way out.
        kept = rest if is_own_switch else [start, *rest]
        body = indented(source_of(syntax, kept), indent_unit(syntax))
        edit = replace_statements(syntax, [start, *rest], f"with {torch}.no_grad():\n{body}")
        yield Candidate(TITLE, (*imports, edit), 5)


def _before_training(
    syntax: Syntax, start: ast.stmt, passes: set[ast.AST], training: set[ast.AST]
) -> Iterator[Candidate]:
    """The switch's block goes on to train. Its first forward pass is the evaluation, and a later one begins that."""
    forwards = []
    for statement in syntax.following(start):
        if statement in passes:
            forwards.append(statement)
        if statement in training:
            break
    torch, imports = module_name(syntax, "torch")
    for statement in forwards[:0:-1][:MOST_PLACES]:
        edit = insert_before(syntax, statement, f"{torch}.{SWITCH}(True)")
        yield Candidate(TITLE, (*imports, edit), 5)


def _only_prepares(syntax: Syntax, switch: ast.stmt) -> bool:
    """Whether what precedes the switch can do without a graph too, as `model.eval()` can."""
    calls = (node for node in nodes_in(preceding(syntax, switch)) if isinstance(node, ast.Call))
    return all(called_name(call) == "eval" for call in calls)


def _is_switch(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and called_name(statement.value) == SWITCH


def _is_off(switch: ast.Call) -> bool:
    mode = switch.args[0] if switch.args else keyword(switch, "mode")
    return isinstance(mode, ast.Constant) and mode.value is False
