"""Adds a missing `zero_grad`, or moves one that clears too early."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Loop, Syntax, called_name, walk_scope
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom
from ..editing.order import in_one_scope, move_before, optimizer_of, siblings, statements_at
from ..editing.statements import end_of_step, insert_after, insert_before, remove, source_of

BEFORE = "clear the gradients before the backward"
AFTER = "clear the gradients after the step"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    steps = finding.stack("step")
    if finding.span in steps:
        yield from _added(finding, project)
        yield from _by_hand(finding, project)
        return

    for syntax, clearing, backward in in_one_scope(project, finding.stack("cleared"), finding.stack("backward")):
        pair = siblings(syntax, clearing, backward)
        if pair and pair[0] in syntax.following(pair[1]):
            yield Candidate(BEFORE, move_before(syntax, clearing, pair[1]), 10)
        for loop in _loops_without(syntax, backward, finding, project):
            yield Candidate("clear the gradients once for all micro-batches", move_before(syntax, clearing, loop), 12)
    for syntax, clearing, step in in_one_scope(project, finding.stack("cleared"), steps):
        for edits in _after_step(syntax, step, source_of(syntax, [clearing]), finding, project):
            yield Candidate(AFTER, (remove(syntax, [clearing]), *edits), 14)

    # The two may stand in different functions, or another call may do the work already.
    for syntax, clearing in statements_at(project, finding.stack("cleared")[:1]):
        yield Candidate("drop the early `zero_grad`", (remove(syntax, [clearing]),), 16)
        for candidate in _added(finding, project):
            yield Candidate(candidate.title, (remove(syntax, [clearing]), *candidate.edits), candidate.rank + 10)


def _loops_without(syntax: Syntax, backward: ast.stmt, finding: Finding, project: Project) -> list[Loop]:
    """The outermost loop that repeats the backward and not the step, if the two share a function."""
    steps = [step for _, _, step in in_one_scope(project, [syntax.span(backward)], finding.stack("step"))]
    loops = [outer for outer in syntax.enclosing(backward) if isinstance(outer, Loop)]
    return [loop for loop in loops if steps and loop not in syntax.enclosing(steps[0])][-1:]


def _added(finding: Finding, project: Project) -> Iterator[Candidate]:
    # Lightning and accelerate wrap the optimizer, so the innermost frames may be theirs.
    own_step = [span for span in finding.stack("step") if span.path in project.sources][:1]
    for syntax, call in project.calls(own_step, "step"):
        optimizer = optimizer_of(call) if called_name(call) == "step" else None
        if optimizer is None:
            continue
        step = syntax.statement(call)
        text = f"{atom(syntax.text(optimizer))}.zero_grad()"
        for _, backward, _ in in_one_scope(project, finding.stack("backward"), own_step):
            pair = siblings(syntax, backward, step)
            # A step under a condition of its own may wait for several backward passes.
            if pair:
                yield Candidate(BEFORE, (insert_before(syntax, pair[0], text),), 10 if pair[1] is step else 14)
        for edits in _after_step(syntax, step, text, finding, project):
            yield Candidate(AFTER, edits, 12)


def _by_hand(finding: Finding, project: Project) -> Iterator[Candidate]:
    """`w.grad = None`, for each gradient that the block of `w -= 0.1 * w.grad` reads."""
    for syntax, update in statements_at(project, finding.stack("step")[:1]):
        block = [*syntax.preceding(update), update, *syntax.following(update)]
        readers = [statement for statement in block if _gradients_in(syntax, statement)]
        gradients = dict.fromkeys(name for statement in readers for name in _gradients_in(syntax, statement))
        if gradients:
            text = "\n".join(f"{gradient} = None" for gradient in gradients)
            last = max(readers[-1], update, key=lambda statement: statement.lineno)
            yield Candidate(AFTER, (insert_after(syntax, last, text),), 15)


def _gradients_in(syntax: Syntax, statement: ast.stmt) -> list[str]:
    attributes = (node for node in ast.walk(statement) if isinstance(node, ast.Attribute))
    return [syntax.text(node) for node in attributes if node.attr == "grad"]


def _after_step(
    syntax: Syntax, step: ast.stmt, text: str, finding: Finding, project: Project
) -> Iterator[tuple[Edit, ...]]:
    """The gradients of a step that is skipped have to go too, unless it only waits for more of them.

        if torch.isfinite(norm):         if i % 4 == 3:
            optimizer.step()                 optimizer.step()
        optimizer.zero_grad()                optimizer.zero_grad()

    So the clearing is tried after each condition around the step, with and without one before each way out.
    """
    pairs = in_one_scope(project, finding.stack("backward"), [syntax.span(step)])
    backward = next((backward for _, backward, _ in pairs), None)
    shared = syntax.enclosing(backward) if backward else []
    guards = [outer for outer in syntax.enclosing(step) if isinstance(outer, ast.If) and outer not in shared]
    anchors = [end_of_step(syntax, anchor) for anchor in (step, *guards) if not _is_elif(syntax, anchor)]
    on_the_way_out = [insert_before(syntax, jump, text) for jump in _exits_before(syntax, step, backward)]
    if on_the_way_out:
        for anchor in anchors:
            yield (*on_the_way_out, insert_after(syntax, anchor, text))
    for anchor in anchors:
        yield (insert_after(syntax, anchor, text),)


def _is_elif(syntax: Syntax, statement: ast.stmt) -> bool:
    return syntax.text(statement).startswith("elif")


def _exits_before(syntax: Syntax, step: ast.stmt, backward: ast.stmt | None) -> list[ast.stmt]:
    """Each `continue`, `break` and `return` between the backward, or else the start of the function, and the step."""
    first_line = backward.lineno if backward else 0
    exits: list[ast.stmt] = []
    for node in walk_scope(syntax.scope(step)):
        if isinstance(node, ast.Continue | ast.Break | ast.Return) and first_line < node.lineno < step.lineno:
            loop = next((outer for outer in syntax.enclosing(node) if isinstance(outer, Loop)), None)
            guard = syntax.parents[node]
            waits = isinstance(guard, ast.If) and "%" in syntax.text(guard.test)
            if not waits and (isinstance(node, ast.Return) or loop in syntax.enclosing(step)):
                exits.append(node)
    return exits
