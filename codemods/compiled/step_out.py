"""Moves backward, clipping, scaler, scheduler, step and `zero_grad` out of a function that is compiled whole."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, dotted, keyword, names_bound, names_read, parameters_of, statements_in
from ...source.text import Edit, SourceFile
from ..candidate import Candidate, Project
from ..editing.expressions import atom, drop_keyword, renamed, replace
from ..editing.functional import call_functionally, module_of, prepend_arguments, prepend_parameters, weights_of
from ..editing.statements import (
    NotApplicable,
    indent_unit,
    indented,
    insert_after,
    insert_before,
    module_name,
    remove,
    remove_decorator,
    replace_statements,
    source_of,
)
from .compiled_function import Parts, inputs_of, split

TITLE = "move the backward and the step out of the compiled function"


@dataclass(frozen=True)
class Target:
    syntax: Syntax
    function: ast.FunctionDef
    compiler: ast.expr  # the decorator, or the call that compiles
    parts: Parts
    modules: dict[ast.Call, str]  # calls of modules whose weights `aot_function` must be given, with their layouts

    @property
    def weights(self) -> dict[str, tuple[str, str]]:
        """For each such module: the name of its new parameter, and the code of the argument."""
        layouts = {module_of(self.syntax, call): layout for call, layout in self.modules.items()}
        names = (self.syntax.unused_name("params" if n == 1 else f"params_{n}") for n in range(1, len(layouts) + 1))
        return {module: (next(names), weights_of(module, layout)) for module, layout in layouts.items()}

    def functional_calls(self) -> list[Edit]:
        torch, imports = module_name(self.syntax, "torch") if self.modules else ("", ())
        weights = self.weights
        edits = (
            call_functionally(self.syntax, call, weights[module_of(self.syntax, call)][0], torch)
            for call in self.modules
        )
        return [*imports, *(edit for group in edits for edit in group)]


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, compiler in project.find(finding.stack("compiled")[:1]):
        inside = [found for role in ("backward", "step") for found in project.find(finding.stack(role))]
        definition = finding.facts.get("definition")
        functions = (
            []
            if definition is None
            else [n for s, n in inside for n in s.ancestors(n) if _starts_at(n, definition.line)]
        )
        if not functions or functions[0] not in syntax.parents or not isinstance(compiler, ast.expr):
            continue
        function: ast.FunctionDef = functions[0]  # pyright: ignore[reportAssignmentType]
        parts = split(function, [node for _, node in inside])
        sites = finding.expressions("modules") if finding.facts["compiler"] == "aot_function" else ()
        modules = {call: site.layout for site in sites for _, call in project.calls([site.span], "")}
        target = Target(syntax, function, compiler, parts, modules)
        if not parts.forward and not parts.loss:
            # Only where nothing would remain in the function.
            if isinstance(compiler, ast.Call) and keyword(compiler, "fullgraph") and not finding.expressions("modules"):
                yield Candidate(
                    "let the optimizer's step break the graph", (drop_keyword(syntax, compiler, "fullgraph"),), 10
                )
        elif compiler in function.decorator_list:
            yield Candidate(TITLE, tuple(_split_decorated(target)), 10)
        else:
            for rank, rewrite in ((10, _move_to_call_sites), (20, _split_wrapped)):
                try:
                    yield Candidate(TITLE, tuple(rewrite(target, project)), rank)
                except NotApplicable:
                    continue


def _starts_at(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.FunctionDef) and line in (node.lineno, *(d.lineno for d in node.decorator_list))


def _extract(target: Target, callee: str | None, decorator: str) -> tuple[str, list[Edit]]:
    """Edits that make the forward pass a function of its own, and that function's name."""
    syntax, function, parts = target.syntax, target.function, target.parts
    loss = [syntax.unused_name("loss")] if parts.loss else []
    if not parts.live and not loss:
        raise NotApplicable("the forward pass hands nothing on")
    name, live = syntax.unused_name(f"{function.name}_forward"), ", ".join([*parts.live, *loss])
    receiver = parameters_of(function)[:1] if isinstance(syntax.scope(function), ast.ClassDef) else []
    read = inputs_of(function, [*parts.forward, *filter(None, [parts.loss])])
    inputs = [found for found in read if found not in receiver]
    body = "".join(source_of(syntax, [statement]) for statement in parts.forward)
    body = _with_edits(target, body + (f"{loss[0]} = {atom(syntax.text(parts.loss))}\n" if parts.loss else ""))
    header = f"def {name}({', '.join([*receiver, *(new for new, _ in target.weights.values()), *inputs])}):"
    gap = "\n" if isinstance(syntax.scope(function), ast.Module) else ""
    definition = f"{decorator}{header}\n{indented(f'{body}return {live}', indent_unit(syntax))}\n\n{gap}"
    arguments = ", ".join([*(code for _, code in target.weights.values()), *inputs])
    callee = (callee or "{}").format(".".join([*receiver, name]))
    call = f"{live} = {callee}({arguments})"
    edits = [*(module_name(syntax, "torch")[1] if target.modules else ()), insert_before(syntax, function, definition)]
    edits += [remove(syntax, [statement]) for statement in (parts.forward if parts.loss else parts.forward[:-1])]
    if parts.loss:
        return name, [*edits, insert_before(syntax, parts.after[0], call), replace(syntax, parts.loss, loss[0])]
    return name, [*edits, replace_statements(syntax, parts.forward[-1:], call)]


