"""Keeps a backward away from weights that another optimizer has changed, or makes that optimizer wait."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted, keyword, statements_in
from ...source.text import Edit, Span
from ..candidate import Candidate, Project
from ..editing.expressions import set_keyword
from ..editing.statements import insert_after, remove, source_of

RESTRICT = "restrict the backward to its own parameters"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("carried"):
        return
    for syntax, backward in project.calls(finding.stack("read")[:1], "backward"):
        restrictions = list(_restrictions(syntax, backward))
        yield from (Candidate(RESTRICT, (edit,), 40) for edit in restrictions)
        statement = syntax.statement(backward)
        for step_syntax, node in project.find(finding.stack("stepped")):
            step = step_syntax.statement(node)
            if step_syntax is syntax and statement in syntax.following(step):
                move = (remove(syntax, [step]), insert_after(syntax, statement, source_of(syntax, [step])))
                yield Candidate("step after the second backward", move, 42)
                for edit in restrictions:
                    yield Candidate("step after the second backward, and restrict that backward", (*move, edit), 44)


def restrict(backwards: list[Span], project: Project) -> Iterator[Candidate]:
    for syntax, backward in project.calls(backwards, "backward"):
        for edit in list(_restrictions(syntax, backward))[:1]:
            yield Candidate(RESTRICT, (edit,), 40)


def _restrictions(syntax: Syntax, backward: ast.Call) -> Iterator[Edit]:
    if called_name(backward) != "backward" or keyword(backward, "inputs"):
        return
    later = (node for statement in syntax.following(syntax.statement(backward)) for node in ast.walk(statement))
    steps = [node for node in later if isinstance(node, ast.Call) and called_name(node) == "step"]
    if not steps or not isinstance(steps[0].func, ast.Attribute):
        return
    # `scaler.step(optimizer)` names the optimizer as its argument.
    optimizer = steps[0].args[0] if steps[0].args else steps[0].func.value
    for statement in statements_in(syntax.tree):
        if isinstance(statement, ast.Assign) and dotted(statement.targets[0]) == (dotted(optimizer) or None):
            parameters = next(iter(getattr(statement.value, "args", ())), None)
            if parameters and called_name(parameters) == "parameters":
                yield set_keyword(syntax, backward, "inputs", f"list({syntax.text(parameters)})")
    every = f'[p for group in {syntax.text(optimizer)}.param_groups for p in group["params"] if p.requires_grad]'
    yield set_keyword(syntax, backward, "inputs", every)
