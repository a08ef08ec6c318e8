"""Stops an attribute or a memoised function from keeping a value that was derived from trained parameters."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Function, Syntax, dotted
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace
from ..editing.statements import indent_unit, insert_after, remove, remove_decorator, replace_statements, source_of

UNCACHE = "do not cache the value"


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if not finding.expressions("outdated"):
        return
    for syntax, node in project.find(finding.stack("made")):
        for decorator in getattr(syntax.scope(node), "decorator_list", []):
            name = syntax.qualified(getattr(decorator, "func", decorator))
            if name in ("functools.cache", "functools.lru_cache"):
                yield Candidate(UNCACHE, (remove_decorator(syntax, decorator),), 29, "recomputed")
            elif name == "functools.cached_property":
                yield Candidate(UNCACHE, (replace(syntax, decorator, "property"),), 29, "recomputed")
    for syntax, value, _ in project.expressions(finding.expressions("stores")):
        store = syntax.parents[value]
        if not isinstance(store, ast.Assign) or isinstance(store.targets[0], ast.Name | ast.Tuple):
            continue
        function = syntax.scope(store)
        if isinstance(function, Function) and function.name == "__init__":
            yield from _derive_on_use(syntax, function, store)
        else:
            yield from _skip_cache(syntax, store)


def _derive_on_use(syntax: Syntax, constructor: Function, store: ast.Assign) -> Iterator[Candidate]:
    target, owner = store.targets[0], syntax.scope(constructor)
    if not isinstance(target, ast.Attribute) or len(store.targets) > 1:
        return
    mentions = [node for node in ast.walk(syntax.tree) if isinstance(node, ast.Attribute) and node.attr == target.attr]
    uses = [node for node in mentions if node is not target]
    if any(not isinstance(use.ctx, ast.Load) and owner in syntax.ancestors(use) for use in uses):
        return
    title, value = "derive the value each time it is used", syntax.text(store.value)
    if len(uses) == 1 and dotted(uses[0]) == dotted(target) and owner in syntax.ancestors(uses[0]):
        yield Candidate(title, (remove(syntax, [store]), replace(syntax, uses[0], atom(value))), 33, "recomputed")
    getter = f"\n@property\ndef {target.attr}({dotted(target.value)}):\n{indent_unit(syntax)}return {value}"
    yield Candidate(title, (remove(syntax, [store]), insert_after(syntax, constructor, getter)), 34, "recomputed")


def _skip_cache(syntax: Syntax, store: ast.Assign) -> Iterator[Candidate]:
    """Caching only values without a graph would not do: an evaluation would fill the cache, and freeze training."""
    title, guard = UNCACHE, syntax.parents[store]
    is_guarded = isinstance(guard, ast.If) and store in guard.body and not guard.orelse
    if isinstance(store.value, ast.Name):
        whole: ast.stmt = guard if is_guarded and len(syntax.block(store)) == 1 else store  # pyright: ignore
        yield Candidate(title, (remove(syntax, [whole]),), 35, "recomputed")
    if isinstance(guard, ast.If) and is_guarded:
        yield Candidate(title, (replace_statements(syntax, [guard], source_of(syntax, guard.body)),), 36, "recomputed")
