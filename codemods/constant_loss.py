"""For a loss that is a constant on some batches: skips the step there, or takes it with a zero gradient."""

import ast
from collections.abc import Iterator

from ..analysis.findings import Finding
from ..analysis.syntax import Syntax, called_name, dotted
from .candidate import Candidate, Project
from .statements import end_of_step, indent_unit, indented, insert_before, replace_statements, source_of


def skip(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, loss, step in _steps(finding, project):
        # Gradients are still cleared, in case they are left over from the last step.
        while len(step) > 1 and called_name(getattr(step[-1], "value", None)) == "zero_grad":
            step.pop()
        text = f"if {loss}.requires_grad:\n{indented(source_of(syntax, step), indent_unit(syntax))}"
        yield Candidate("skip the step where the loss is a constant", (replace_statements(syntax, step, text),), 10)


def zero(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, loss, step in _steps(finding, project):
        for optimizer in _optimizers(syntax, step[0]):
            nothing = f'0 * sum(p.sum() for group in {optimizer}.param_groups for p in group["params"])'
            text = f"if not {loss}.requires_grad:\n{indent_unit(syntax)}{loss} = {loss} + {nothing}"
            yield Candidate("give a constant loss a zero gradient", (insert_before(syntax, step[0], text),), 10)
            return


def _steps(finding: Finding, project: Project) -> Iterator[tuple[Syntax, str, list[ast.stmt]]]:
    """The loss's name, and the statements from its backward to the end of the step."""
    for syntax, call in project.calls(finding.stack("read"), "backward"):
        if called_name(call) != "backward":
            continue
        # The loss is what the call is made on or with, as in `scaler.scale(loss).backward()`.
        node = call.args[0] if call.args else getattr(call.func, "value", call)
        while isinstance(node, ast.Call | ast.BinOp):
            node = (
                node.left if isinstance(node, ast.BinOp) else next(iter(node.args), getattr(node.func, "value", None))
            )
        if node is not None and dotted(node):
            backward = syntax.statement(call)
            block = syntax.block(backward)
            yield syntax, dotted(node), block[block.index(backward) : block.index(end_of_step(syntax, backward)) + 1]


def _optimizers(syntax: Syntax, backward: ast.stmt) -> Iterator[str]:
    for node in (node for statement in syntax.following(backward) for node in ast.walk(statement)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "step":
            yield syntax.text(node.args[0] if node.args else node.func.value)
