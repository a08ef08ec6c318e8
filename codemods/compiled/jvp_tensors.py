"""Rewrites a compiled `jvp` whose function captures weights as tensors, and not through a module."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.index import index_of
from ...analysis.syntax import Closure, Syntax, binds, calls_in, last_name, names_read
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import replace
from ..editing.functional import append_parameters, prepend_parameters
from ..editing.statements import NotApplicable, module_name
from .jvp_closure import TITLE, arguments_of, has_one_user, meanings, pass_by_keyword, prepend


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    reads = [node for _, node, _ in project.expressions(finding.expressions("reads"))]
    for syntax, jvp in project.calls(finding.stack("jvp")[:1], "jvp"):
        function, primals, tangents = arguments_of(jvp)
        for closure in meanings(syntax, function):
            captured = [node for node in reads if _is_captured(syntax, closure, node)]
            if not captured:
                continue
            torch, imports = module_name(syntax, "torch")
            names = _parameter_names(syntax, captured)
            zeros = [f"{torch}.zeros_like({weight})" for weight in names]
            edits = [*imports, prepend(syntax, primals, list(names)), prepend(syntax, tangents, zeros)]
            edits += _take_weights(syntax, function, closure, list(names.values()))
            for node in captured:
                if not isinstance(node, ast.Name):
                    edits.append(replace(syntax, node, names[syntax.text(node)]))
            yield Candidate(TITLE, tuple(edits), 20)


def _is_captured(syntax: Syntax, closure: Closure, node: ast.expr) -> bool:
    """Whether it is in the closure, and names the same tensor outside it."""
    if syntax.scope(node) is not closure or calls_in(node):
        return False
    index = index_of(syntax.file)
    mentions = [mention for name in names_read(node) if name != "self" for mention in index.visible(name, node)]
    return not any(binds(mention) and syntax.is_within(mention, closure) for mention in mentions)


def _parameter_names(syntax: Syntax, captured: list[ast.expr]) -> dict[str, str]:
    """The new parameter for each expression. One for a variable has its name, and so hides it."""
    names: dict[str, str] = {}
    for node in captured:
        text = syntax.text(node)
        if isinstance(node, ast.Name):
            names[text] = text
        elif text not in names:
            stem = last_name(node) or "weight"
            names[text] = syntax.unused_name(f"{stem}_{len(names) + 1}")
    return names


def _take_weights(syntax: Syntax, function: ast.expr, closure: Closure, names: list[str]) -> Iterator[Edit]:
    is_method = isinstance(function, ast.Attribute)
    if has_one_user(syntax, closure):
        yield prepend_parameters(syntax, closure, names, is_method)
        return

    # Other callers pass no weights. A default can stand in only for a global that is set once.
    is_set_once = all(len(index_of(syntax.file).stores(name)) == 1 for name in names)
    if not is_set_once or not closure.args.args or closure.args.vararg:
        raise NotApplicable("the function has other callers")
    yield append_parameters(syntax, closure, [f"{name}={name}" for name in names])
    yield from pass_by_keyword(syntax, function, names)
