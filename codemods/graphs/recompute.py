"""Computes an outdated value again, just before it is used."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, names_bound
from ...source.text import Span
from ..candidate import Candidate, Project
from ..editing.statements import TRAINING_CALLS, insert_before, nodes_in, preceding, remove, source_of_each

TITLE = "recompute the value at the current weights"
COMPUTING = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.For | ast.If | ast.With | ast.Expr


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    spans = [site.span for site in finding.expressions("outdated")]
    for syntax, use in project.find(finding.stack("used")):
        user = syntax.statement(use)
        repeated = _to_repeat(syntax, user, spans)
        if not repeated:
            continue
        insertion = insert_before(syntax, user, source_of_each(syntax, repeated))
        removals = [remove(syntax, [statement]) for statement in _movable(syntax, repeated, user)]
        yield Candidate(TITLE, (*removals, insertion), 30, "recomputed")
        yield Candidate(TITLE, (insertion,), 32, "recomputed")


def _to_repeat(syntax: Syntax, user: ast.stmt, outdated_spans: list[Span]) -> list[ast.stmt]:
    earlier = _repeatable_before(syntax, user)
    outdated = []
    for statement in earlier:
        if any(map(syntax.span(statement).contains, outdated_spans)):
            outdated.append(statement)

    if needed := _needed(earlier, outdated, user):
        return needed
    # A user that reads none of them by name gets them through a function.
    return [statement for statement in outdated if not isinstance(statement, ast.Expr)]


def _repeatable_before(syntax: Syntax, user: ast.stmt) -> list[ast.stmt]:
    """The statements on the way to the user, in its function. A loop or a branch counts as one."""
    scope = syntax.scope(user)
    earlier: list[ast.stmt] = []
    for node in (user, *syntax.ancestors(user)):
        if node is scope:
            break
        if isinstance(node, ast.stmt):
            earlier = preceding(syntax, node) + earlier
    return list(filter(_is_repeatable, earlier))


def _is_repeatable(statement: ast.stmt) -> bool:
    called_names = map(called_name, ast.walk(statement))
    return isinstance(statement, COMPUTING) and TRAINING_CALLS.isdisjoint(called_names)


def _mentions(root: ast.AST, context: type[ast.expr_context]) -> set[str]:
    """The variables and attributes that are loaded, or that are stored."""
    found = set()
    for node in ast.walk(root):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, context):
            found.add(ast.unparse(node))
    return found


def _updated(statement: ast.stmt) -> set[str]:
    """What a statement adds to, which must therefore be started afresh with it."""
    found = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.AugAssign):
            found.add(ast.unparse(node.target))
        elif isinstance(node, ast.Assign):
            found |= _mentions(node, ast.Store) & _mentions(node.value, ast.Load)
        elif isinstance(node, ast.Subscript | ast.Attribute) and _adds_to_its_owner(node):
            found.add(ast.unparse(node.value))
    return found


def _adds_to_its_owner(node: ast.Subscript | ast.Attribute) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ("append", "extend")
    return isinstance(node.ctx, ast.Store)


def _needed(earlier: list[ast.stmt], outdated: list[ast.stmt], user: ast.stmt) -> list[ast.stmt]:
    """The outdated statements that the user needs, and the first values of what they add to."""
    wanted = _mentions(user, ast.Load)
    restarted: set[str] = set()
    needed = []
    for statement in reversed(earlier):
        stored = _mentions(statement, ast.Store)
        updated = _updated(statement)
        sought = wanted if statement in outdated else restarted
        if sought & (stored | updated):
            needed.insert(0, statement)
            wanted = (wanted - stored) | updated | _mentions(statement, ast.Load)
            restarted = (restarted - stored) | updated
    return needed


def _movable(syntax: Syntax, needed: list[ast.stmt], user: ast.stmt) -> list[ast.stmt]:
    """Those whose results are not read before the new place, or where it may not have run."""
    other_reads = set()
    for node in ast.walk(syntax.scope(user)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            other_reads.add(node)
    other_reads.difference_update(nodes_in([user, *syntax.following(user)]))

    movable = []
    for statement in reversed(needed):
        other_reads.difference_update(ast.walk(statement))
        results = _results(statement)
        are_variables = all(map(str.isidentifier, results))
        if not results or not are_variables:
            break
        if any(read.id in results for read in other_reads):
            break
        movable.append(statement)
    return movable


def _results(statement: ast.stmt) -> set[str]:
    """What a statement binds or adds to, but for a loop's own variables."""
    results = {*names_bound(statement), *_updated(statement)}
    if isinstance(statement, ast.For):
        results.difference_update(names_bound(statement.target))
    return results
