"""Starts carried state afresh at each step: calls its reset, assigns its first value again, or empties its lists."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.resets import first_values, lists_behind
from ...analysis.syntax import Function, Loop, Syntax, parameters_of
from ...source.text import Span
from ..candidate import Candidate, Project
from ..editing.expressions import renamed
from ..editing.statements import end_of_step, indent_unit, insert_after, insert_before
from .detach_state import owners_of

MOST_CALLS = 2  # more modules than this are reset in a loop


def propose(finding: Finding, project: Project, unused_resets: list[Span]) -> Iterator[Candidate]:
    for span in finding.stack("spent"):
        holders = [holder for holder in finding.holders if holder.span == span]
        reads = [read for _, read, _ in project.expressions(finding.expressions("reads"))]
        states = list(dict.fromkeys(state for read in reads for state in owners_of(read, holders)))
        for syntax, node in project.find([span]):
            backward = syntax.statement(node)
            for title, text in _ways(project, syntax, backward, states, unused_resets):
                yield from _placed(title, syntax, backward, text)


def _ways(
    project: Project, syntax: Syntax, backward: ast.stmt, states: list[str], unused_resets: list[Span]
) -> Iterator[tuple[str, str]]:
    for reset_syntax, reset in project.find(unused_resets):
        if text := _calls(syntax, reset_syntax.scope(reset), states):
            yield "call the reset at each step", text
    lists = lists_behind(backward, syntax, project.sources)
    carriers = [state for state in states if state in lists]
    if carriers:
        yield "empty the lists at each step", "\n".join(f"{name}.clear()" for name in lists)
        yield "empty the list at each step", "\n".join(f"{name}.clear()" for name in carriers)
    elif lines := [line for state in states for line in _first_value(project, syntax, backward, state)]:
        yield "start from the first value at each step", "\n".join(lines)


def _calls(syntax: Syntax, method: ast.AST, states: list[str]) -> str | None:
    if not isinstance(method, Function) or len(parameters_of(method)) - len(method.args.defaults) > 1:
        return None
    owners = list(dict.fromkeys(state.rpartition(".")[0] for state in states if "." in state))
    if len(owners) <= MOST_CALLS:
        return "\n".join(f"{owner}.{method.name}()" for owner in owners)
    root = _common_root(owners)
    module, unit = syntax.unused_name("module"), indent_unit(syntax)
    header = f'for {module} in {root}.modules():\n{unit}if hasattr({module}, "{method.name}"):'
    return f"{header}\n{unit * 2}{module}.{method.name}()"


def _common_root(owners: list[str]) -> str:
    """The longest expression that all of them start from."""
    node = ast.parse(owners[0], mode="eval").body
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
        if all(owner.startswith((f"{ast.unparse(node)}.", f"{ast.unparse(node)}[")) for owner in owners):
            break
    return ast.unparse(node)


def _first_value(project: Project, syntax: Syntax, backward: ast.stmt, state: str) -> Iterator[str]:
    owner = state.rpartition(".")[0]
    for origin, value in first_values(state, backward, syntax, project.sources)[-1:]:
        text = origin.text(value)
        if owner and (instance := parameters_of(origin.scope(value))[:1]):
            text = renamed(text, {instance[0]: owner})
        yield f"{state} = {text}"


def _placed(title: str, syntax: Syntax, backward: ast.stmt, text: str) -> Iterator[Candidate]:
    """At the start of the step, the last step's state is still there for whatever follows the loop."""
    if isinstance(syntax.parents[backward], Loop):
        yield Candidate(title, (insert_before(syntax, syntax.block(backward)[0], text),), 10)
    if not isinstance(backward, ast.Return):
        yield Candidate(title, (insert_after(syntax, end_of_step(syntax, backward), text),), 10)
