"""Keeps a loss in the graph that `.item()`, `.data`, `torch.tensor`, `math` or numpy took it out of."""

import ast
import contextlib
from collections.abc import Iterator
from itertools import combinations

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, names_read
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace
from ..editing.statements import NotApplicable, module_name, remove

MOST_CUTS = 6
REWRAPPING = {"tensor", "as_tensor", "Tensor", "FloatTensor", "from_numpy", "Variable"}
LEAVING = {"detach", "cpu", "numpy", "item", "tolist", "clone"}
SAME_IN_TORCH = {"sum", "mean", "prod", "exp", "log", "sqrt", "abs", "sin", "cos", "tanh", "square", "stack", "dot"}


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    """Which exits feed the loss is not known, so each set of them is offered, the smallest first."""
    found = project.find(site.span for site in finding.expressions("cuts"))
    cuts = [(syntax, node) for syntax, node in found if not _wraps_a_constant(node)][-MOST_CUTS:]
    repairs = [(number, edits) for number, (syntax, node) in enumerate(cuts) for edits in _repairs(syntax, node)]
    for size in range(1, len(cuts) + 1):
        for chosen in combinations(repairs, size):
            if len({number for number, _ in chosen}) == size:
                edits = tuple(edit for _, group in chosen for edit in group)
                yield Candidate("keep the loss in the graph", edits, 60 + size, "reconnected")


def _wraps_a_constant(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and called_name(node) in REWRAPPING and not names_read(*node.args)


def _repairs(syntax: Syntax, node: ast.AST) -> Iterator[tuple[Edit, ...]]:
    torch, imports = module_name(syntax, "torch")
    name = called_name(node)
    if isinstance(node, ast.Attribute):
        yield (_unwrap(syntax, node, node.value),)
    elif not isinstance(node, ast.Call):
        return
    elif syntax.qualified(node.func).startswith(("numpy.", "math.")) and name in SAME_IN_TORCH and node.args:
        rest = [syntax.text(argument) for argument in [*node.args[1:], *node.keywords]]
        for first in (syntax.text(node.args[0]), _stacked(syntax, node.args[0], torch)):
            yield (*imports, replace(syntax, _whole_exit(syntax, node), f"{torch}.{name}({', '.join([first, *rest])})"))
    elif name in LEAVING and isinstance(node.func, ast.Attribute):
        yield (_unwrap(syntax, node, node.func.value),)
    elif name in ("float", *REWRAPPING) and node.args:
        if not isinstance(node.args[0], ast.List | ast.ListComp | ast.Tuple):
            yield (_unwrap(syntax, node, node.args[0]),)
        yield (*imports, replace(syntax, node, _stacked(syntax, node.args[0], torch)))


def _unwrap(syntax: Syntax, node: ast.expr, tensor: ast.expr) -> Edit:
    whole, statement = _whole_exit(syntax, node), syntax.statement(node)
    if not isinstance(statement, ast.Assign) or statement.value is not whole:
        return replace(syntax, whole, atom(syntax.text(tensor)))
    if [syntax.text(target) for target in statement.targets] == [syntax.text(tensor)]:
        with contextlib.suppress(NotApplicable):
            return remove(syntax, [statement])
    return replace(
        syntax, whole, syntax.text(tensor) if tensor.lineno == tensor.end_lineno else atom(syntax.text(tensor))
    )


def _stacked(syntax: Syntax, node: ast.expr, torch: str) -> str:
    """Code for one tensor from a list of them, which may be written out as rows, with numbers among them."""
    if not isinstance(node, ast.List | ast.Tuple):
        return f"{torch}.stack({syntax.text(node)})"
    leaves = [item for row in ast.walk(node) for item in getattr(row, "elts", ()) if not hasattr(item, "elts")]
    live = next((atom(syntax.text(item)) for item in leaves if names_read(item)), "")

    def spelled(item: ast.expr) -> str:
        if isinstance(item, ast.List | ast.Tuple):
            return f"{torch}.stack([{', '.join(map(spelled, item.elts))}])"
        return syntax.text(item) if names_read(item) else f"{torch}.full_like({live}, {syntax.text(item)})"

    return spelled(node)


def _whole_exit(syntax: Syntax, node: ast.expr) -> ast.expr:
    """The node with the calls that take it further from the graph, and the one that makes a tensor of it again."""
    while isinstance(call := syntax.parents.get(syntax.parents[node]), ast.Call) and called_name(call) in LEAVING:
        if call.func is not syntax.parents[node]:
            break
        node = call
    parent = syntax.parents[node]
    is_rewrapped = isinstance(parent, ast.Call) and called_name(parent) in REWRAPPING and parent.args[:1] == [node]
    return parent if isinstance(parent, ast.Call) and is_rewrapped else node
