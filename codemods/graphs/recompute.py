"""Computes an outdated value again, just before it is used."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, names_bound
from ..candidate import Candidate, Project
from ..editing.statements import TRAINING_CALLS, insert_before, remove, source_of

TITLE = "recompute the value at the current weights"
COMPUTING = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.For | ast.If | ast.With | ast.Expr


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    spans = [site.span for site in finding.expressions("outdated")]
    for syntax, use in project.find(finding.stack("used")):
        user = syntax.statement(use)
        earlier = _repeatable_before(syntax, user)
        outdated = [statement for statement in earlier if any(map(syntax.span(statement).contains, spans))]
        # A user that reads none of them by name gets them through a function.
        if needed := _needed(earlier, outdated, user) or [s for s in outdated if not isinstance(s, ast.Expr)]:
            insertion = insert_before(syntax, user, "".join(source_of(syntax, [statement]) for statement in needed))
            removals = [remove(syntax, [statement]) for statement in _movable(syntax, needed, user)]
            yield Candidate(TITLE, (*removals, insertion), 30, "recomputed")
            yield Candidate(TITLE, (insertion,), 32, "recomputed")


def _repeatable_before(syntax: Syntax, user: ast.stmt) -> list[ast.stmt]:
    """The statements that run on the way to the user, in its function. A loop or a branch counts as one."""
    found: list[ast.stmt] = []
    for node in (user, *syntax.ancestors(user)):
        if node is syntax.scope(user):
            break
        if isinstance(node, ast.stmt):
            block = syntax.block(node)
            found[:0] = [statement for statement in block[: block.index(node)] if isinstance(statement, COMPUTING)]
    return [statement for statement in found if TRAINING_CALLS.isdisjoint(map(called_name, ast.walk(statement)))]


def _mentions(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    found = (n for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute) and isinstance(n.ctx, context))
    return {ast.unparse(n) for n in found}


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
    return node.attr in ("append", "extend") if isinstance(node, ast.Attribute) else isinstance(node.ctx, ast.Store)


def _needed(earlier: list[ast.stmt], outdated: list[ast.stmt], user: ast.stmt) -> list[ast.stmt]:
    """The outdated statements that the user depends on, and the first values of what those add to."""
    wanted, restarted, needed = _mentions(user, ast.Load), set(), []
    for statement in reversed(earlier):
        stored, updated = _mentions(statement, ast.Store), _updated(statement)
        if (stored | updated) & (wanted if statement in outdated else restarted):
            needed.insert(0, statement)
            wanted = wanted - stored | updated | _mentions(statement, ast.Load)
            restarted = restarted - stored | updated
    return needed


def _movable(syntax: Syntax, needed: list[ast.stmt], user: ast.stmt) -> list[ast.stmt]:
    """Those whose results nothing reads before the new place, or where the new place may not have run."""
    block, movable = syntax.block(user), []
    covered = {node for statement in block[block.index(user) :] for node in ast.walk(statement)}
    reads = [n for n in ast.walk(syntax.scope(user)) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    for statement in reversed(needed):
        covered |= set(ast.walk(statement))
        own = names_bound(statement.target) if isinstance(statement, ast.For) else []
        names = {*names_bound(statement), *_updated(statement)} - set(own)
        if not names or not all(map(str.isidentifier, names)) or any(r.id in names for r in set(reads) - covered):
            break
        movable.append(statement)
    return movable
