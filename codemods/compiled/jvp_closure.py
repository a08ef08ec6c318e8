"""Rewrites a compiled `jvp` whose function captures weights.

Captured weights get tangents that have no memory,
which the compiler then tries to write to or to read.
"""

import ast
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import libcst as cst

from ...analysis.findings import Finding
from ...analysis.index import index_of
from ...analysis.syntax import Closure, Syntax, called_name, dotted, keyword, parameters_of, passed_for
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace, rewrite, set_keyword, with_keyword
from ..editing.functional import (
    append_parameters,
    call_functionally,
    module_calls,
    module_of,
    numbered_name,
    prepend_arguments,
    prepend_parameters,
    weights_of,
)
from ..editing.statements import NotApplicable, insert_before, module_name

TITLE = "pass the weights to jvp as primals"
NO_REUSE = '"allow_buffer_reuse": False'


class _Differentiated(NamedTuple):
    """The function that jvp gets, at the place where the program names it."""

    function: ast.expr
    call: ast.Call  # the call that is given the function: jvp's own, or the helper's
    helper: ast.FunctionDef | None = None  # it passes the function on to jvp


class _Relay(NamedTuple):
    """jvp's function, where it only calls the function that calls the modules."""

    closure: Closure
    call: ast.Call


class _Primal(NamedTuple):
    """The new variables for one module."""

    weights: str
    zeros: str  # their tangents


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("compiled")[:1]):
        for edit in _without_reuse(syntax, node):
            yield Candidate("stop Inductor from reusing buffers", (edit,), 10)
    for syntax, jvp in project.calls(finding.stack("jvp")[:1], "jvp"):
        edits = tuple(_weights_as_primals(finding, project, syntax, jvp))
        yield Candidate(TITLE, edits, 20)


def _without_reuse(syntax: Syntax, compiler: ast.AST) -> Iterator[Edit]:
    if isinstance(compiler, ast.Name | ast.Attribute):  # a bare `@torch.compile`
        options = f"{{{NO_REUSE}}}"
        yield rewrite(syntax, compiler, lambda name: with_keyword(cst.Call(name), "options", options))
        return
    # `torch.compile` refuses `options` beside a `mode`.
    if not isinstance(compiler, ast.Call) or keyword(compiler, "mode"):
        return
    backend = keyword(compiler, "backend")
    if backend is not None and "inductor" not in syntax.text(backend):
        return

    entries = NO_REUSE
    if given := keyword(compiler, "options"):
        entries = f"**{atom(syntax.text(given))}, {NO_REUSE}"
    yield set_keyword(syntax, compiler, "options", f"{{{entries}}}")


def _weights_as_primals(finding: Finding, project: Project, syntax: Syntax, jvp: ast.Call) -> Iterator[Edit]:
    torch, imports = module_name(syntax, "torch")
    function, primals, tangents = arguments_of(jvp)
    through_helper = _through_helper(finding, project, syntax, function)
    function, caller, helper = through_helper or _Differentiated(function, jvp)

    calls = module_calls(finding, project)
    if not calls or any(call not in syntax.parents for call in calls):
        raise NotApplicable("the modules are called in another file")
    layouts = {}
    for call, layout in calls.items():
        if call in (jvp, caller):  # The function is itself a module.
            layouts[atom(syntax.text(function))] = layout
        else:
            layouts[module_of(syntax, call)] = layout

    added: dict[str, _Primal] = {}
    lines = []
    for number, (module, layout) in enumerate(layouts.items(), 1):
        primal = _Primal(numbered_name(syntax, "weights", number), numbered_name(syntax, "zeros", number))
        added[module] = primal
        lines += _bindings(primal, module, layout, torch)
    yield from imports
    yield insert_before(syntax, syntax.statement(caller), "\n".join(lines))

    if helper:
        passed = list(chain.from_iterable(added.values()))
        yield prepend_parameters(syntax, helper, passed, isinstance(caller.func, ast.Attribute))
        yield prepend_arguments(syntax, caller, passed)
    weights = {module: primal.weights for module, primal in added.items()}
    yield prepend(syntax, primals, list(weights.values()))
    yield prepend(syntax, tangents, [primal.zeros for primal in added.values()])

    if jvp in calls:
        inputs = syntax.unused_name("inputs")
        functional_call = f"{torch}.func.functional_call({syntax.text(function)}, w, {inputs})"
        yield replace(syntax, function, f"lambda w, *{inputs}: {functional_call}")
    else:
        yield from _take_weights(syntax, function, list(calls), weights, torch)


def arguments_of(jvp: ast.Call) -> list[ast.expr]:
    """The function, the primals and the tangents."""
    given = list(jvp.args)
    for name in ("func", "primals", "tangents"):
        if argument := keyword(jvp, name):
            given.append(argument)
    if len(given) != 3:
        raise NotApplicable("the arguments are unpacked")
    return given


