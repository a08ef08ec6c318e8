"""For a loss that is a constant on some batches: skips that step, or gives it a zero gradient."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_by, called_name, dotted
from ..candidate import Candidate, Project
from ..editing.order import optimizer_of, steps_after
from ..editing.statements import end_of_step, headed, replace_statements, source_of


@dataclass(frozen=True)
class StepOnLoss:
    """A training step, with one guess at which expression is its loss."""

    syntax: Syntax
    statements: list[ast.stmt]  # from the backward to the end of the step
    loss: str
    expression: str | None = None  # what computes the loss, where the program gives it no name

    @property
    def binding(self) -> str:
        """The line that names the loss, if it needs one."""
        if not self.expression:
            return ""
        return f"{self.loss} = {self.expression}\n"

    def source_of(self, statements: list[ast.stmt]) -> str:
        text = source_of(self.syntax, statements)
        if not self.expression:
            return text
        return text.replace(self.expression, self.loss, 1)


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    yield from _skip(finding, project)
    yield from _zero(finding, project)


def _skip(finding: Finding, project: Project) -> Iterator[Candidate]:
    for step in _steps(finding, project):
        # Gradients are still cleared, in case they are left over from the last step. A scheduler may go on too.
        ends = [end for end, last in enumerate(step.statements, 1) if called_by(last) != "zero_grad"]
        for end in reversed(ends[1:] or ends):
            skipped = step.statements[:end]
            guarded = step.binding + headed(step.syntax, f"if {step.loss}.requires_grad:", step.source_of(skipped))
            edit = replace_statements(step.syntax, skipped, guarded)
            yield Candidate("skip the step where the loss is a constant", (edit,), 10, "skip")


def _zero(finding: Finding, project: Project) -> Iterator[Candidate]:
    for step in _steps(finding, project):
        syntax, loss = step.syntax, step.loss
        backward = step.statements[0]
        optimizer = _next_optimizer(syntax, backward)
        if optimizer is None:
            continue

        # A term that depends on every parameter gives each a gradient, which the factor zeroes.
        total = f'sum(p.sum() for group in {optimizer}.param_groups for p in group["params"])'
        guard = headed(syntax, f"if not {loss}.requires_grad:", f"{loss} = {loss} + 0 * {total}\n")
        text = step.binding + guard + step.source_of([backward])
        edit = replace_statements(syntax, [backward], text)
        yield Candidate("give a constant loss a zero gradient", (edit,), 10, "zero")


def _steps(finding: Finding, project: Project) -> Iterator[StepOnLoss]:
    for syntax, call in project.calls(finding.stack("read"), "backward"):
        if called_name(call) != "backward":
            continue
        backward = syntax.statement(call)
        block = syntax.block(backward)
        last = end_of_step(syntax, backward)
        statements = block[block.index(backward) : block.index(last) + 1]

        # The root is `x` in both `accelerator.backward(x)` and `x.backward()`.
        root = call.args[0] if call.args else getattr(call.func, "value", call)
        if name := _name_inside(root):
            yield StepOnLoss(syntax, statements, name)
        if not dotted(root) and root.lineno == root.end_lineno:
            loss = syntax.unused_name("loss", "total_loss", "objective", within=syntax.scope(backward))
            yield StepOnLoss(syntax, statements, loss, syntax.text(root))


def _name_inside(root: ast.expr) -> str:
    """The loss in `scaler.scale(loss)`, `loss / steps` or `loss.mean()`.

    A function of several values computes a loss, and so has none inside it.
    """
    if isinstance(root, ast.BinOp):
        return _name_inside(root.left)
    if isinstance(root, ast.Call) and isinstance(root.func, ast.Attribute) and len(root.args) <= 1:
        return _name_inside(root.args[0] if root.args else root.func.value)
    return dotted(root)


def _next_optimizer(syntax: Syntax, backward: ast.stmt) -> str | None:
    for step in steps_after(syntax, backward):
        if optimizer := optimizer_of(step):
            return syntax.text(optimizer)
    return None
