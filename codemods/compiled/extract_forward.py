"""Makes the forward pass of a compiled training function a function, and compiles only that."""

import ast
from collections.abc import Iterator

from ...analysis.syntax import Syntax, dotted, parameters_of
from ...source.text import Edit, SourceFile
from ..candidate import Project
from ..editing.expressions import atom, replace
from ..editing.functional import module_of, prepend_parameters
from ..editing.statements import (
    NotApplicable,
    indent_unit,
    indented,
    insert_before,
    module_name,
    remove,
    remove_decorator,
    replace_statements,
    source_of_each,
)
from .compiled_function import inputs_of, whole_forward
from .compiled_training import CompiledTraining


def split_decorated(training: CompiledTraining) -> Iterator[Edit]:
    """Moves the compiler's decorator to the forward pass."""
    decorator = f"@{training.syntax.text(training.compiler)}\n"
    yield from _extract(training, decorator=decorator)
    yield remove_decorator(training.syntax, training.compiler)


def split_wrapped(training: CompiledTraining, project: Project) -> Iterator[Edit]:
    """Works whoever calls the function, compiled or not: its forward pass becomes an argument."""
    syntax, function, compiler = training.syntax, training.function, training.compiler
    wrapped = training.wrapped
    if wrapped is None or not dotted(wrapped).endswith(function.name):
        raise NotApplicable("the function is not compiled by name")
    if function.args.vararg or function.args.kwarg or function.args.kwonlyargs:
        raise NotApplicable("the signature has no room for one more parameter")

    parameter = syntax.unused_name("compiled_forward")
    # A fallback that no caller uses would never run, and so could not be verified.
    if _has_other_callers(training, project, wrapped):
        declaration = f"{parameter}=None"
        edits = _extract(training, callee=f"({parameter} or {{forward}})")
    else:
        declaration = f"*, {parameter}"
        edits = _extract(training, callee=parameter)

    functools, imports = module_name(syntax, "functools")
    yield from imports
    yield from edits
    yield _append_parameter(syntax, function, declaration)

    whole = dotted(wrapped)
    forward = whole.removesuffix(function.name) + _forward_name(training)
    compiled_forward = syntax.text(compiler).replace(whole, forward, 1)
    yield replace(syntax, compiler, f"{functools}.partial({whole}, {parameter}={compiled_forward})")


def _append_parameter(syntax: Syntax, function: ast.FunctionDef, declaration: str) -> Edit:
    # The signature ends with its last default or, if it has none, with its last parameter.
    pieces = [*function.args.args, *function.args.defaults]
    if not pieces:
        return prepend_parameters(syntax, function, [declaration])
    return replace(syntax, pieces[-1], f"{syntax.text(pieces[-1])}, {declaration}")


def _has_other_callers(training: CompiledTraining, project: Project, wrapped: ast.expr) -> bool:
    """`wrapped` is the expression by which the compiler gets the function."""
    syntax = training.syntax
    name = training.function.name
    if name == "forward":  # Calling a module calls it.
        return True
    for path, file in project.sources.items():
        if path != syntax.file.path and name in file.text:
            return True

    for node in ast.walk(syntax.tree):
        # `optimizer.step` is no mention of a function `step`,
        # but `trainer.step` may be one of a method.
        is_alike = type(node) is type(wrapped) and node is not wrapped
        if is_alike and dotted(node).rpartition(".")[2] == name:
            return True
    return False


def _forward_name(training: CompiledTraining) -> str:
    return training.syntax.unused_name(f"{training.function.name}_forward")


def _extract(training: CompiledTraining, callee: str = "{forward}", decorator: str = "") -> list[Edit]:
    """Edits that define the forward pass as a function, and leave a call in its place.

    That is a call of `callee`, in which `{forward}` stands for the new function.
    """
    syntax, function, parts = training.syntax, training.function, training.parts
    if not parts.live and not parts.loss:
        raise NotApplicable("the forward pass hands nothing on")
    name = _forward_name(training)
    loss = syntax.unused_name("loss")
    results = ", ".join([*parts.live, loss] if parts.loss else parts.live)

    scope = syntax.scope(function)
    receiver = parameters_of(function)[:1] if isinstance(scope, ast.ClassDef) else []
    read = inputs_of(function, whole_forward(parts.forward, parts.loss))
    inputs = [variable for variable in read if variable not in receiver]

    parameters = ", ".join([*receiver, *training.weight_parameters, *inputs])
    body = indented(f"{_forward_body(training, loss)}return {results}", indent_unit(syntax))
    definition = f"{decorator}def {name}({parameters}):\n{body}\n\n"
    if isinstance(scope, ast.Module):
        definition += "\n"  # Two blank lines follow a function at the top level.
    edits = [*training.torch_import(), insert_before(syntax, function, definition)]

    callee = callee.format(forward=".".join([*receiver, name]))
    arguments = ", ".join([*training.weight_arguments, *inputs])
    return edits + _replace_forward(training, f"{results} = {callee}({arguments})", loss)


def _forward_body(training: CompiledTraining, loss: str) -> str:
    """The forward pass on its own, with its modules called functionally."""
    syntax, parts = training.syntax, training.parts
    body = source_of_each(syntax, parts.forward)
    if parts.loss:
        body += f"{loss} = {atom(syntax.text(parts.loss))}\n"
    if not training.modules:
        return body

    # The copy has nodes of its own, so the modules are found in it by their names.
    copy = Syntax(SourceFile(syntax.file.path, body))
    weights = training.weights
    calls = []
    for node in ast.walk(copy.tree):
        if isinstance(node, ast.Call) and module_of(copy, node) in weights:
            calls.append(node)
    try:
        return copy.file.edited(training.functional_calls(copy, calls)).text
    except ValueError as error:
        raise NotApplicable("the edits of two module calls overlap") from error


def _replace_forward(training: CompiledTraining, call: str, loss: str) -> list[Edit]:
    syntax, parts = training.syntax, training.parts
    if parts.loss:
        edits = [remove(syntax, [statement]) for statement in parts.forward]
        edits.append(insert_before(syntax, parts.after[0], call))
        edits.append(replace(syntax, parts.loss, loss))
    else:
        edits = [remove(syntax, [statement]) for statement in parts.forward[:-1]]
        edits.append(replace_statements(syntax, parts.forward[-1:], call))
    return edits
