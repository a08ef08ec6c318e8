"""Finds a backward or a step in a function that must compile to one graph. It needs no run."""

import ast
from collections.abc import Iterator

from ...faults.compiled.rule import COMPILED_STEP
from ...probe.vocabulary import Fact, Role
from ...source.text import SourceFile, Sources, Span
from ..findings import Finding, Site
from ..flow.optimizers import is_optimizer_class
from ..index import Index, index_of
from ..syntax import Syntax, beginning, called_name, dotted, is_true, keyword, receiver, statements_in, targets_of
from ..wording import finding

AHEAD_OF_TIME = {
    "functorch.compile.aot_function",
    "functorch.compile.aot_module",
    "torch._functorch.aot_autograd.aot_function",
    "torch._functorch.aot_autograd.aot_module",
}
# With one of these settings Dynamo can trace a backward, or falls back to eager.
SETTINGS = (
    "trace_autograd_ops",
    "compiled_autograd",
    "suppress_errors",
    "set_stance",
    "config.disable",
)


def findings(sources: Sources) -> Iterator[Finding]:
    files = list(filter(_mentions_both, sources.values()))
    if not files or any(map(_mentions_a_setting, sources.values())):
        return
    for index in map(index_of, files):
        for compiler, function in _compiled_functions(index):
            if found := _finding_in(index, compiler, function, sources):
                yield found


def _finding_in(index: Index, compiler: ast.Call, function: ast.FunctionDef, sources: Sources) -> Finding | None:
    syntax = index.syntax
    name = _compiler(syntax, compiler)
    calls = list(_unconditional_calls(function.body))
    backwards = list(filter(_is_backward, calls))
    steps = [call for call in calls if _is_optimizer_step(index, call)]
    if not steps and not (backwards and name == "compile"):
        return None

    stacks: dict[Role, tuple[Span, ...]] = {"compiled": (syntax.span(compiler),)}
    if backwards:
        stacks["backward"] = (syntax.span(backwards[0]),)
    if steps:
        stacks["step"] = (syntax.span(steps[0]),)
    uses = tuple(Site(syntax.span(call), "other") for call in _calls_of(index, compiler))
    facts: dict[Fact, str | Span] = {"compiler": name, "definition": syntax.span(beginning(function))}
    return finding(COMPILED_STEP, sources, stacks, {"calls": uses}, facts=facts)


def _mentions_a_setting(file: SourceFile) -> bool:
    return any(setting in file.text for setting in SETTINGS)


def _mentions_both(file: SourceFile) -> bool:
    text = file.text
    return ("fullgraph" in text or "aot_" in text) and (".backward(" in text or ".step(" in text)


def _compiled_functions(index: Index) -> Iterator[tuple[ast.Call, ast.FunctionDef]]:
    """Each call of a compiler, with the function that it compiles."""
    syntax = index.syntax
    for statement in statements_in(syntax.tree):
        match statement:
            # Only the innermost decorator gets the function as it is written.
            case ast.FunctionDef(decorator_list=[*_, ast.Call() as decorator]):
                if _compiler(syntax, decorator):
                    yield decorator, statement
            case ast.Assign(value=ast.Call() as call) | ast.Return(value=ast.Call() as call):
                if not call.args or not _compiler(syntax, call):
                    continue
                if function := _function_of(index, call.args[0]):
                    yield call, function


def _compiler(syntax: Syntax, call: ast.Call) -> str:
    """The last name of what is called, if that must compile to one graph. Otherwise empty."""
    name = syntax.qualified(call.func)
    if name in AHEAD_OF_TIME:
        return name.rpartition(".")[2]
    is_whole = is_true(keyword(call, "fullgraph")) and not keyword(call, "disable")
    if name == "torch.compile" and is_whole:
        return "compile"
    return ""


def _function_of(index: Index, node: ast.expr) -> ast.FunctionDef | None:
    """The function that a name means, or the `forward` of the module that it means."""
    meanings = [index.assigned(binding) or binding for binding in index.bindings(node)]
    if isinstance(node, ast.Attribute) and dotted(node.value) == "self":
        meanings += _methods_named(index.class_of(node), node.attr)
    # `f = torch.compile(f)` binds the name again.
    meanings = [meaning for meaning in meanings if meaning is not index.parents[node]]
    if len(meanings) == 1 and isinstance(meanings[0], ast.Call):
        meanings = _methods_named(index.definition(meanings[0].func), "forward")
    match meanings:
        case [ast.FunctionDef(decorator_list=[]) as function]:
            return function
    return None


def _methods_named(definition: ast.AST | None, name: str) -> list[ast.stmt]:
    members = definition.body if isinstance(definition, ast.ClassDef) else []
    return [member for member in members if isinstance(member, ast.FunctionDef) and member.name == name]


def _is_backward(call: ast.Call) -> bool:
    is_projects_own = dotted(call.func) in ("backward", "self.backward")
    return called_name(call) == "backward" and not call.args and not is_projects_own


def _is_optimizer_step(index: Index, call: ast.Call) -> bool:
    return called_name(call) == "step" and all(map(is_optimizer_class, index.makers(receiver(call))))


def _unconditional_calls(block: list[ast.stmt]) -> Iterator[ast.Call]:
    for statement in block:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            yield statement.value
        elif isinstance(statement, ast.With):
            yield from _unconditional_calls(statement.body)
        elif any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return


def _calls_of(index: Index, compiler: ast.Call) -> list[ast.Call]:
    """The calls of the compiled function, by the names that it is given."""
    parent = index.parents[compiler]
    names = [parent.name] if isinstance(parent, ast.FunctionDef) else map(dotted, targets_of(parent))
    return [call for name in names for call in index.calls_of(index.spelled(name))]
