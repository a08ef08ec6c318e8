"""Leaves only the forward pass in a compiled training function, and moves the rest to its calls."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from ...analysis.index import index_of
from ...analysis.syntax import Syntax, dotted, members, names_bound, names_read, parameters_of, statements_in
from ...source.text import Edit
from ..candidate import Project
from ..editing.expressions import atom, renamed, replace
from ..editing.functional import prepend_arguments, prepend_parameters
from ..editing.statements import (
    NotApplicable,
    insert_after,
    insert_before,
    remove,
    replace_statements,
    source_of_each,
)
from .compiled_function import CompiledTraining, inputs_of


@dataclass(frozen=True)
class _Handover:
    """What passes between the function and its callers."""

    receiver: str  # what the callers call the function's `self`, or ""
    returned: list[str]  # the variables that the function returned
    results: list[str]  # those that it returns now: the same, and what the moved statements need


def move_to_call_sites(training: CompiledTraining, project: Project) -> Iterator[Edit]:
    syntax, function, parts = training.syntax, training.function, training.parts
    assignment = syntax.parents[training.compiler]
    wrapped = training.wrapped
    if wrapped is None or not isinstance(assignment, ast.Assign):
        raise NotApplicable("the compiled function has no name")
    if parts.loss or parts.after[0] not in function.body:
        raise NotApplicable("the forward pass does not end with a statement of the function's own")

    # For a `forward`, the compiler is given the module itself.
    is_module = function.name == "forward"
    calls = _calls_of(syntax, assignment.targets[0], wrapped, is_module)
    is_conditional = isinstance(syntax.parents[assignment], ast.If | ast.Try)
    # A caller of the uncompiled function, here or in another file, would silently lose its step.
    if calls is None or is_conditional or _may_be_imported(syntax, project):
        raise NotApplicable("the function has other users")

    returned = _variables(parts.result.value if parts.result else None)
    if returned is None or set(returned) & set(names_bound(*parts.after)):
        raise NotApplicable("the result is computed after the backward")
    results = [*returned, *(name for name in parts.live if name not in returned)]
    receiver = dotted(wrapped) if is_module else dotted(wrapped).rpartition(".")[0]
    handover = _Handover(receiver, returned, results)

    yield from _keep_only_forward(training, handover)
    for call in calls:
        yield from _complete_call(training, handover, call)


def _calls_of(syntax: Syntax, compiled: ast.expr, wrapped: ast.expr, is_module: bool) -> list[ast.Call] | None:
    """The calls in this file, given `compiled = compile(wrapped)`. None if there are other uses."""
    index = index_of(syntax.file)
    mentions = {*index.spelled(dotted(compiled)), *index.spelled(dotted(wrapped))} - {compiled, wrapped}
    calls = sorted(index.calls_of(mentions), key=syntax.span)
    # A module is also named without a call, as in `net.parameters()`.
    is_handed_on = len(calls) < len(mentions) and not is_module
    if is_handed_on or any(dotted(call.func) != dotted(compiled) for call in calls):
        return None
    return calls


def _may_be_imported(syntax: Syntax, project: Project) -> bool:
    path = syntax.file.path
    return any(file.path != path and path.stem in file.text for file in project.sources.values())


def _variables(node: ast.expr | None) -> list[str] | None:
    """The variables of `a` or `a, b`; None for anything else."""
    if node is None:
        return []
    items = members(node)
    names = [item.id for item in items if isinstance(item, ast.Name)]
    if len(names) != len(items):
        return None
    return names


def _keep_only_forward(training: CompiledTraining, handover: _Handover) -> Iterator[Edit]:
    syntax, parts = training.syntax, training.parts
    yield from training.torch_import()
    yield from training.functional_calls(syntax, list(training.modules))
    if parameters := training.weight_parameters:
        is_method = bool(handover.receiver)
        yield prepend_parameters(syntax, training.function, parameters, is_method)

    for statement in parts.before:
        yield remove(syntax, [statement])
    if handover.results == handover.returned:
        yield remove(syntax, parts.after)
    else:
        ending = [*parts.after, parts.result] if parts.result else parts.after
        yield replace_statements(syntax, ending, f"return {', '.join(handover.results)}")


def _complete_call(training: CompiledTraining, handover: _Handover, call: ast.Call) -> Iterator[Edit]:
    """Puts around a call what has been taken out of the function."""
    syntax, parts = training.syntax, training.parts
    statement = syntax.statement(call)
    target = _target_of(statement, call, len(handover.returned))

    names = _names_at_call(training, handover, call, target)
    before = renamed(source_of_each(syntax, parts.before), names)
    after = renamed(source_of_each(syntax, parts.after), names)
    weights = [renamed(argument, names) for argument in training.weight_arguments]
    results = ", ".join(names[name] for name in handover.results)

    if target is not None:
        yield replace(syntax, target, results)
        if before:
            yield insert_before(syntax, statement, before)
        if weights:
            yield prepend_arguments(syntax, call, weights)
        yield insert_after(syntax, statement, after)
        return

    # The call moves to a statement of its own.
    if not _runs_exactly_once(syntax, call, statement):
        raise NotApplicable("the call may not run exactly once")
    arguments = ", ".join([*weights, *map(syntax.text, [*call.args, *call.keywords])])
    hoisted = f"{before}{results} = {syntax.text(call.func)}({arguments})\n{after}"
    if isinstance(statement, ast.Expr) and statement.value is call:
        yield replace_statements(syntax, [statement], hoisted)
    else:
        returned = ", ".join(names[name] for name in handover.returned)
        yield insert_before(syntax, statement, hoisted)
        yield replace(syntax, call, atom(returned or "None"))


def _target_of(statement: ast.stmt, call: ast.Call, count: int) -> ast.expr | None:
    """`a, b` in `a, b = call`, if it has a variable for each of the `count` returned values."""
    if not isinstance(statement, ast.Assign) or statement.value is not call:
        return None
    target = statement.targets[0]
    variables = _variables(target)
    if variables and len(variables) == count:
        return target
    return None


def _names_at_call(
    training: CompiledTraining, handover: _Handover, call: ast.Call, target: ast.expr | None
) -> dict[str, str]:
    """The caller's code for each variable of the function that the moved statements use."""
    syntax = training.syntax
    names = _arguments_read(training, handover.receiver, call)
    if variables := _variables(target):
        names.update(zip(handover.returned, variables, strict=True))

    taken = _taken_names(syntax.scope(syntax.statement(call)), training.function)
    for name in (*handover.results, *names_bound(*training.parts.after)):
        names.setdefault(name, syntax.unused_name(name) if name in taken else name)
    return names


