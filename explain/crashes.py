"""Finds, in the source, the lines behind a crash in a step that was not traced.

In eager code, a post-mortem has named the tensors that were involved, such as `self.hidden`, and this looks for the
statements that store and use them. In compiled code, it searches the traceback's functions for a `jvp` or a step.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..analysis import wording
from ..analysis.findings import Finding, Holder
from ..analysis.slicing import GROWING
from ..analysis.syntax import Function, Loop, Syntax, called_name, calls_in, dotted, last_name, syntax_of, words_in
from ..codemods.candidate import Project
from ..faults.compiled.rule import COMPILED_JVP, COMPILED_STEP
from ..faults.diagnosis import holder_of, span_of
from ..faults.stale_graph.rule import SPENT, STALE
from ..probe.protocol import Failure, Incident, PostMortem
from ..probe.vocabulary import Fact, Kind, Role
from ..source.text import Sources, Span
from .statements import Statement, statements_of

MOST_STATES = 3
# Nothing shows whether a step trains through its own new state. Most do.
OF_STATE: dict[Fact, Any] = {"carried": True, "has_trained": True}
SUBSCRIPT = re.compile(r"\[[^]]*\]")

COMPILERS = ("compile", "aot_function", "aot_module")


def carried_state(post_mortem: PostMortem, failure: Failure, sources: Sources) -> list[Finding]:
    """One finding for each variable or attribute that hands a graph from step to step."""
    if failure["kind"] != SPENT and not post_mortem["stepped"]:
        return []
    statements = statements_of(sources)
    renewed = [holder_of(*holder) for holder in post_mortem["renewed"]]
    # A caller's variable still has the old value, until the call that trains returns the new one.
    old = [holder_of(*holder) for holder in post_mortem["old"] if len(_names(holder[1])) == 1]
    holders = (*renewed, *old)

    found: dict[tuple[Span, Span], Finding | None] = {}
    for holder in holders:
        for store, use in _handovers(holder, statements, Project(sources)):
            stacks: dict[Role, tuple[Span, ...]] = {"made": (store,), "used": (use,)}
            found[store, use] = _finding(SPENT, stacks, holders, OF_STATE, post_mortem, failure, sources)
    return [finding for finding in found.values() if finding][:MOST_STATES]


def old_value(post_mortem: PostMortem, failure: Failure, sources: Sources) -> list[Finding]:
    """A value that was computed once, and that an earlier backward has spent or a step has outdated."""
    if failure["kind"] != SPENT and not post_mortem["stepped"]:
        return []
    kind = SPENT if failure["kind"] == SPENT else STALE
    statements = statements_of(sources)
    for holder in (holder_of(*holder) for holder in post_mortem["old"]):
        name = _names(holder.expression)[-1]
        in_reach = _in_reach(holder, statements, Project(sources))
        if len(_names(holder.expression)) > 1:
            classes = post_mortem["classes"][holder.expression]
            in_reach = [each for each in in_reach if name in each.attributes and not _is_for_others(each, classes)]
        stores = [each for each in in_reach if name in each.binds]
        uses = [use for each in in_reach if each not in stores for use in _uses(each, name)]
        if stores and uses:
            stacks: dict[Role, tuple[Span, ...]] = {
                "made": (_stored(_last_before(stores, holder.span)),),
                "used": (_last_before_or_at(uses, holder.span),),
            }
            found = _finding(kind, stacks, (holder,), {}, post_mortem, failure, sources)
            return [found] if found else []
    if kind == SPENT:
        return []
    found = _finding(kind, {"used": tuple(map(span_of, failure["stack"]))}, (), {}, post_mortem, failure, sources)
    return [found] if found else []


def with_tensor_named(finding: Finding, post_mortem: PostMortem, sources: Sources) -> Finding:
    """Says which of the program's tensors was overwritten, and what writes to it."""
    expressions = list(dict.fromkeys(expression for _, expression, _ in post_mortem["overwritten"]))
    if not expressions or post_mortem["stepped"]:
        return finding
    names = {_names(expression)[-1] for expression in expressions}
    writes = [each for each in statements_of(sources) if each.writes & names and each.function != "__init__"]
    notes = [f"the overwritten tensor shares its memory with `{expressions[0]}`"]
    for write in writes[:MOST_STATES]:
        quoted = wording.quote(write.syntax.span(write.node), sources)
        notes.append(f"a guess: {write.syntax.file.place(write.line)} {quoted} writes to a tensor of that name")
    return replace(finding, notes=(*finding.notes, *notes))