def _bindings(primal: _Primal, module: str, layout: str, torch: str) -> Iterator[str]:
    weights, zeros = primal
    yield f"{weights} = {weights_of(module, layout)}"
    if layout == "buffers":
        # Counters such as BatchNorm's have no tangent.
        yield f"{weights} = {{key: w for key, w in {weights}.items() if w.is_floating_point()}}"
    yield f"{zeros} = {{key: {torch}.zeros_like(w) for key, w in {weights}.items()}}"


def _take_weights(
    syntax: Syntax, function: ast.expr, calls: list[ast.Call], weights: dict[str, str], torch: str
) -> Iterator[Edit]:
    """Makes jvp's function take each module's weights, and call the modules with them."""
    definition, relay = _definition(syntax, function, calls)
    is_direct = relay is None and not isinstance(function, ast.Call)
    is_private = is_direct and has_one_user(syntax, definition)
    for call in calls:
        given = weights[module_of(syntax, call)]
        if not is_private:
            # Other callers of a shared function pass no weights, and so get the module's own.
            given = f"dict({given})"
        yield from call_functionally(syntax, call, given, torch)

    names = list(weights.values())
    if is_private:
        yield prepend_parameters(syntax, definition, names, isinstance(function, ast.Attribute))
    else:
        yield append_parameters(syntax, definition, [f"{name}=()" for name in names])
        yield from pass_by_keyword(syntax, function, names, relay)


def has_one_user(syntax: Syntax, definition: Closure) -> bool:
    return isinstance(definition, ast.Lambda) or len(index_of(syntax.file).named(definition.name)) == 1


def pass_by_keyword(
    syntax: Syntax, function: ast.expr, names: list[str], relay: _Relay | None = None
) -> Iterator[Edit]:
    """jvp passes its primals by position, so the relay, or else a new lambda, hands them on by name."""
    keywords = ", ".join(f"{name}={name}" for name in names)
    if relay:
        unclosed = syntax.text(relay.call)[:-1].rstrip().rstrip(",")
        yield prepend_parameters(syntax, relay.closure, names)
        yield replace(syntax, relay.call, f"{unclosed}, {keywords})")
    else:
        inputs = syntax.unused_name("inputs")
        call = f"{syntax.text(function)}(*{inputs}, {keywords})"
        yield replace(syntax, function, f"lambda {', '.join(names)}, *{inputs}: {call}")


def _through_helper(finding: Finding, project: Project, syntax: Syntax, function: ast.expr) -> _Differentiated | None:
    """For a jvp that stands in a helper, and gets its function from the helper's only caller."""
    helper = syntax.scope(function)
    parameter = dotted(function)
    if not isinstance(helper, ast.FunctionDef) or parameter not in parameters_of(helper):
        return None

    for _, caller in project.calls(finding.stack("jvp")[1:2], helper.name):
        if index_of(syntax.file).named(helper.name) != [caller.func]:
            continue
        if argument := passed_for(parameter, helper, caller):
            return _Differentiated(argument, caller, helper)
    return None


def _definition(syntax: Syntax, function: ast.expr, calls: list[ast.Call]) -> tuple[Closure, _Relay | None]:
    """The function that calls the modules, and the relay if that is not jvp's own function."""
    if isinstance(function, ast.Call) and called_name(function) == "partial" and function.args:
        function = function.args[0]

    for closure in meanings(syntax, function):
        if _calls_captured_modules(syntax, closure, calls):
            return closure, None
        for node in ast.walk(closure):
            if not isinstance(node, ast.Call):
                continue
            for callee in meanings(syntax, node.func):
                if _calls_captured_modules(syntax, callee, calls):
                    return callee, _Relay(closure, node)
    raise NotApplicable("the modules are called further down")


def _calls_captured_modules(syntax: Syntax, closure: Closure, calls: list[ast.Call]) -> bool:
    """Whether it holds all of the calls, and is given none of their modules as an argument."""
    parameters = set(parameters_of(closure)) - {"self"}
    for call in calls:
        root = dotted(call.func).partition(".")[0]
        if not syntax.is_within(call, closure) or root in parameters:
            return False
    return True


def meanings(syntax: Syntax, function: ast.expr) -> list[Closure]:
    """The functions, methods and lambdas in this file that an expression may stand for, by its last name."""
    if isinstance(function, ast.Lambda):
        return [function]
    index = index_of(syntax.file)
    name = dotted(function).rpartition(".")[2]
    found = [node for node in (*index.variables.get(name, ()), *index.values_of(name)) if isinstance(node, Closure)]
    return sorted(found, key=lambda closure: closure.lineno)


def prepend(syntax: Syntax, values: ast.expr, names: list[str]) -> Edit:
    """Puts names at the start of jvp's primals or tangents."""
    if isinstance(values, ast.Tuple):
        items = [*names, *map(syntax.text, values.elts)]
    else:
        items = [*names, f"*{atom(syntax.text(values))}"]
    return replace(syntax, values, f"({', '.join(items)})")
