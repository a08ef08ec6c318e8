"""Adds weights to an optimizer: to its arguments, or as a further group."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.index import index_of
from ...analysis.slicing import feeding
from ...analysis.syntax import Syntax, argument, called_name, dotted, keyword, nodes_in, statements_in
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, end_of, insert_at, replace
from ..editing.order import statements_at
from ..editing.statements import insert_after

TITLE = "give the weights to the optimizer"
ONE_PASS = ("parameters", "named_parameters", "filter", "chain", "map")


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    items: list[str] = finding.facts.get("names", [])
    for syntax, call in project.calls(finding.stack("built")[:1], ""):
        given = argument(call, 0, "params")
        if given is None:
            continue
        yield from _listing_generators(syntax, call)
        if items:
            yield Candidate(TITLE, (_extended(syntax, given, items, *finding.facts["positions"]),), 20)
            whole = items[0].removeprefix("*") if len(items) == 1 and items[0][0] == "*" else f"[{', '.join(items)}]"
            yield Candidate("give the optimizer these weights instead", (replace(syntax, given, whole),), 22)
        yield from _as_group(finding, project, syntax.statement(call))


def _listing_generators(syntax: Syntax, call: ast.Call) -> Iterator[Candidate]:
    """Wraps the `net.parameters()` of `params = net.parameters()` in a list, since a loop may have used it up."""
    earlier = [each for each in statements_in(syntax.scope(call)) if each.lineno < call.lineno]
    for statement in reversed(feeding(earlier, call)):
        if not isinstance(statement, ast.Assign):
            continue
        value = statement.value
        text = syntax.text(value)
        if isinstance(value, ast.GeneratorExp):
            yield Candidate("keep the weights in a list", (replace(syntax, value, f"[{text[1:-1]}]"),), 15)
        elif called_name(value) in ONE_PASS:
            yield Candidate("keep the weights in a list", (replace(syntax, value, f"list({text})"),), 15)


def _extended(syntax: Syntax, given: ast.expr, items: list[str], group: int, groups: int) -> Edit:
    members = getattr(given, "elts", [])
    if group < len(members) and (weights := _weights_of_group(members[group])):
        return _extended(syntax, weights, items, 0, 1)
    added = ", ".join(items)
    definition = index_of(syntax.file).values_of(dotted(given), syntax.scope(given))[:1] or [given]
    if groups > 1 or any(map(_weights_of_group, nodes_in(definition))):
        added = f'{{"params": [{added}]}}'
    if isinstance(given, ast.List) and members:
        return insert_at(syntax, end_of(syntax, members[-1]), f", {added}")
    return replace(syntax, given, f"[*{atom(syntax.text(given))}, {added}]")


def _weights_of_group(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Call) and called_name(node) == "dict":
        return keyword(node, "params")
    if not isinstance(node, ast.Dict):
        return None
    # Of two entries with one key, the last counts.
    entries = reversed(list(zip(node.keys, node.values, strict=True)))
    return next((value for key, value in entries if getattr(key, "value", None) == "params"), None)


def _as_group(finding: Finding, project: Project, building: ast.stmt) -> Iterator[Candidate]:
    """Calls `add_param_group` for a layer that is added during training, so that the optimizer keeps its state."""
    optimizer = dotted(building.targets[0]) if isinstance(building, ast.Assign) else ""
    for syntax, statement in statements_at(project, finding.stack("assigned")[:1]):
        if not optimizer or not isinstance(statement, ast.Assign):
            continue
        member = syntax.text(statement.targets[0])
        weights = f"[{member}]" if called_name(statement.value) == "Parameter" else f"{member}.parameters()"
        edit = insert_after(syntax, statement, f'{optimizer}.add_param_group({{"params": {weights}}})')
        yield Candidate(TITLE, (edit,), 18)
