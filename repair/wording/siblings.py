"""Names the code that may have the fault which a patch has cured beside it: branches that did not run, and twins.

No run shows that they are faulty or that a patch would be right there, so they only get a note.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise

from ...analysis.findings import Finding
from ...analysis.syntax import Function, ScopeNode, Syntax, called_name, names_read, statements_in, syntax_of
from ...analysis.wording import quote
from ...codemods.editing.operands import application
from ...codemods.editing.statements import is_training_call
from ...faults.registry import SYMPTOMS
from ...source.diffs import Hunk, span_before
from ...source.text import Sources, Span
from ...verification.readings.references import Reference
from ..report import Result
from .causes import causes, neighbour_of
from .likeness import Arm, likeness

MOST_NOTES = 5
JUMPS = ast.Return | ast.Continue | ast.Break
BRANCHES = ast.If | ast.Match

HasRun = Callable[[ast.AST], bool]


def sibling_notes(result: Result, reference: Reference) -> list[str]:
    before, _ = result.patch
    notes: dict[Span, str] = {}
    for cause in causes(result):
        for change in cause.changes:
            # Findings have their places in the file as it was before any program's patch.
            if reference.sources[change.path] != before[change.path]:
                continue
            syntax = syntax_of(before[change.path])
            has_run = partial(_has_run, syntax, before, reference)
            for node, what in _siblings(cause.findings, change, syntax, result, has_run):
                span = syntax.span(node)
                place = syntax.file.place(span.line)
                notes.setdefault(span, f"{place} did not run, and {what}: {quote(span, before)}")
            for other, node in _twin_functions(change, syntax, before):
                span = other.span(node)
                place = other.file.place(span.line)
                if not _has_run(other, before, reference, node):
                    notes.setdefault(span, f"{place} did not run, and has the same statement: {quote(span, before)}")
            for node in _twins(cause.findings, syntax, result):
                span = syntax.span(node)
                place = syntax.file.place(span.line)
                notes.setdefault(span, f"{place} does the same to other values: {quote(span, before)}")
    named = [notes[span] for span in sorted(notes)[:MOST_NOTES]]
    return [f"note: {note}. It is not patched, and may have the same fault" for note in named]


def _twin_functions(change: Hunk, syntax: Syntax, sources: Sources) -> Iterator[tuple[Syntax, ast.stmt]]:
    """The patched statement in other functions of its name, as in the `forward` of a class that was copied."""
    line = change.old.start
    patched = syntax.node_at(Span(change.path, line, -1, line, -1)) if change.old else None
    function = patched and syntax.scope(patched)
    if not isinstance(patched, ast.stmt) or not isinstance(function, Function):
        return
    # Any two loops have the same `optimizer.step()`.
    if is_training_call(patched):
        return
    first_line = syntax.text(patched).splitlines()[0]
    # This file first, since only a few are named.
    files = sorted(sources.values(), key=lambda file: file.path != change.path)
    twins = (
        (other, statement)
        for other in (syntax_of(file) for file in files if first_line in file.text)
        for statement in statements_in(other.tree)
        if type(statement) is type(patched) and ast.dump(statement) == ast.dump(patched)
    )
    for other, statement in islice(twins, MOST_NOTES):
        scope = other.scope(statement)
        if isinstance(scope, Function) and scope is not function and scope.name == function.name:
            yield other, statement


def _twins(findings: Sequence[Finding], syntax: Syntax, result: Result) -> Iterator[ast.AST]:
    """As `p.pow(0.5)` in the statement whose `(1 - p).pow(0.5)` has failed."""
    faulty = [each.span for each in result.findings]
    for finding in findings:
        node = syntax.node_at(finding.span) if finding.span.path == syntax.file.path else None
        if not isinstance(node, ast.expr) or not SYMPTOMS[finding.kind].depends_on_values:
            continue
        form = _form(syntax, node)
        others = (each for each in ast.walk(syntax.statement(node)) if form and isinstance(each, ast.expr))
        yield from (each for each in others if _form(syntax, each) == form and syntax.span(each) not in faulty)


def _form(syntax: Syntax, node: ast.expr) -> tuple[str, ...] | None:
    """An operation without its first operand. None unless the others are constants."""
    applied = application(syntax, node)
    if applied is None or not all(isinstance(each, ast.Constant) for each in applied.operands[1:]):
        return None
    return applied.name, *applied.others(syntax)


def _siblings(
    findings: Sequence[Finding], change: Hunk, syntax: Syntax, result: Result, has_run: HasRun
) -> Iterator[tuple[ast.AST, str]]:
    """A patch outside the branches serves them all, so the search starts from the patch."""
    before, after = result.patch
    line = change.old.start if change.old else neighbour_of(change, before, after)
    patched = syntax.node_at(Span(change.path, line, -1, line, -1))
    if not isinstance(patched, ast.stmt):
        return
    added = "".join(after[change.path].lines[number - 1] for number in change.new)

    for finding in findings:
        find = likeness(finding, syntax, patched, added, is_replaced=bool(change.old))
        for arm in _idle_arms(finding, syntax, patched, has_run):
            yield from list(find(arm))[:1]


def _idle_arms(finding: Finding, syntax: Syntax, patched: ast.stmt, has_run: HasRun) -> Iterator[Arm]:
    """The code that did not run, and would have in place of the patched statement."""
    for node in ast.walk(patched):
        if isinstance(node, ast.IfExp) and has_run(patched):
            yield from ([arm] for arm in (node.body, node.orelse) if not has_run(arm))

    for block in _other_blocks(syntax, patched):
        yield from _idle_blocks(block, has_run)
    # The branch may lie in a caller, and lead to another function.
    for caller in _callers(finding, syntax, patched):
        for block in _other_blocks(syntax, caller):
            for idle in _idle_blocks(block, has_run):
                yield from _idle_callees(idle, syntax, has_run)


def _other_blocks(syntax: Syntax, statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """The alternatives to each branch around a statement."""
    inner: ast.AST = statement
    for outer in syntax.ancestors(statement):
        if isinstance(outer, ScopeNode):
            # After `if ...: return`, the rest of a function is a branch too.
            yield from _early_exits(syntax, inner)
            return
        if isinstance(outer, BRANCHES):
            own = inner.body if isinstance(inner, ast.match_case) else syntax.block(syntax.statement(inner))
            yield from (block for block in _blocks(outer) if block is not own)
            yield from _adjacent_branches(syntax, outer)
            if isinstance(own[-1], JUMPS):
                yield syntax.following(outer)
        yield from _early_exits(syntax, inner)
        inner = outer


def _adjacent_branches(syntax: Syntax, branch: ast.stmt) -> Iterator[list[ast.stmt]]:
    """Those of `if mode == "a": ...` and `if mode == "b": ...`, which test the same names."""
    tested = set(names_read(branch.test)) if isinstance(branch, ast.If) else set()
    for other in syntax.block(branch):
        if other is not branch and isinstance(other, ast.If) and tested & set(names_read(other.test)):
            yield from _blocks(other)


def _early_exits(syntax: Syntax, statement: ast.AST) -> Iterator[list[ast.stmt]]:
    if not isinstance(statement, ast.stmt):
        return
    block = syntax.block(statement)
    for earlier in block[: block.index(statement)]:
        if isinstance(earlier, BRANCHES):
            yield from (arm for arm in _blocks(earlier) if isinstance(arm[-1], JUMPS))


def _blocks(branch: ast.If | ast.Match) -> list[list[ast.stmt]]:
    if isinstance(branch, ast.Match):
        return [case.body for case in branch.cases]
    return [block for block in (branch.body, branch.orelse) if block]


def _idle_blocks(block: list[ast.stmt], has_run: HasRun) -> Iterator[list[ast.stmt]]:
    """An `elif` is a block of one branch, and each of its arms counts by itself."""
    is_chain = len(block) == 1 and isinstance(block[0], BRANCHES)
    if not is_chain and not any(map(has_run, block)):
        yield block
        return
    for statement in block:
        if isinstance(statement, BRANCHES):
            for arm in _blocks(statement):
                yield from _idle_blocks(arm, has_run)


def _callers(finding: Finding, syntax: Syntax, patched: ast.stmt) -> Iterator[ast.stmt]:
    scope = syntax.scope(patched)
    if not isinstance(scope, Function):
        return
    for stack in finding.stacks.values():
        for inner, outer in pairwise(stack):
            is_its_call = syntax.span(scope).contains(inner) and outer.path == inner.path
            if is_its_call and (call := syntax.node_at(outer)):
                yield syntax.statement(call)


def _idle_callees(block: list[ast.stmt], syntax: Syntax, has_run: HasRun) -> Iterator[Arm]:
    called = {called_name(node) for statement in block for node in ast.walk(statement)}
    for function in statements_in(syntax.tree):
        if isinstance(function, Function) and function.name in called and not any(map(has_run, function.body)):
            yield function.body


def _has_run(syntax: Syntax, before: Sources, reference: Reference, node: ast.AST) -> bool:
    # A reference may be a rewritten program, in which the lines have moved.
    span = span_before(syntax.span(node), reference.sources, before)
    run = reference.completed().run
    if span.column < 0:
        return span.line in run.ran(span.path)
    return (str(span.path), span.line, span.column, span.end_line, span.end_column) in run.places
