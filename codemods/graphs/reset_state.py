"""Starts carried state afresh at each step.

It calls the state's reset, assigns its first value again, or empties its lists.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.resets import first_values, lists_behind, overwritten_arguments, owners_of, resets_of
from ...analysis.syntax import Function, Loop, Syntax, parameters_of
from ...source.text import Span
from ..candidate import Candidate, Project
from ..editing.expressions import renamed
from ..editing.statements import end_of_step, first_statement, headed, insert_after, insert_before

MOST_CALLS = 2  # more modules than this are reset in a loop


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if not finding.facts.get("carried"):
        return
    yield from _own_container(finding, project)
    resets = list(resets_of(finding, project.sources))
    for span in finding.stack("spent"):
        holders = [holder for holder in finding.holders if holder.span == span]
        owners = {}
        for _, read, _ in project.expressions(finding.expressions("reads")):
            owners.update(owners_of(read, holders))
        states = list(owners)

        for syntax, node in project.find([span]):
            backward = syntax.statement(node)
            for title, text in _ways(project, syntax, backward, states, resets):
                yield from _placed(title, syntax, backward, text)


def _own_container(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, argument in overwritten_arguments(finding, project.sources):
        function = syntax.scope(argument)
        assert isinstance(function, Function)
        edit = insert_before(syntax, first_statement(function), f"{argument.id} = {argument.id}.copy()")
        yield Candidate("write to a copy of the argument", (edit,), 9, "reset")


def _ways(
    project: Project, syntax: Syntax, backward: ast.stmt, states: list[str], resets: list[Span]
) -> Iterator[tuple[str, str]]:
    """The title and the code of each way to start afresh."""
    for reset_syntax, reset in project.find(resets):
        if text := _reset_calls(syntax, reset_syntax.scope(reset), states):
            yield "call the reset at each step", text

    lists = lists_behind(backward, syntax, project.sources)
    carriers = [state for state in states if state in lists]
    if carriers:
        yield "empty the lists at each step", "\n".join(f"{name}.clear()" for name in lists)
        yield "empty the list at each step", "\n".join(f"{name}.clear()" for name in carriers)
        return

    lines = []
    for state in states:
        lines += _first_assignment(project, syntax, backward, state)
    if lines:
        yield "start from the first value at each step", "\n".join(lines)


def _reset_calls(syntax: Syntax, method: ast.AST, states: list[str]) -> str | None:
    """Code that calls a method on each owner of the states, if the method needs only `self`."""
    if not isinstance(method, Function):
        return None
    required_parameters = len(parameters_of(method)) - len(method.args.defaults)
    if required_parameters > 1:
        return None

    owners = list(dict.fromkeys(state.rpartition(".")[0] for state in states if "." in state))
    if len(owners) <= MOST_CALLS:
        return "\n".join(f"{owner}.{method.name}()" for owner in owners)

    root = _common_root(owners)
    module = syntax.unused_name("module", "submodule", "each_module")
    call = headed(syntax, f'if hasattr({module}, "{method.name}"):', f"{module}.{method.name}()")
    return headed(syntax, f"for {module} in {root}.modules():", call)


def _common_root(owners: list[str]) -> str:
    """The longest expression that all of them start from."""
    node = ast.parse(owners[0], mode="eval").body
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
        root = ast.unparse(node)
        if all(owner.startswith((f"{root}.", f"{root}[")) for owner in owners):
            break
    return ast.unparse(node)


def _first_assignment(project: Project, syntax: Syntax, backward: ast.stmt, state: str) -> Iterator[str]:
    """The line that gives the state its first value again, if that is known."""
    owner = state.rpartition(".")[0]
    for origin, value in first_values(state, backward, syntax, project.sources)[-1:]:
        text = origin.text(value)
        parameters = parameters_of(origin.scope(value))
        if owner and parameters:
            # Outside the method that holds the value, its `self` goes by the owner's name.
            text = renamed(text, {parameters[0]: owner})
        yield f"{state} = {text}"


def _placed(title: str, syntax: Syntax, backward: ast.stmt, text: str) -> Iterator[Candidate]:
    """Tries the start of the step first, which leaves the last step's state for the code after the loop."""
    if isinstance(syntax.parents[backward], Loop):
        start_of_step = syntax.block(backward)[0]
        yield Candidate(title, (insert_before(syntax, start_of_step, text),), 10, "reset")
    if not isinstance(backward, ast.Return):
        yield Candidate(title, (insert_after(syntax, end_of_step(syntax, backward), text),), 10, "reset")
