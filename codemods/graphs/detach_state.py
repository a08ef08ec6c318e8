"""Detaches, at the end of a step, the state that the next step takes over."""

import ast
import re
from collections.abc import Container, Iterator
from typing import Any

from ...analysis.findings import Finding, Holder
from ...analysis.resets import owners_of, uncompiled
from ...analysis.syntax import Syntax, dotted, names_bound, walk_scope
from ...faults.left_graph.rule import DEEPCOPY
from ...source.text import Span
from ..candidate import Candidate, Project
from ..editing.detaching import detached, detached_unless_none
from ..editing.order import calls_of_one_step
from ..editing.statements import end_of_step, headed, insert_after, insert_before, module_name

TITLE = "detach the state between steps"
MOST_LINES = 3
GUARD_PENALTY = 20  # added to the rank of lines that allow for a state of None

RankedCode = tuple[int, str]


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    is_copied = finding.kind == DEEPCOPY
    if not (finding.facts.get("carried") or is_copied):
        return
    yield from _after_yields(finding, project)
    for span in finding.stack("used") if is_copied else calls_of_one_step(finding, project, "spent", "made"):
        holders = [holder for holder in finding.holders if holder.span == span]
        for syntax, node in project.find([span]):
            statement = syntax.statement(node)
            ways = _ways(finding, project, syntax, holders)
            for rank, text in _with_feeders(_feeders_at(finding, span), ways):
                if is_copied or isinstance(statement, ast.Return):
                    edit = insert_before(syntax, statement, text)
                else:
                    edit = insert_after(syntax, end_of_step(syntax, statement), text)
                imports = module_name(syntax, "torch")[1] if "torch." in text else ()
                yield Candidate(TITLE, (*imports, edit), rank, "detached")


def _after_yields(finding: Finding, project: Project) -> Iterator[Candidate]:
    """For state in a generator, which the code around the backward cannot name, detaches it after each `yield`."""
    reads = project.expressions(finding.expressions("reads"))
    variables: dict[tuple[Syntax, ast.AST], dict[str, Any]] = {}
    for syntax, read, site in reads:
        if isinstance(read, ast.Name):
            variables.setdefault((syntax, syntax.scope(read)), {}).setdefault(read.id, site.layout)

    for (syntax, scope), layouts in variables.items():
        pauses = [syntax.statement(node) for node in walk_scope(scope) if isinstance(node, ast.Yield)]
        states = [name for name in layouts if name not in _copies(scope, layouts)]
        if not pauses or not states:
            continue
        torch, imports = module_name(syntax, "torch")
        text = "\n".join(f"{name} = {detached(name, layouts[name], torch)}" for name in states)
        edits = [insert_after(syntax, pause, text) for pause in pauses]
        if f"{torch}." in text:
            edits += imports
        yield Candidate(TITLE, tuple(edits), 12, "detached")


def _copies(scope: ast.AST, variables: Container[str]) -> set[str]:
    """The names that get their values from these variables, as in `h, c = state`."""
    copies = set()
    for node in walk_scope(scope):
        if isinstance(node, ast.Assign) and dotted(node.value) in variables:
            copies.update(names_bound(node))
    return copies


def _feeders_at(finding: Finding, span: Span) -> list[str]:
    """The state behind the stale value that is computed from its own past."""
    feeders = []
    for (path, line, *_), expression in finding.facts.get("feeders", ()):
        if path == str(span.path) and line == span.line and not expression.endswith("]"):
            feeders.append(uncompiled(expression))
    return feeders


def _with_feeders(feeders: list[str], ways: Iterator[RankedCode]) -> Iterator[RankedCode]:
    """Each way, first with the feeders detached too. Their graphs change no gradient, but would grow for ever."""
    for rank, text in ways:
        lines = [f"{state} = {state}.detach()" for state in feeders if f"{state} = " not in text]
        if 0 < len(lines) <= MOST_LINES and " = " in text:
            yield rank, "\n".join([text, *lines])
        yield rank, text


def _ways(finding: Finding, project: Project, syntax: Syntax, holders: list[Holder]) -> Iterator[RankedCode]:
    torch, _ = module_name(syntax, "torch")
    if finding.kind == DEEPCOPY:
        for holder in holders:
            if "." in holder.expression:
                yield 25, f"{holder.expression} = {holder.expression}.detach()"
        return

    all_lines: dict[str, str] = {}
    for _, read, site in project.expressions(finding.expressions("reads")):
        owners = owners_of(read, holders)
        if not owners:
            continue
        for holder in owners.values():
            if holder.detaching_calls:
                yield 11, holder.detaching_calls[0]

        rank = 10 if len(owners) == 1 else 28
        for detach, penalty in ((detached, 0), (detached_unless_none, GUARD_PENALTY)):
            lines = {state: f"{state} = {detach(state, site.layout, torch)}" for state in owners}
            all_lines = {**lines, **all_lines}  # A state keeps the first line that it got.
            if len(lines) <= MOST_LINES:
                yield rank + penalty, "\n".join(lines.values())

        for loop in _loops(syntax, list(owners), site.layout, torch):
            yield 26, loop

    # One operation can make several pieces of state, as an LSTM cell does.
    if 1 < len(all_lines) <= MOST_LINES:
        yield 19, "\n".join(reversed(all_lines.values()))


def _loops(syntax: Syntax, states: list[str], layout: Any, torch: str) -> Iterator[str]:
    """For state in each of a list of layers, such as `net.cells[0].h` and `net.cells[1].h`."""
    around_index = {tuple(re.split(r"\[\d+\]", state, maxsplit=1)) for state in states}
    if len(states) < 2 or len(around_index) != 1:
        return
    parts = around_index.pop()
    if len(parts) != 2:
        return
    layers, suffix = parts

    layer = syntax.unused_name("layer", "cell", "each_layer")
    header = f"for {layer} in {layers}:"
    line = f"{layer}{suffix} = {detached(layer + suffix, layout, torch)}"
    yield headed(syntax, header, line)
    if attribute := re.match(r"\.(\w+)", suffix):
        guard = f'if hasattr({layer}, "{attribute[1]}"):'
        yield headed(syntax, header, headed(syntax, guard, line))