def _finding(
    kind: Kind,
    stacks: dict[Role, tuple[Span, ...]],
    holders: tuple[Holder, ...],
    facts: dict[Fact, Any],
    post_mortem: PostMortem,
    failure: Failure,
    sources: Sources,
) -> Finding | None:
    cause: Role = "spent" if kind == SPENT else "stepped"
    earlier = post_mortem["spent"] if kind == SPENT else post_mortem["stepped"]
    stacks = {**stacks, cause: tuple(map(span_of, earlier)), "read": tuple(map(span_of, failure["stack"]))}
    return wording.finding(kind, sources, stacks, holders=holders, facts=facts, step=failure["step"])


def _is_for_others(statement: Statement, classes: list[str]) -> bool:
    """Whether its `self` is of another class, which merely has an attribute of the same name."""
    around = [node.name for node in statement.enclosing if isinstance(node, ast.ClassDef)]
    return bool(around) and around[0] not in classes


def _names(expression: str) -> list[str]:
    """`net`, `cells` and `h`, for `net.cells[0].h`."""
    return SUBSCRIPT.sub("", expression).split(".")


def _in_reach(holder: Holder, statements: list[Statement], project: Project) -> list[Statement]:
    """The statements that can name the holder: all for an attribute, and those of its own scope for a variable."""
    if len(_names(holder.expression)) > 1:
        return statements
    for syntax, node in project.find([holder.span]):
        scopes = (syntax.scope(node), syntax.tree)
        return [each for each in statements if each.scope in scopes]
    return []


def _handovers(holder: Holder, statements: list[Statement], project: Project) -> Iterator[tuple[Span, Span]]:
    """Where one step stores the holder's value, and where the next one uses it. There is at most one."""
    variable, *attributes = _names(holder.expression)
    # The innermost part that a step assigns: `h` of a module's `net.h`, but `state` of a dataclass's `state.h`.
    for attribute in reversed(attributes):
        recurring = [each for each in statements if each.loops or each.function not in ("", "__init__")]
        stores = [each for each in recurring if attribute in each.binds & each.attributes]
        stores = [each for each in stores if not _is_reset(each) and not _is_growth(each)]
        if stores:
            nearest_first = sorted(recurring, key=lambda each: each.scope is not stores[0].scope)
            uses = [use for each in nearest_first for use in _uses(each, attribute, is_attribute=True)]
            yield from ((_stored(stores[0]), use) for use in uses[:1])
            return

    for syntax, node in project.find([holder.span]):
        body = _loop_body(syntax, node, statements)
        stores = [each for each in body if variable in each.binds and not _is_growth(each)]
        # Unless the loop reads it before it sets it, each step starts afresh.
        before = body[: body.index(stores[0]) + 1] if stores else []
        uses = [use for each in before for use in _uses(each, variable)]
        yield from ((_stored(stores[-1]), use) for use in uses[:1])


def _loop_body(syntax: Syntax, node: ast.AST, statements: list[Statement]) -> list[Statement]:
    """The statements of the innermost loop around a node, in the order of the source."""
    loop = next((each for each in syntax.ancestors(node) if isinstance(each, Loop)), None)
    return sorted((each for each in statements if loop in each.loops), key=lambda each: each.line)


