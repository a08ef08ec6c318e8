"""For a loss that is a constant on some batches: skips the step there, or takes it with a zero gradient."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted
from ..candidate import Candidate, Project
from ..editing.statements import end_of_step, indent_unit, indented, replace_statements, source_of


@dataclass(frozen=True)
class Step:
    syntax: Syntax
    statements: list[ast.stmt]  # from the backward to the end of the step
    loss: str
    expression: str | None = None  # what computes the loss, where the program gives it no name

    @property
    def binding(self) -> str:
        return f"{self.loss} = {self.expression}\n" if self.expression else ""

    def source_of(self, statements: list[ast.stmt]) -> str:
        text = source_of(self.syntax, statements)
        return text.replace(self.expression, self.loss, 1) if self.expression else text


def skip(finding: Finding, project: Project) -> Iterator[Candidate]:
    for step in _steps(finding, project):
        skipped = list(step.statements)
        # Gradients are still cleared, in case they are left over from the last step.
        while len(skipped) > 1 and called_name(getattr(skipped[-1], "value", None)) == "zero_grad":
            skipped.pop()
        body = indented(step.source_of(skipped), indent_unit(step.syntax))
        edit = replace_statements(step.syntax, skipped, f"{step.binding}if {step.loss}.requires_grad:\n{body}")
        yield Candidate("skip the step where the loss is a constant", (edit,), 10)


def zero(finding: Finding, project: Project) -> Iterator[Candidate]:
    for step in _steps(finding, project):
        backward, loss = step.statements[0], step.loss
        if optimizer := next(_optimizers(step.syntax, backward), None):
            nothing = f'0 * sum(p.sum() for group in {optimizer}.param_groups for p in group["params"])'
            guard = f"if not {loss}.requires_grad:\n{indent_unit(step.syntax)}{loss} = {loss} + {nothing}\n"
            edit = replace_statements(step.syntax, [backward], step.binding + guard + step.source_of([backward]))
            yield Candidate("give a constant loss a zero gradient", (edit,), 10)


def _steps(finding: Finding, project: Project) -> Iterator[Step]:
    for syntax, call in project.calls(finding.stack("read"), "backward"):
        if called_name(call) != "backward":
            continue
        backward = syntax.statement(call)
        block = syntax.block(backward)
        statements = block[block.index(backward) : block.index(end_of_step(syntax, backward)) + 1]
        root = call.args[0] if call.args else getattr(call.func, "value", call)
        if name := _name_inside(root):
            yield Step(syntax, statements, name)
        if not dotted(root) and root.lineno == root.end_lineno:
            yield Step(syntax, statements, syntax.unused_name("loss"), syntax.text(root))


def _name_inside(root: ast.expr) -> str:
    """The loss in `scaler.scale(loss)`, `loss / steps` or `loss.mean()`. A function of several values computes one."""
    if isinstance(root, ast.BinOp):
        return _name_inside(root.left)
    if isinstance(root, ast.Call) and isinstance(root.func, ast.Attribute) and len(root.args) <= 1:
        return _name_inside(root.args[0] if root.args else root.func.value)
    return dotted(root)


def _optimizers(syntax: Syntax, backward: ast.stmt) -> Iterator[str]:
    for node in (node for statement in syntax.following(backward) for node in ast.walk(statement)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "step":
            yield syntax.text(node.args[0] if node.args else node.func.value)