def _with_edits(target: Target, body: str) -> str:
    """The forward pass, once it is on its own, with its modules called functionally."""
    if not target.modules:
        return body
    syntax, torch = Syntax(SourceFile(target.syntax.file.path, body)), module_name(target.syntax, "torch")[0]
    calls = [n for n in ast.walk(syntax.tree) if isinstance(n, ast.Call) and module_of(syntax, n) in target.weights]
    edits = (call_functionally(syntax, call, target.weights[module_of(syntax, call)][0], torch) for call in calls)
    return syntax.file.edited(edit for group in edits for edit in group).text


def _split_decorated(target: Target) -> Iterator[Edit]:
    yield from _extract(target, None, f"@{target.syntax.text(target.compiler)}\n")[1]
    yield remove_decorator(target.syntax, target.compiler)


def _split_wrapped(target: Target, project: Project) -> Iterator[Edit]:
    """Works whoever calls the function, compiled or not: it takes its forward pass as an argument."""
    syntax, function, compiler = target.syntax, target.function, target.compiler
    arguments = function.args
    if not isinstance(compiler, ast.Call) or not compiler.args or not dotted(compiler.args[0]).endswith(function.name):
        raise NotApplicable("the function is not compiled by name")
    if arguments.vararg or arguments.kwarg or arguments.kwonlyargs:
        raise NotApplicable("the signature has no room for one more parameter")
    parameter, wrapped = syntax.unused_name("compiled_forward"), dotted(compiler.args[0])
    # A fallback that no caller uses would never run, and so could not be verified.
    is_shared = _has_other_callers(target, project, compiler.args[0])
    name, edits = _extract(target, f"({parameter} or {{}})" if is_shared else parameter, "")
    declared = f"{parameter}=None" if is_shared else f"*, {parameter}"
    last = [*arguments.args, *arguments.defaults][-1:]
    functools, imports = module_name(syntax, "functools")
    inner = syntax.text(compiler).replace(wrapped, wrapped.removesuffix(function.name) + name, 1)
    yield from (*imports, *edits)
    if last:
        yield replace(syntax, last[0], f"{syntax.text(last[0])}, {declared}")
    else:
        yield prepend_parameters(syntax, function, [declared])
    yield replace(syntax, compiler, f"{functools}.partial({wrapped}, {parameter}={inner})")


def _has_other_callers(target: Target, project: Project, compiled: ast.expr) -> bool:
    """`compiled` is the expression by which the compiler gets the function."""
    syntax, name = target.syntax, target.function.name
    if any(name in file.text for path, file in project.sources.items() if path != syntax.file.path):
        return True
    # `optimizer.step` is no mention of a function `step`, but `trainer.step` may be one of a method.
    mentions = (node for node in ast.walk(syntax.tree) if type(node) is type(compiled) and node is not compiled)
    return name == "forward" or any(dotted(node).rpartition(".")[2] == name for node in mentions)


