"""Masks with a large finite number in place of infinity."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.index import index_of
from ...analysis.syntax import Syntax, called_name, dotted
from ..candidate import Candidate, Project
from ..editing.expressions import replace, set_keyword
from ..editing.statements import module_name

# Far enough from the end of the range that two masks can be added, or one divided by a temperature.
LARGE = {"float16": "1e4"}
OTHERWISE = "1e9"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    dtype = finding.facts.get("dtype", "float32")
    fills = project.find(finding.spans("fills"))
    infinities = {node: (syntax, sign) for syntax, fill in fills for node, sign in _infinities(syntax, fill)}
    if infinities:
        large = LARGE.get(dtype, OTHERWISE)
        extremes, numbers = [], []
        for node, (syntax, sign) in infinities.items():
            torch, imports = module_name(syntax, "torch")
            extremes += [*imports, replace(syntax, node, f"{torch}.finfo({torch}.{dtype}).{'min' if sign else 'max'}")]
            numbers.append(replace(syntax, node, sign + large))
        yield Candidate("mask with a finite number", tuple(numbers), 5)
        yield Candidate("mask with a finite number", tuple(dict.fromkeys(extremes)), 6)

    if finding.facts.get("user") == "attention":
        for syntax, call in project.calls(finding.stack("used")[:1], ""):
            # Without the weights, it takes a kernel that gives zero for a row that is masked whole.
            edit = set_keyword(syntax, call, "need_weights", "False")
            yield Candidate("do not ask for the attention weights", (edit,), 7)


def _infinities(syntax: Syntax, fill: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    """Each infinite constant in a fill, with its sign. For `x[mask] = -inf`, the run names only the target."""
    around = syntax.statement(fill) if isinstance(getattr(fill, "ctx", None), ast.Store) else fill
    pending = [around]
    while pending:
        node = pending.pop()
        sign = _sign(syntax, node)
        if isinstance(node, ast.expr) and sign is not None:
            yield node, sign
        else:
            pending += ast.iter_child_nodes(node)


def _sign(syntax: Syntax, node: ast.AST) -> str | None:
    """None unless the node is an infinite constant."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        inner = _sign(syntax, node.operand)
        return None if inner is None else "-"[len(inner) :]
    if isinstance(node, ast.Call) and called_name(node) == "float" and node.args:
        text = str(getattr(node.args[0], "value", "")).lower()
        return ("-" if text.startswith("-") else "") if "inf" in text else None
    if syntax.qualified(node).lower().endswith(".inf"):
        return ""
    if not dotted(node) or not isinstance(getattr(node, "ctx", None), ast.Load):
        return None
    values = [value for value in index_of(syntax.file).values_of(dotted(node)) if not dotted(value)]
    is_constant = len(values) == 1 and node not in ast.walk(values[0])
    return _sign(syntax, values[0]) if is_constant else None
