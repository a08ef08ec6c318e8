"""Keeps a loss in its graph, where `.item()`, `.data`, `torch.tensor`, `math` or numpy cut it off."""

import ast
import contextlib
from collections.abc import Iterator
from itertools import chain, combinations

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, names_read
from ...probe.torch_facts import TO_PYTHON
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace
from ..editing.statements import NotApplicable, module_name, remove

MOST_CUTS = 6  # every subset of them is offered
REWRAPPING = {"tensor", "as_tensor", "new_tensor", "Tensor", "FloatTensor", "from_numpy", "Variable"}
LEAVING = (*TO_PYTHON, "detach", "cpu", "clone")
SAME_IN_TORCH = {"sum", "mean", "prod", "exp", "log", "sqrt", "abs", "sin", "cos", "tanh", "square", "stack", "dot"}


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    """Which exits feed the loss is not known, so each set of them is offered, smallest first."""
    found = project.find(finding.spans("cuts"))
    cuts = [(syntax, node) for syntax, node in found if not _wraps_a_constant(node)]
    cuts = cuts[-MOST_CUTS:]

    ways = []
    for number, (syntax, node) in enumerate(cuts):
        for edits in repairs(syntax, node):
            ways.append((number, edits))

    for size in range(1, len(cuts) + 1):
        for chosen in combinations(ways, size):
            edits_by_cut = dict(chosen)
            if len(edits_by_cut) < size:  # Two of them repair the same cut.
                continue
            edits = tuple(chain.from_iterable(edits_by_cut.values()))
            yield Candidate("keep the loss in the graph", edits, 60 + size, "reconnected")


def _wraps_a_constant(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or called_name(node) not in REWRAPPING:
        return False
    return not names_read(*node.args)


def repairs(syntax: Syntax, node: ast.AST) -> Iterator[tuple[Edit, ...]]:
    """The edits of each way to repair one cut."""
    torch, imports = module_name(syntax, "torch")
    if isinstance(node, ast.Attribute):
        yield (_unwrap(syntax, node, node.value),)
    if not isinstance(node, ast.Call):
        return

    name = called_name(node)
    is_outside_torch = syntax.qualified(node.func).startswith(("numpy.", "math."))
    if is_outside_torch and name in SAME_IN_TORCH and node.args:
        for text in _torch_calls(syntax, node, torch):
            yield (*imports, replace(syntax, _whole_exit(syntax, node), text))
    elif name in LEAVING and isinstance(node.func, ast.Attribute):
        yield (_unwrap(syntax, node, node.func.value),)
    elif name in ("float", *REWRAPPING) and node.args:
        wrapped = node.args[0]
        if not isinstance(wrapped, ast.List | ast.ListComp | ast.Tuple):
            yield (_unwrap(syntax, node, wrapped),)
        yield (*imports, replace(syntax, node, _stacked(syntax, wrapped, torch)))
        if not isinstance(wrapped, ast.List | ast.Tuple):
            row = syntax.unused_name("row", "entries", within=wrapped)
            rows = f"[{torch}.stack({row}) for {row} in {syntax.text(wrapped)}]"
            yield (*imports, replace(syntax, node, f"{torch}.stack({rows})"))


def _torch_calls(syntax: Syntax, call: ast.Call, torch: str) -> Iterator[str]:
    """The call in torch: for a first argument that is a tensor, and for one that is a list."""
    first, *others = call.args
    rest = [syntax.text(argument) for argument in [*others, *call.keywords]]
    for operand in (syntax.text(first), _stacked(syntax, first, torch)):
        arguments = ", ".join([operand, *rest])
        yield f"{torch}.{called_name(call)}({arguments})"


def _unwrap(syntax: Syntax, node: ast.expr, tensor: ast.expr) -> Edit:
    """Puts the tensor itself in the place of its exit."""
    whole = _whole_exit(syntax, node)
    statement = syntax.statement(node)
    text = syntax.text(tensor)
    if not isinstance(statement, ast.Assign) or statement.value is not whole:
        return replace(syntax, whole, atom(text))

    # `loss = loss.item()` would become `loss = loss`.
    if [syntax.text(target) for target in statement.targets] == [text]:
        with contextlib.suppress(NotApplicable):
            return remove(syntax, [statement])
    if tensor.lineno != tensor.end_lineno:
        text = atom(text)
    return replace(syntax, whole, text)


def _stacked(syntax: Syntax, node: ast.expr, torch: str) -> str:
    """Code for one tensor from a list of them, which may be written as rows, and hold numbers."""
    if not isinstance(node, ast.List | ast.Tuple):
        return f"{torch}.stack({syntax.text(node)})"
    template = _first_variable_item(syntax, node)

    def spelled(item: ast.expr) -> str:
        if isinstance(item, ast.List | ast.Tuple):
            items = ", ".join(map(spelled, item.elts))
            return f"{torch}.stack([{items}])"
        if names_read(item):
            return syntax.text(item)
        # `stack` takes only tensors, all of one shape.
        return f"{torch}.full_like({template}, {syntax.text(item)})"

    return spelled(node)


def _first_variable_item(syntax: Syntax, rows: ast.expr) -> str:
    for row in ast.walk(rows):
        for item in getattr(row, "elts", ()):
            if not hasattr(item, "elts") and names_read(item):
                return atom(syntax.text(item))
    return ""


def _whole_exit(syntax: Syntax, node: ast.expr) -> ast.expr:
    """The node with the calls that take it further from the graph, and one that rewraps it."""
    while call := _leaving_call_on(syntax, node):
        node = call
    parent = syntax.parents[node]
    if isinstance(parent, ast.Call) and called_name(parent) in REWRAPPING and parent.args[:1] == [node]:
        return parent
    return node


def _leaving_call_on(syntax: Syntax, node: ast.expr) -> ast.Call | None:
    """`x.cpu()`, given its `x`."""
    method = syntax.parents[node]
    call = syntax.parents.get(method)
    if isinstance(call, ast.Call) and call.func is method and called_name(call) in LEAVING:
        return call
    return None
