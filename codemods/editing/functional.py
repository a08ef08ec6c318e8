"""Passes more to a function: new parameters and arguments, and a module's weights by `functional_call`."""

import ast

from ...analysis.findings import Finding
from ...analysis.syntax import Closure, Syntax, defaults_of, parameters_of, positional_of
from ...source.text import Edit
from ..candidate import Project
from .expressions import atom, end_of, insert_at, start_of
from .statements import NotApplicable


def module_calls(finding: Finding, project: Project) -> dict[ast.Call, str]:
    """The calls of modules that have weights, each with the layout of those weights."""
    layouts = {}
    for site in finding.expressions("modules"):
        for _, call in project.calls([site.span], ""):
            layouts[call] = site.layout
    return layouts


def numbered_name(syntax: Syntax, stem: str, number: int) -> str:
    """An unused name for the first, the second, ... module: `params`, `params_2`, ..."""
    return syntax.unused_name(stem if number == 1 else f"{stem}_{number}")


def weights_of(module: str, layout: str) -> str:
    if layout == "buffers":
        return f"{{**dict({module}.named_parameters()), **dict({module}.named_buffers())}}"
    return f"dict({module}.named_parameters())"


def module_of(syntax: Syntax, call: ast.Call) -> str:
    return atom(syntax.text(call.func))


def call_functionally(syntax: Syntax, call: ast.Call, weights: str, torch: str) -> list[Edit]:
    """`net(x, k=v)` to `functional_call(net, weights, (x,), dict(k=v))`.

    The edits leave the arguments alone, so that other edits can change those.
    """
    if any(isinstance(argument, ast.GeneratorExp) for argument in call.args):
        raise NotApplicable("a generator shares the call's parentheses")
    file = syntax.file
    head = f"{torch}.func.functional_call({syntax.text(call.func)}, {weights}, ("
    edits = [Edit(file.path, start_of(syntax, call), _arguments_start(syntax, call), head)]

    closer = end_of(syntax, call) - 1
    ending = "))"
    if call.keywords:
        edits.append(insert_at(syntax, start_of(syntax, call.keywords[0]), "), dict("))
    elif len(call.args) == 1 and not file.text[:closer].rstrip().endswith(","):
        ending = ",))"  # a tuple of one
    return [*edits, Edit(file.path, closer, closer + 1, ending)]


def prepend_parameters(syntax: Syntax, function: Closure, names: list[str], is_method: bool = False) -> Edit:
    """Adds parameters before all others, but after a method's `self`."""
    added = ", ".join(names)
    if is_method:
        return insert_at(syntax, end_of(syntax, positional_of(function)[0]), f", {added}")
    start = start_of(syntax, function)
    has_others = bool(parameters_of(function))
    if isinstance(function, ast.Lambda):
        return insert_at(syntax, start + len("lambda"), f" {added}," if has_others else f" {added}")
    return insert_at(syntax, syntax.file.text.index("(", start) + 1, f"{added}, " if has_others else added)


def append_parameters(syntax: Syntax, function: Closure, declarations: list[str]) -> Edit:
    """Adds parameters such as `layer=layer` after all others, but before `**kwargs`."""
    arguments = function.args
    parts = [*positional_of(function), arguments.vararg, *arguments.kwonlyargs, *defaults_of(function).values()]
    ends = [end_of(syntax, part) for part in parts if part]
    if not ends:
        return prepend_parameters(syntax, function, declarations)
    return insert_at(syntax, max(ends), f", {', '.join(declarations)}")


def prepend_arguments(syntax: Syntax, call: ast.Call, values: list[str]) -> Edit:
    added = ", ".join(values)
    if call.args or call.keywords:
        added += ", "
    return insert_at(syntax, _arguments_start(syntax, call), added)


def _arguments_start(syntax: Syntax, call: ast.Call) -> int:
    """The offset just after the call's opening parenthesis."""
    return syntax.file.text.index("(", end_of(syntax, call.func)) + 1
