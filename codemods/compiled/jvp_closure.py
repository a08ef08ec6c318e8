"""Rewrites a compiled `jvp` whose function captures weights.

Captured weights get tangents that have no memory, which the compiler then tries to write to or to read.
"""

import ast
from collections.abc import Iterator

import libcst as cst

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted, keyword, parameters_of, statements_in
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace, rewrite, set_keyword, with_keyword
from ..editing.functional import call_functionally, module_of, prepend_arguments, prepend_parameters, weights_of
from ..editing.statements import NotApplicable, insert_before, module_name

Closure = ast.FunctionDef | ast.Lambda
NO_REUSE = '"allow_buffer_reuse": False'


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in project.find(finding.stack("compiled")[:1]):
        yield from (
            Candidate("stop Inductor from reusing buffers", (edit,), 10) for edit in _without_reuse(syntax, node)
        )
    for syntax, jvp in project.calls(finding.stack("jvp")[:1], "jvp"):
        edits = tuple(_weights_as_primals(finding, project, syntax, jvp))
        yield Candidate("pass the weights to jvp as primals", edits, 20)


def _without_reuse(syntax: Syntax, node: ast.AST) -> Iterator[Edit]:
    if isinstance(node, ast.Name | ast.Attribute):
        yield rewrite(syntax, node, lambda name: with_keyword(cst.Call(name), "options", f"{{{NO_REUSE}}}"))
    elif isinstance(node, ast.Call) and not keyword(node, "mode"):
        backend, options = keyword(node, "backend"), keyword(node, "options")
        if backend is None or "inductor" in syntax.text(backend):
            others = f"**{atom(syntax.text(options))}, " if options else ""
            yield set_keyword(syntax, node, "options", f"{{{others}{NO_REUSE}}}")


def _weights_as_primals(finding: Finding, project: Project, syntax: Syntax, jvp: ast.Call) -> Iterator[Edit]:
    torch, imports = module_name(syntax, "torch")
    given = [*jvp.args, *filter(None, (keyword(jvp, name) for name in ("func", "primals", "tangents")))]
    if len(given) != 3:
        raise NotApplicable("the arguments are unpacked")
    function, primals, tangents = given
    function, helper, caller = _through_helper(finding, project, syntax, function) or (function, None, jvp)
    layouts = {
        call: site.layout for site in finding.expressions("modules") for _, call in project.calls([site.span], "")
    }
    if not layouts or any(call not in syntax.parents for call in layouts):
        raise NotApplicable("the modules are called in another file")
    modules = {
        atom(syntax.text(function)) if call in (jvp, caller) else module_of(syntax, call): layouts[call]
        for call in layouts
    }
    suffixes = ["", *(f"_{n}" for n in range(2, len(modules) + 1))]
    names = [(syntax.unused_name(f"weights{s}"), syntax.unused_name(f"zeros{s}")) for s in suffixes]
    weights = dict(zip(modules, (name for name, _ in names), strict=True))
    lines = []
    for (module, layout), (name, zeros) in zip(modules.items(), names, strict=True):
        lines.append(f"{name} = {weights_of(module, layout)}")
        if layout == "buffers":
            # Counters such as BatchNorm's have no tangent.
            lines.append(f"{name} = {{key: w for key, w in {name}.items() if w.is_floating_point()}}")
        lines.append(f"{zeros} = {{key: {torch}.zeros_like(w) for key, w in {name}.items()}}")
    yield from imports
    yield insert_before(syntax, syntax.statement(caller), "\n".join(lines))
    if helper:
        passed = [name for pair in names for name in pair]
        yield prepend_parameters(syntax, helper, passed, skip=int(isinstance(caller.func, ast.Attribute)))
        yield prepend_arguments(syntax, caller, passed)
    yield _prepend(syntax, primals, [name for name, _ in names])
    yield _prepend(syntax, tangents, [zeros for _, zeros in names])
    added, inputs = list(weights.values()), syntax.unused_name("inputs")
    if jvp in layouts:
        yield replace(
            syntax, function, f"lambda w, *{inputs}: {torch}.func.functional_call({syntax.text(function)}, w, {inputs})"
        )
        return
    definition, relay = _definition(syntax, function, list(layouts))
    is_direct = relay is None and not isinstance(function, ast.Call)
    is_private = is_direct and (isinstance(definition, ast.Lambda) or len(_mentions(syntax, definition.name)) == 1)
    for call in layouts:
        # Other callers of a shared function pass no weights, and so get the module's own.
        name = weights[module_of(syntax, call)]
        yield from call_functionally(syntax, call, name if is_private else f"dict({name})", torch)
    if is_private:
        yield prepend_parameters(syntax, definition, added, skip=int(isinstance(function, ast.Attribute)))
        return
    last = definition.args.defaults[-1] if definition.args.defaults else definition.args.args[-1]
    yield replace(syntax, last, ", ".join([syntax.text(last), *(f"{name}=()" for name in added)]))
    keywords = ", ".join(f"{name}={name}" for name in added)
    if relay:
        closure, call = relay
        yield prepend_parameters(syntax, closure, added)
        yield replace(syntax, call, f"{syntax.text(call)[:-1].rstrip().rstrip(',')}, {keywords})")
    else:
        wrapper = f"lambda {', '.join(added)}, *{inputs}: {syntax.text(function)}(*{inputs}, {keywords})"
        yield replace(syntax, function, wrapper)