def _move_to_call_sites(target: Target, project: Project) -> Iterator[Edit]:
    syntax, function, parts, compiler = target.syntax, target.function, target.parts, target.compiler
    assignment = syntax.parents[compiler]
    if not (isinstance(compiler, ast.Call) and compiler.args and isinstance(assignment, ast.Assign)):
        raise NotApplicable("the compiled function has no name")
    if parts.loss or parts.after[0] not in function.body:
        raise NotApplicable("the forward pass does not end with a statement of the function's own")
    compiled, wrapped = dotted(assignment.targets[0]), compiler.args[0]
    is_module = function.name == "forward"
    receiver = dotted(wrapped) if is_module else dotted(wrapped).rpartition(".")[0]
    mentions = [
        node
        for node in ast.walk(syntax.tree)
        if dotted(node) in (compiled, dotted(wrapped)) and node not in (wrapped, assignment.targets[0])
    ]
    calls = [call for node in mentions if isinstance(call := syntax.parents[node], ast.Call) and call.func is node]
    # A caller of the uncompiled function, here or in another file, would silently lose its step.
    is_shared = any(f.path != syntax.file.path and syntax.file.path.stem in f.text for f in project.sources.values())
    is_conditional = isinstance(syntax.parents[assignment], ast.If | ast.Try)
    if (
        is_shared
        or is_conditional
        or any(dotted(call.func) != compiled for call in calls)
        or (not is_module and len(calls) != len(mentions))
    ):
        raise NotApplicable("the function has other users")
    returned = _names(parts.result.value if parts.result else None)
    if returned is None or set(returned) & set(names_bound(*parts.after)):
        raise NotApplicable("the result is computed after the backward")
    results = [*returned, *(name for name in parts.live if name not in returned)]
    yield from target.functional_calls()
    if target.weights:
        yield prepend_parameters(
            syntax, function, [name for name, _ in target.weights.values()], skip=int(bool(receiver))
        )
    yield from (remove(syntax, [statement]) for statement in parts.before)
    ending = [*parts.after, *([parts.result] if parts.result else [])]
    yield (
        remove(syntax, parts.after)
        if results == returned
        else replace_statements(syntax, ending, f"return {', '.join(results)}")
    )
    for call in calls:
        yield from _complete_call(target, call, receiver, returned, results)


def _names(node: ast.expr | None) -> list[str] | None:
    """The variables of `a` or `a, b`; None for anything else."""
    items = [] if node is None else node.elts if isinstance(node, ast.Tuple) else [node]
    names = [item.id for item in items if isinstance(item, ast.Name)]
    return names if len(names) == len(items) else None


def _complete_call(
    target: Target, call: ast.Call, receiver: str, returned: list[str], results: list[str]
) -> Iterator[Edit]:
    syntax, function, parts = target.syntax, target.function, target.parts
    statement, parameters = syntax.statement(call), parameters_of(function)
    names = {parameters.pop(0): receiver} if receiver else {}
    given = {**dict(zip(parameters, call.args, strict=False)), **{found.arg: found.value for found in call.keywords}}
    for name in inputs_of(function, [*parts.before, *parts.after]):
        if name in parameters and name not in parts.live:
            if name not in given or not dotted(given[name]):
                raise NotApplicable("an argument would be evaluated twice")
            names[name] = atom(syntax.text(given[name]))
    scope = syntax.scope(statement)
    taken = {*names_bound(*statements_in(scope)), *names_read(scope), *parameters_of(scope)} - set(
        names_bound(function) if isinstance(scope, ast.Module) else ()
    )
    taken |= set(names_bound(scope))
    kept = _names(statement.targets[0]) if isinstance(statement, ast.Assign) and statement.value is call else None
    names.update(zip(returned, kept, strict=True) if kept and len(kept) == len(returned) else ())
    for name in (*results, *names_bound(*parts.after)):
        names.setdefault(name, syntax.unused_name(name) if name in taken else name)
    before, after = (
        renamed("".join(source_of(syntax, [s]) for s in part), names) for part in (parts.before, parts.after)
    )
    weights = [renamed(code, names) for _, code in target.weights.values()]
    targets = ", ".join(names[name] for name in results)
    if kept and len(kept) == len(returned):
        yield replace(syntax, statement.targets[0], targets)  # pyright: ignore[reportAttributeAccessIssue]
        yield from [insert_before(syntax, statement, before)] if before else []
        yield from [prepend_arguments(syntax, call, weights)] if weights else []
        yield insert_after(syntax, statement, after)
        return
    if (
        syntax.scope(call) is not scope
        or any(isinstance(n, ast.comprehension | ast.IfExp | ast.BoolOp) for n in ast.walk(statement))
        or hasattr(statement, "body")
    ):
        raise NotApplicable("the call may not run exactly once")
    arguments = ", ".join([*weights, *map(syntax.text, [*call.args, *call.keywords])])
    hoisted = f"{before}{targets} = {syntax.text(call.func)}({arguments})\n{after}"
    if isinstance(statement, ast.Expr) and statement.value is call:
        yield replace_statements(syntax, [statement], hoisted)
    else:
        yield insert_before(syntax, statement, hoisted)
        yield replace(syntax, call, atom(", ".join(names[name] for name in returned) or "None"))
