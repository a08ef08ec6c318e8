"""Keeps a backward away from weights that another optimizer has changed, or delays that step."""

import ast
from collections.abc import Iterator
from itertools import islice

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted, keyword, statements_in
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import set_keyword
from ..editing.order import in_one_scope, optimizer_of, steps_after, with_its_conditions
from ..editing.statements import move_after
from .share_graph import at_old_weights, keeping

RESTRICT = "restrict the backward to its own parameters"
WAIT = "step after the second backward"
WAIT_AND_RESTRICT = "step after the second backward, and restrict that backward"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, backward in project.calls([site.span for site in finding.expressions("leaking")], "backward"):
        for edit in islice(_restrictions(syntax, backward), 1):
            yield Candidate(RESTRICT, (edit,), 40, "restrict")
    if finding.facts.get("carried"):
        return
    kept = keeping(finding, project) if finding.facts.get("needs_freed") else ()
    for syntax, backward in project.calls(finding.stack("read")[:1], "backward"):
        restrictions = list(_restrictions(syntax, backward))
        if not finding.facts.get("needs_weights"):
            for edit in restrictions:
                yield at_old_weights(finding, RESTRICT, (*kept, edit), 40)
            continue

        for move in _delays(finding, project):
            yield Candidate("step after the backward", move, 41, "consume")
            # Unless the backward is restricted, the delayed step would consume its gradient too.
            if called_name(backward) != "backward" or keyword(backward, "inputs"):
                yield at_old_weights(finding, WAIT, (*kept, *move), 42)
            for edit in restrictions:
                yield at_old_weights(finding, WAIT_AND_RESTRICT, (*kept, *move, edit), 44)


def _delays(finding: Finding, project: Project) -> Iterator[tuple[Edit, ...]]:
    """The backward may stand under a condition, or in a helper, that the step does not."""
    for syntax, step, backward in in_one_scope(project, finding.stack("stepped"), finding.stack("read")):
        step = with_its_conditions(syntax, step)
        for statement in syntax.enclosing(backward):
            if statement in syntax.following(step):
                yield move_after(syntax, step, statement)


def _restrictions(syntax: Syntax, backward: ast.Call) -> Iterator[Edit]:
    """Each way to set a backward's `inputs` to the parameters of the next optimizer to step."""
    if called_name(backward) != "backward" or keyword(backward, "inputs"):
        return
    step = next(steps_after(syntax, with_its_conditions(syntax, syntax.statement(backward))), None)
    optimizer = optimizer_of(step) if step else None
    if optimizer is None:
        return

    for parameters in _parameters_given(syntax, dotted(optimizer)):
        yield set_keyword(syntax, backward, "inputs", f"list({syntax.text(parameters)})")
    groups = f"{syntax.text(optimizer)}.param_groups"
    trained = f'[p for group in {groups} for p in group["params"] if p.requires_grad]'
    yield set_keyword(syntax, backward, "inputs", trained)


def _parameters_given(syntax: Syntax, optimizer: str) -> Iterator[ast.expr]:
    """`net.parameters()` in each `optimizer = SGD(net.parameters(), ...)`."""
    if not optimizer:
        return
    for statement in statements_in(syntax.tree):
        if not isinstance(statement, ast.Assign) or dotted(statement.targets[0]) != optimizer:
            continue
        arguments = statement.value.args if isinstance(statement.value, ast.Call) else ()
        if arguments and called_name(arguments[0]) == "parameters":
            yield arguments[0]