def _through_helper(
    finding: Finding, project: Project, syntax: Syntax, function: ast.expr
) -> tuple[ast.expr, ast.FunctionDef, ast.Call] | None:
    """Where jvp gets its function from a helper's only caller: that argument, the helper, and the call."""
    helper = syntax.scope(function)
    if not isinstance(helper, ast.FunctionDef) or dotted(function) not in parameters_of(helper):
        return None
    for _, caller in project.calls(finding.stack("jvp")[1:2], helper.name):
        if _mentions(syntax, helper.name) == [caller.func]:
            parameters = parameters_of(helper)[isinstance(caller.func, ast.Attribute) :]
            given = dict(zip(parameters, caller.args, strict=False)).get(dotted(function))
            if argument := given or keyword(caller, dotted(function)):
                return argument, helper, caller
    return None


def _definition(
    syntax: Syntax, function: ast.expr, calls: list[ast.Call]
) -> tuple[Closure, tuple[Closure, ast.Call] | None]:
    """The function that calls the modules. If jvp's own function only relays to it: that one, and its call."""

    def calls_modules(found: Closure) -> bool:
        own = set(parameters_of(found)) - {"self"}
        return all(found in syntax.ancestors(c) and dotted(c.func).partition(".")[0] not in own for c in calls)

    is_partial = isinstance(function, ast.Call) and called_name(function) == "partial" and function.args
    for closure in _meanings(syntax, function.args[0] if isinstance(function, ast.Call) and is_partial else function):
        if calls_modules(closure):
            return closure, None
        for call in (node for node in ast.walk(closure) if isinstance(node, ast.Call)):
            for found in filter(calls_modules, _meanings(syntax, call.func)):
                return found, (closure, call)
    raise NotApplicable("the modules are called further down")


def _meanings(syntax: Syntax, function: ast.expr) -> Iterator[Closure]:
    """The functions in this file that an expression may stand for."""
    name = dotted(function).rpartition(".")[2]
    if isinstance(function, ast.Lambda):
        yield function
    for node in statements_in(syntax.tree) if name else ():
        if isinstance(node, ast.FunctionDef) and node.name == name:
            yield node
        elif isinstance(node, ast.Assign) and dotted(node.targets[0]) == name and isinstance(node.value, ast.Lambda):
            yield node.value


def _mentions(syntax: Syntax, name: str) -> list[ast.AST]:
    return [node for node in ast.walk(syntax.tree) if name in (getattr(node, "id", None), getattr(node, "attr", None))]


def _prepend(syntax: Syntax, values: ast.expr, names: list[str]) -> Edit:
    if isinstance(values, ast.Tuple):
        return replace(syntax, values, f"({', '.join([*names, *map(syntax.text, values.elts)])})")
    return replace(syntax, values, f"({', '.join(names)}, *{atom(syntax.text(values))})")