def _arguments_read(training: CompiledTraining, receiver: str, call: ast.Call) -> dict[str, str]:
    """The call's argument for `self`, and for each parameter that the moved statements read."""
    parts = training.parts
    parameters = parameters_of(training.function)
    arguments = {}
    if receiver:
        arguments[parameters.pop(0)] = receiver

    given: dict[str | None, ast.expr] = dict(zip(parameters, call.args, strict=False))
    for keyword in call.keywords:
        given[keyword.arg] = keyword.value

    for name in inputs_of(training.function, [*parts.before, *parts.after]):
        if name not in parameters or name in parts.live:
            continue
        if name not in given or not dotted(given[name]):
            raise NotApplicable("an argument would be evaluated twice")
        arguments[name] = atom(training.syntax.text(given[name]))
    return arguments


def _taken_names(scope: ast.AST, function: ast.FunctionDef) -> set[str]:
    """The names that the moved statements must not bind in the caller's scope."""
    taken = {*names_bound(*statements_in(scope)), *names_read(scope), *parameters_of(scope)}
    if isinstance(scope, ast.Module):
        # The module holds the function too, whose variables are free unless the module binds them.
        taken.difference_update(names_bound(function))
    return taken.union(names_bound(scope))


def _runs_exactly_once(syntax: Syntax, call: ast.Call, statement: ast.stmt) -> bool:
    is_in_lambda = syntax.scope(call) is not syntax.scope(statement)
    if is_in_lambda or hasattr(statement, "body"):
        return False
    branching = ast.comprehension | ast.IfExp | ast.BoolOp
    return not any(isinstance(node, branching) for node in ast.walk(statement))
