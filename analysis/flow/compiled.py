"""Finds a backward or an optimizer's step in a function that must compile to one graph. It needs no run."""

import ast
from collections.abc import Iterator

from ...faults.compiled.rule import COMPILED_STEP
from ...source.text import SourceFile, Sources
from ..findings import Finding, Site
from ..syntax import Syntax, called_name, dotted, is_true, keyword, statements_in, syntax_of
from ..wording import finding

AHEAD_OF_TIME = {
    f"{package}.{name}"
    for package in ("functorch.compile", "torch._functorch.aot_autograd")
    for name in ("aot_function", "aot_module")
}
# With one of these settings Dynamo can trace a backward, or falls back to eager.
SETTINGS = ("trace_autograd_ops", "compiled_autograd", "suppress_errors", "set_stance", "config.disable")


def compiled_steps(sources: Sources) -> Iterator[Finding]:
    files = [file for file in sources.values() if _mentions_both(file)]
    if files and any(setting in file.text for file in sources.values() for setting in SETTINGS):
        return
    for syntax in map(syntax_of, files):
        for compiler, name, function in _compiled_functions(syntax):
            calls = list(_unconditional_calls(function.body))
            backwards = [call for call in calls if _is_backward(call)]
            steps = [call for call in calls if called_name(call) == "step" and _is_optimizer(syntax, call.func)]
            if steps or (backwards and name == "compile"):
                places = {"compiled": [compiler], "backward": backwards[:1], "step": steps[:1]}
                stacks = {role: tuple(map(syntax.span, nodes)) for role, nodes in places.items() if nodes}
                first_line = min(node.lineno for node in (function, *function.decorator_list))
                facts = {
                    "compiler": name,
                    "definition": syntax.span(function.decorator_list[0] if first_line < function.lineno else function),
                }
                sites = {"calls": tuple(Site(syntax.span(call), "other") for call in _calls_of(syntax, compiler))}
                if found := finding(COMPILED_STEP, sources, stacks, sites, facts=facts):
                    yield found


def _mentions_both(file: SourceFile) -> bool:
    text = file.text
    return ("fullgraph" in text or "aot_" in text) and (".backward(" in text or ".step(" in text)


def _compiled_functions(syntax: Syntax) -> Iterator[tuple[ast.Call, str, ast.FunctionDef]]:
    for statement in statements_in(syntax.tree):
        if isinstance(statement, ast.FunctionDef):
            for decorator in statement.decorator_list[-1:]:
                if isinstance(decorator, ast.Call) and (name := _compiler(syntax, decorator)):
                    yield decorator, name, statement
        elif isinstance(statement, ast.Assign | ast.Return) and isinstance(call := statement.value, ast.Call):
            name = _compiler(syntax, call) if call.args else ""
            if name and (function := _function_of(syntax, call.args[0])):
                yield call, name, function


def _compiler(syntax: Syntax, call: ast.Call) -> str:
    name = syntax.qualified(call.func)
    is_whole = name == "torch.compile" and is_true(keyword(call, "fullgraph")) and not keyword(call, "disable")
    return name.rpartition(".")[2] if is_whole or name in AHEAD_OF_TIME else ""


def _function_of(syntax: Syntax, node: ast.expr) -> ast.FunctionDef | None:
    """The function that a name means, or the `forward` of the module that it means."""
    bindings = _bindings(syntax, dotted(node).removeprefix("self."))
    # `f = torch.compile(f)` binds the name again.
    first = [found for found in bindings if node not in getattr(getattr(found, "value", None), "args", ())]
    match first:
        case [ast.FunctionDef(decorator_list=[]) as function]:
            return function
        case [ast.Assign(value=ast.Call(func=ast.Name(id=kind)))]:
            classes = [found for found in _bindings(syntax, kind) if isinstance(found, ast.ClassDef)]
            methods = [member for found in classes for member in found.body if isinstance(member, ast.FunctionDef)]
            forwards = [method for method in methods if method.name == "forward" and not method.decorator_list]
            return forwards[0] if len(classes) == len(forwards) == 1 else None
    return None


def _bindings(syntax: Syntax, name: str) -> list[ast.stmt]:
    return [
        statement
        for statement in (statements_in(syntax.tree) if name else ())
        if getattr(statement, "name", None) == name or name in map(dotted, getattr(statement, "targets", ()))
    ]


def _is_backward(call: ast.Call) -> bool:
    return called_name(call) == "backward" and not call.args and dotted(call.func) not in ("backward", "self.backward")


def _is_optimizer(syntax: Syntax, method: ast.expr) -> bool:
    bindings = _bindings(syntax, dotted(method).rpartition(".")[0])
    makers = [getattr(getattr(binding, "value", None), "func", binding) for binding in bindings]
    return bool(makers) and all(syntax.qualified(maker).rpartition(".")[0] == "torch.optim" for maker in makers)


def _unconditional_calls(block: list[ast.stmt]) -> Iterator[ast.Call]:
    for statement in block:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            yield statement.value
        elif isinstance(statement, ast.With):
            yield from _unconditional_calls(statement.body)
        elif any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return


def _calls_of(syntax: Syntax, compiler: ast.Call) -> list[ast.Call]:
    parent = syntax.parents[compiler]
    names = [parent.name] if isinstance(parent, ast.FunctionDef) else list(map(dotted, getattr(parent, "targets", ())))
    return [node for node in ast.walk(syntax.tree) if isinstance(node, ast.Call) and dotted(node.func) in names]
