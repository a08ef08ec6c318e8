"""Builds DistributedDataParallel once the weights are frozen or unfrozen."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, names_read, nodes_in
from ..candidate import Candidate, Project
from ..editing.statements import insert_after, move_after

MOST_PLACES = 3


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, call in project.calls(finding.stack("wrapped")[:1], ""):
        wrapping = syntax.statement(call)
        if not isinstance(wrapping, ast.Assign) or wrapping.value is not call or not call.args:
            continue
        wrapper = syntax.text(wrapping.targets[0])
        options = [syntax.text(argument) for argument in (*call.args[1:], *call.keywords)]
        again = f"{wrapper} = {syntax.text(call.func)}({', '.join([f'{wrapper}.module', *options])})"
        following = syntax.following(wrapping)
        for switch in _switches(syntax, following)[-MOST_PLACES:]:
            between = following[: following.index(switch) + 1] if switch in following else None
            if between and wrapper not in names_read(*between):
                yield Candidate("wrap the model after that", move_after(syntax, wrapping, switch), 10)
            yield Candidate("wrap the model again", (insert_after(syntax, switch, again),), 25)


def _switches(syntax: Syntax, statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that freeze or unfreeze weights, each with the loop over those weights."""
    found = []
    for node in nodes_in(statements):
        is_set = isinstance(node, ast.Attribute) and node.attr == "requires_grad" and isinstance(node.ctx, ast.Store)
        name = called_name(node)
        if is_set or name == "requires_grad_" or "freeze" in name:
            around = syntax.enclosing(node)
            loops = [each for each in around if isinstance(each, ast.For) and "parameters" in syntax.text(each.iter)]
            found.append(loops[-1] if loops else around[0])
    return list(dict.fromkeys(found))
