"""Moves a clipping to between the backward and the step, and behind `unscale_`, and gives it weights."""

import ast
from collections.abc import Callable, Iterator
from itertools import takewhile

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, calls_in, dotted, parameters_of
from ...faults.loop_order.rule import SCALED_CLIP
from ...probe.torch_facts import CLIPPERS
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, renamed, replace
from ..editing.order import in_one_scope, move_before, siblings, statements_at, with_its_conditions
from ..editing.statements import insert_before, move_after, remove, source_of

LIST = "keep the weights in a list"
UNSCALE = "unscale the gradients before they are clipped"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.kind == SCALED_CLIP:
        yield from _unscaled(finding, project)
    elif not finding.facts.get("exhausted"):
        yield from _moved(finding, project)
    elif listing := tuple(_as_a_list(finding, project)):
        yield Candidate(LIST, listing, 5)
        for move in _moved(finding, project):
            yield Candidate(f"{LIST}, and {move.title}", (*listing, *move.edits), move.rank)


def _as_a_list(finding: Finding, project: Project) -> Iterator[Edit]:
    """Where the iterator gets the name by which the clipping is given it."""
    for syntax, call in project.calls(finding.stack("clipped")[:1], *CLIPPERS):
        name = dotted(call.args[0]) if call.args else ""
        for node in ast.walk(syntax.tree):
            match node:
                case (
                    ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    if name and dotted(target) == name:
                        yield replace(syntax, value, f"list({syntax.text(value)})")


def _moved(finding: Finding, project: Project) -> Iterator[Candidate]:
    clips = finding.stack("clipped")
    yield from _out_of_method(finding, project)
    for syntax, clip, step in in_one_scope(project, clips[:1], finding.stack("step")):
        moved = _with_its_option(syntax, clip, step)
        yield Candidate("clip just before the step", move_before(syntax, moved, step), 10)
        if unscaling := _unscaling(step, syntax.text):
            text = f"{unscaling}\n{source_of(syntax, [moved])}"
            yield Candidate(UNSCALE, (remove(syntax, [moved]), insert_before(syntax, step, text)), 9)
    for syntax, clip, backward in in_one_scope(project, clips, finding.stack("backward")):
        if pair := siblings(syntax, clip, backward):
            yield Candidate(
                "clip after the backward", move_after(syntax, with_its_conditions(syntax, clip), pair[1]), 12
            )


def _with_its_option(syntax: Syntax, clip: ast.stmt, step: ast.stmt) -> ast.stmt:
    """An `if` that turns the clipping on moves whole, as with an `assert` on the limit."""
    outer, _ = siblings(syntax, clip, step) or (clip, step)
    calls = set(map(called_name, calls_in(outer)))
    if isinstance(outer, ast.If) and calls.isdisjoint(("backward", "step", "zero_grad")):
        return outer
    return with_its_conditions(syntax, clip)


def _out_of_method(finding: Finding, project: Project) -> Iterator[Candidate]:
    """For a clipping in a function that the loop calls, such as the one that computes the loss."""
    clips = finding.stack("clipped")
    for syntax, call in project.calls(clips[1:2], ""):
        for clip_syntax, clip in statements_at(project, clips[:1]):
            parameters = parameters_of(clip_syntax.scope(clip))
            given = [call.func.value] if isinstance(call.func, ast.Attribute) and parameters[:1] == ["self"] else []
            plain = takewhile(lambda argument: not isinstance(argument, ast.Starred), call.args)
            names = {name: atom(syntax.text(value)) for name, value in zip(parameters, [*given, *plain], strict=False)}
            moved = with_its_conditions(clip_syntax, clip)
            text = renamed(source_of(clip_syntax, [moved]), names)
            for _, _, step in in_one_scope(project, clips[1:2], finding.stack("step")):
                edits = (remove(clip_syntax, [moved]), insert_before(syntax, step, text))
                yield Candidate("clip just before the step", edits, 14)


def _unscaled(finding: Finding, project: Project) -> Iterator[Candidate]:
    """The "step" is the call that unscales too late."""
    for syntax, clip, step in in_one_scope(project, finding.stack("clipped"), finding.stack("step")):
        if called_name(getattr(step, "value", None)) == "unscale_":
            yield Candidate(UNSCALE, move_before(syntax, step, with_its_conditions(syntax, clip)), 10)
        elif unscaling := _unscaling(step, syntax.text):
            pair = siblings(syntax, clip, step)
            is_repeated = pair and isinstance(pair[0], ast.For)
            yield Candidate(UNSCALE, (insert_before(syntax, pair[0] if pair and is_repeated else clip, unscaling),), 10)


def _unscaling(step: ast.stmt, text: Callable[[ast.AST], str]) -> str | None:
    """`scaler.unscale_(optimizer)`, given `scaler.step(optimizer)`."""
    match getattr(step, "value", None):
        case ast.Call(func=ast.Attribute(value=scaler, attr="step"), args=[optimizer]):
            return f"{text(scaler)}.unscale_({text(optimizer)})"
    return None
