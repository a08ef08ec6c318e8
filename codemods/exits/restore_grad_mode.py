"""Ends a `torch.set_grad_enabled(False)` with the evaluation that it was meant for."""

import ast
from collections.abc import Iterable, Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, argument, called_by, called_name, nodes_in
from ...source.text import Span
from ..candidate import Candidate, Project
from ..editing.statements import (
    decorate,
    headed,
    insert_after,
    insert_before,
    module_name,
    remove,
    replace_statements,
    source_of,
)

TITLE = "turn grad mode on again after the evaluation"
SWITCH = "set_grad_enabled"
LEAVING = ast.Return | ast.Break | ast.Continue | ast.Raise
MOST_PLACES = 3  # among the forward passes of one block, where training may begin


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    stack = finding.stack("switched")
    # A mode that is computed, as from `phase == "train"`, is off on purpose.
    if not any(_is_off(call) for _, call in project.calls(stack[:1], SWITCH)):
        return
    passes = _statements(project, finding.spans("unrecorded"))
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


def _statements(project: Project, spans: Iterable[Span]) -> set[ast.stmt]:
    """The statements at these places, and the blocks around them in their functions."""
    return {statement for syntax, node in project.find(spans) for statement in syntax.enclosing(node)}


def _after_block(syntax: Syntax, start: ast.stmt, passes: set[ast.stmt]) -> Iterator[Candidate]:
    """For an evaluation that is the rest of the switch's block."""
    rest = syntax.following(start)
    if passes.isdisjoint(rest):
        return
    torch, imports = module_name(syntax, "torch")
    function = syntax.parents[start]
    is_own_switch = called_by(start) == SWITCH
    if is_own_switch and isinstance(function, ast.FunctionDef) and _only_prepares(syntax, start):
        edits = (*imports, decorate(syntax, function, f"{torch}.no_grad()"), remove(syntax, [start]))
        yield Candidate(TITLE, edits, 5)
    elif not any(isinstance(node, LEAVING) for node in nodes_in(rest)):
        edit = insert_after(syntax, rest[-1], f"{torch}.{SWITCH}(True)")
        yield Candidate(TITLE, (*imports, edit), 5)
    else:
        # Only a block ends on every way out.
        kept = rest if is_own_switch else [start, *rest]
        block = headed(syntax, f"with {torch}.no_grad():", source_of(syntax, kept))
        edit = replace_statements(syntax, [start, *rest], block)
        yield Candidate(TITLE, (*imports, edit), 5)


def _before_training(
    syntax: Syntax, start: ast.stmt, passes: set[ast.stmt], training: set[ast.stmt]
) -> Iterator[Candidate]:
    """For a block that evaluates and then trains: switches on before one of its forward passes, but not the first."""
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
    calls = (node for node in nodes_in(syntax.preceding(switch)) if isinstance(node, ast.Call))
    return all(called_name(call) == "eval" for call in calls)


def _is_off(switch: ast.Call) -> bool:
    mode = argument(switch, 0, "mode")
    return isinstance(mode, ast.Constant) and mode.value is False
