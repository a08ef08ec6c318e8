"""Gives the calls that are differentiated twice the plain module or function. The others stay compiled."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.index import Index, index_of
from ...analysis.syntax import Syntax, argument, calls_in, dotted, parameters_of
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace
from ..editing.statements import NotApplicable

# The attribute under which a compiled object keeps the plain one, by the region's form.
ORIGINALS = {"module": "_orig_mod", "function": "__wrapped__"}


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    compilers = [node for _, node in project.find(finding.stack("compiled")[:1])]
    edits = []
    for site in finding.expressions("calls"):
        for syntax, call in project.calls([site.span], ""):
            callee = _callee(syntax, call)
            named = _plain_name(syntax, callee, compilers[0]) if compilers else None
            edits.append(replace(syntax, callee, named or _unwrapped(syntax, callee, site.layout)))
    if edits:
        yield Candidate("take the second derivative through the plain code", tuple(edits), 10)


def _callee(syntax: Syntax, call: ast.Call) -> ast.expr:
    """What the call runs: `f` in `f(x)`, and also in a call of torch's such as `autograd.functional.jvp(f, x)`."""
    if not syntax.qualified(call.func).startswith("torch."):
        return call.func
    given = argument(call, 0, "func")
    if given is None:
        raise NotApplicable("the compiled code has no name here")
    return given


def _plain_name(syntax: Syntax, callee: ast.expr, compiler: ast.AST) -> str | None:
    """`net`, where the callee is the `fast` of `fast = torch.compile(net)`."""
    if isinstance(compiler, ast.stmt):  # Only its line is known.
        compiler = getattr(compiler, "value", compiler)
    assignment = syntax.parents.get(compiler)
    if not isinstance(assignment, ast.Assign) or not isinstance(compiler, ast.Call):
        return None
    compiled = dotted(assignment.targets[0])
    plain = dotted(compiler.args[0]) if compiler.args else ""
    if not plain or plain == compiled or dotted(callee) != compiled:
        return None

    # A name that is set in another place too may then stand for another model.
    index = index_of(syntax.file)
    if len(index.stores(compiled)) > 1 or len(index.stores(plain)) > 1:
        return None
    if all(_means_the_same(index, name, assignment, callee) for name in (plain, compiled)):
        return plain
    return None


def _means_the_same(index: Index, name: str, assignment: ast.stmt, use: ast.expr) -> bool:
    """Whether a dotted name starts from the same variable in both places, or from `self` in two methods of a class."""
    syntax = index.syntax
    home, scope = syntax.scope(assignment), syntax.scope(use)
    root = name.partition(".")[0]
    owner = syntax.scope(home)
    are_methods = isinstance(owner, ast.ClassDef) and syntax.scope(scope) is owner
    if are_methods and parameters_of(home)[:1] == parameters_of(scope)[:1] == [root]:
        return True
    return syntax.is_within(use, home) and index.visible(root, use) == index.visible(root, assignment)


def _unwrapped(syntax: Syntax, callee: ast.expr, form: str) -> str:
    text = atom(syntax.text(callee))
    if form == "in-place":
        return f"{text}.forward"
    if calls_in(callee):
        raise NotApplicable("the callee would be evaluated twice")
    # The default serves a run with compilation off, and other callers of this line.
    return f'getattr({text}, "{ORIGINALS[form]}", {text})'