def _is_reset(statement: Statement) -> bool:
    return isinstance(getattr(statement.node, "value", None), ast.Constant)


def _is_growth(statement: Statement) -> bool:
    """Whether it is like `history.append(h)`.

    That is no carried state: with `h` detached, the list would still grow.
    """
    return isinstance(statement.node, ast.Expr) and not statement.calls.isdisjoint(GROWING)


def _uses(statement: Statement, name: str, is_attribute: bool = False) -> list[Span]:
    """The reads of a name, except those that only ask whether it is None. `total += x` reads `total` too."""
    uses = []
    for part in statement.parts:
        if not dotted(part) or last_name(part) != name or (is_attribute and isinstance(part, ast.Name)):
            continue
        parent = statement.syntax.parents[part]
        is_read = isinstance(getattr(part, "ctx", None), ast.Load) or isinstance(parent, ast.AugAssign)
        is_target = isinstance(getattr(parent, "ctx", None), ast.Store)
        if is_read and not is_target and not isinstance(parent, ast.Compare):
            uses.append(statement.syntax.span(part))
    return uses


def _stored(statement: Statement) -> Span:
    return statement.syntax.span(getattr(statement.node, "value", None) or statement.node)


def _last_before(statements: list[Statement], span: Span) -> Statement:
    """The one that most likely ran last, on the way to `span`."""
    above = [each for each in statements if each.syntax.file.path == span.path and each.line < span.line]
    return max(above, key=lambda each: each.line, default=statements[-1])


def _last_before_or_at(uses: list[Span], span: Span) -> Span:
    above = [use for use in uses if use.path == span.path and use.line <= span.end_line]
    return max(above, key=lambda use: use.line, default=uses[-1])


def compiled_findings(incident: Incident, sources: Sources) -> list[Finding]:
    """Finds a `jvp`, `backward` or `step` in the compiled functions of the traceback, outermost first."""
    inside = list(Project(sources).find(map(span_of, incident["compiled_stack"])))
    functions = [(syntax, scope) for syntax, node in inside if isinstance(scope := syntax.scope(node), Function)]
    for syntax, function in reversed(functions):
        stacks: dict[Role, tuple[Span, ...]] = {"compiled": tuple(_compilations(function.name, sources))[:1]}
        calls = {called_name(call): syntax.span(call) for call in reversed(calls_in(function))}
        kind = COMPILED_STEP
        if "jvp" in calls:
            kind, stacks["jvp"] = COMPILED_JVP, (calls["jvp"],)
        elif calls.keys().isdisjoint(("backward", "step")):
            continue
        for role in ("backward", "step"):
            stacks[role] = (calls[role],) if kind == COMPILED_STEP and role in calls else ()
        facts: dict[Fact, Any] = {
            "compiler": _compiler(stacks["compiled"], sources),
            "definition": syntax.span(function),
        }
        found = wording.finding(kind, sources, {role: stack for role, stack in stacks.items() if stack}, facts=facts)
        return [found] if found else []
    return []


def _compilations(name: str, sources: Sources) -> Iterator[Span]:
    """The calls that compile a function of this name, and then any other."""
    found: list[tuple[bool, Span]] = []
    for syntax in map(syntax_of, sources.values()):
        for node in ast.walk(syntax.tree):
            if last_name(node) in COMPILERS and "torch" in syntax.qualified(node):
                parent = syntax.parents[node]
                use = parent if isinstance(parent, ast.Call) else node
                is_named = name in (*words_in(use), getattr(syntax.parents[use], "name", ""))
                found.append((not is_named, syntax.span(use)))
    return (span for _, span in sorted(found))


def _compiler(compiled: tuple[Span, ...], sources: Sources) -> str:
    text = "".join(syntax.text(node) for syntax, node in Project(sources).find(compiled))
    return next((name for name in ("aot_function", "aot_module", "fullgraph") if name in text), "compile")
