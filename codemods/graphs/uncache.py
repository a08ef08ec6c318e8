"""Stops an attribute or a memoised function from keeping a value derived from trained weights."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.index import index_of
from ...analysis.syntax import Function, Syntax, binds, dotted, uncalled
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace
from ..editing.statements import (
    indent_unit,
    insert_after,
    remove,
    remove_decorator,
    unwrap,
)

UNCACHE = "do not cache the value"
DERIVE = "derive the value each time it is used"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if not finding.expressions("outdated"):
        return
    for syntax, node in project.find(finding.stack("made")):
        yield from _unmemoised(syntax, syntax.scope(node))

    stores = [
        (syntax, syntax.parents[value]) for syntax, value, _ in project.expressions(finding.expressions("stores"))
    ]
    # The value may be wrapped before it is stored, as in `self.prior = Normal(0, self.rho.exp())`.
    stores += [(syntax, syntax.statement(node)) for syntax, node in project.find(finding.stack("made")[:1])]
    for syntax, store in dict.fromkeys(stores):
        if not isinstance(store, ast.Assign) or isinstance(store.targets[0], ast.Name | ast.Tuple):
            continue
        function = syntax.scope(store)
        if isinstance(function, Function) and function.name == "__init__":
            yield from _derive_on_use(syntax, function, store)
        else:
            yield from _skip_cache(syntax, store)


def _unmemoised(syntax: Syntax, function: ast.AST) -> Iterator[Candidate]:
    for decorator in getattr(function, "decorator_list", []):
        name = syntax.qualified(uncalled(decorator))
        if name in ("functools.cache", "functools.lru_cache"):
            yield Candidate(UNCACHE, (remove_decorator(syntax, decorator),), 29, "recomputed")
        elif name == "functools.cached_property":
            yield Candidate(UNCACHE, (replace(syntax, decorator, "property"),), 29, "recomputed")


def _derive_on_use(syntax: Syntax, constructor: Function, store: ast.Assign) -> Iterator[Candidate]:
    """Moves an attribute's value from the constructor to its only use, or into a property."""
    target = store.targets[0]
    if not isinstance(target, ast.Attribute) or len(store.targets) > 1:
        return
    owner = syntax.scope(constructor)
    uses = [use for use in index_of(syntax.file).attributes[target.attr] if use is not target]
    own_uses = [use for use in uses if syntax.is_within(use, owner)]
    if any(map(binds, own_uses)):
        return

    value = syntax.text(store.value)
    removal = remove(syntax, [store])
    if len(uses) == 1 and own_uses and dotted(uses[0]) == dotted(target):
        inlined = replace(syntax, uses[0], atom(value))
        yield Candidate(DERIVE, (removal, inlined), 33, "recomputed")

    header = f"def {target.attr}({dotted(target.value)}):"
    getter = f"\n@property\n{header}\n{indent_unit(syntax)}return {value}"
    yield Candidate(DERIVE, (removal, insert_after(syntax, constructor, getter)), 34, "recomputed")


def _skip_cache(syntax: Syntax, store: ast.Assign) -> Iterator[Candidate]:
    """Drops the store, or else the `if` that lets it run only once.

    Caching only values without a graph would not do:
    an evaluation would fill the cache, and freeze training.
    """
    guard = _guard_of(syntax, store)
    if isinstance(store.value, ast.Name):
        removed = guard if guard and len(guard.body) == 1 else store
        yield Candidate(UNCACHE, (remove(syntax, [removed]),), 35, "recomputed")
    if guard:
        yield Candidate(UNCACHE, (unwrap(syntax, guard),), 36, "recomputed")


def _guard_of(syntax: Syntax, store: ast.Assign) -> ast.If | None:
    parent = syntax.parents[store]
    if isinstance(parent, ast.If) and not parent.orelse:
        return parent
    return None
