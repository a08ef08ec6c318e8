"""Moves all but the forward pass out of a function that is compiled whole.

That is the backward, clipping, scaler, scheduler, step and `zero_grad`.
"""

import ast
from collections.abc import Iterator, Sequence

from ...analysis.findings import Finding
from ...analysis.index import index_of
from ...analysis.syntax import Syntax, calls_in, dotted, keyword, parameters_of
from ...source.text import Edit, SourceFile
from ..candidate import Candidate, Project
from ..editing.expressions import atom, drop_keyword, replace
from ..editing.functional import append_parameters, module_calls, module_of
from ..editing.statements import (
    NotApplicable,
    headed,
    insert_before,
    module_name,
    remove,
    remove_decorator,
    replace_statements,
    source_of_each,
)
from .call_sites import move_to_call_sites
from .compiled_function import CompiledTraining, inputs_of, split, whole_forward

TITLE = "move the backward and the step out of the compiled function"

Located = tuple[Syntax, ast.AST]


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, compiler in project.find(finding.stack("compiled")[:1]):
        training_calls = list(project.find([*finding.stack("backward"), *finding.stack("step")]))
        function = _compiled_function(finding, training_calls)
        if function is None or function not in syntax.parents or not isinstance(compiler, ast.expr):
            continue

        parts = split(function, [node for _, node in training_calls])
        needs_weights = finding.facts["compiler"] == "aot_function"
        modules = module_calls(finding, project) if needs_weights else {}
        training = CompiledTraining(syntax, function, compiler, parts, modules)

        if not parts.forward and not parts.loss:
            yield from _allow_graph_break(finding, syntax, compiler)
        elif compiler in function.decorator_list:
            yield Candidate(TITLE, tuple(split_decorated(training)), 10)
        else:
            for rank, rewrite in ((10, move_to_call_sites), (20, split_wrapped)):
                try:
                    edits = tuple(rewrite(training, project))
                except NotApplicable:
                    continue
                yield Candidate(TITLE, edits, rank)


def _compiled_function(finding: Finding, training_calls: Sequence[Located]) -> ast.FunctionDef | None:
    """The function around one of the calls that begins where the compiled function does."""
    definition = finding.facts.get("definition")
    if definition is None:
        return None
    for syntax, call in training_calls:
        for node in syntax.ancestors(call):
            if isinstance(node, ast.FunctionDef) and _starts_at(node, definition.line):
                return node
    return None


def _starts_at(function: ast.FunctionDef, line: int) -> bool:
    """The code object of a decorated function begins at its first decorator."""
    return any(node.lineno == line for node in [function, *function.decorator_list])


def _allow_graph_break(finding: Finding, syntax: Syntax, compiler: ast.expr) -> Iterator[Candidate]:
    """Drops `fullgraph=True`. Only for a function with no forward pass, such as one that only calls `opt.step()`."""
    if finding.expressions("modules"):
        return
    if isinstance(compiler, ast.Call) and keyword(compiler, "fullgraph"):
        edit = drop_keyword(syntax, compiler, "fullgraph")
        yield Candidate("let the optimizer's step break the graph", (edit,), 10)


def split_decorated(training: CompiledTraining) -> Iterator[Edit]:
    """Moves the compiler's decorator to the forward pass."""
    decorator = f"@{training.syntax.text(training.compiler)}\n"
    yield from _extract(training, decorator=decorator)
    yield remove_decorator(training.syntax, training.compiler)


def split_wrapped(training: CompiledTraining, project: Project) -> Iterator[Edit]:
    """For `fast = torch.compile(step)`: makes the forward pass an argument of `step`, so any caller still works."""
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
    yield append_parameters(syntax, function, [declaration])

    whole = dotted(wrapped)
    forward = whole.removesuffix(function.name) + _forward_name(training)
    compiled_forward = syntax.text(compiler).replace(whole, forward, 1)
    yield replace(syntax, compiler, f"{functools}.partial({whole}, {parameter}={compiled_forward})")


def _has_other_callers(training: CompiledTraining, project: Project, wrapped: ast.expr) -> bool:
    """`wrapped` is the expression by which the compiler gets the function."""
    syntax = training.syntax
    name = training.function.name
    if name == "forward":  # Calling a module calls it.
        return True
    for path, file in project.sources.items():
        if path != syntax.file.path and name in file.text:
            return True

    # `optimizer.step` is no mention of a function `step`, but `trainer.step` may be one of a method.
    mentions = filter(dotted, index_of(syntax.file).named(name))
    return any(type(node) is type(wrapped) and node is not wrapped for node in mentions)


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
    body = f"{_forward_body(training, loss)}return {results}\n\n"
    definition = headed(syntax, f"{decorator}def {name}({parameters}):", body)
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
    calls = [call for call in calls_in(copy.tree) if module_of(copy, call) in weights]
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
