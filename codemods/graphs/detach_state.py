"""Detaches, at the end of a step, the state that the next step takes over."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from ...analysis.findings import Finding, Holder
from ...analysis.syntax import Syntax, dotted
from ...faults.left_graph.rule import DEEPCOPY
from ...source.text import Span
from ..candidate import Candidate, Project
from ..editing.statements import NotApplicable, end_of_step, indent_unit, insert_after, insert_before, module_name

TITLE = "detach the state between steps"
MOST_LINES = 3


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    is_copied = finding.kind == DEEPCOPY
    if not (finding.facts.get("carried") or is_copied):
        return
    for span in finding.stack("used" if is_copied else "spent"):
        holders = [holder for holder in finding.holders if holder.span == span]
        for syntax, node in project.find([span]):
            statement = syntax.statement(node)
            for rank, text in _with_feeders(finding, span, _ways(finding, project, syntax, holders)):
                if is_copied or isinstance(statement, ast.Return):
                    edit = insert_before(syntax, statement, text)
                else:
                    edit = insert_after(syntax, end_of_step(syntax, statement), text)
                imports = module_name(syntax, "torch")[1] if "torch." in text else ()
                yield Candidate(TITLE, (*imports, edit), rank, "detached")


def _with_feeders(finding: Finding, span: Span, ways: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """No gradient shows that the state behind the stale value has to be detached too, but memory would."""
    feeders = [
        expression.replace("._orig_mod", "")
        for (path, line, *_), expression in finding.facts.get("feeders", ())
        if (path, line) == (str(span.path), span.line) and not expression.endswith("]")
    ]
    for rank, text in ways:
        lines = [f"{state} = {state}.detach()" for state in feeders if f"{state} = " not in text]
        if 0 < len(lines) <= MOST_LINES and " = " in text:
            yield rank, "\n".join([text, *lines])
        yield rank, text


def _ways(finding: Finding, project: Project, syntax: Syntax, holders: list[Holder]) -> Iterator[tuple[int, str]]:
    torch = module_name(syntax, "torch")[0]
    if finding.kind == DEEPCOPY:
        attributes = [holder.expression for holder in holders if "." in holder.expression]
        yield from ((25, f"{expression} = {expression}.detach()") for expression in attributes)
        return
    every: dict[str, str] = {}
    for _, read, site in project.expressions(finding.expressions("reads")):
        owners = owners_of(read, holders)
        if not owners:
            continue
        yield from ((11, call) for holder in owners.values() for call in holder.detaching_calls[:1])
        for guarded in (False, True):
            lines = {state: f"{state} = {detached(state, site.layout, torch, guarded)}" for state in owners}
            every = {**lines, **every}
            if len(lines) <= MOST_LINES:
                yield (10 if len(lines) == 1 else 28) + 20 * guarded, "\n".join(lines.values())
        yield from ((26, loop) for loop in _loops(syntax, list(owners), site.layout, torch))
    # One operation can make several pieces of state, as an LSTM cell does.
    if 1 < len(every) <= MOST_LINES:
        yield 19, "\n".join(reversed(every.values()))


def owners_of(read: ast.expr, holders: list[Holder]) -> dict[str, Holder]:
    """How the code around the backward names the variable or attribute that the next step reads."""
    if isinstance(read, ast.Name):
        pattern = rf"{re.escape(read.id)}(?=$|\[)"
    elif isinstance(read, ast.Attribute) and dotted(read):
        pattern = rf".+\.{re.escape(read.attr)}(?=$|\[)"
    else:
        return {}
    matches = ((re.match(pattern, holder.expression), holder) for holder in holders)
    # A compiled module passes attributes through, and a patch should not depend on its being compiled.
    return {match.group().replace("._orig_mod", ""): holder for match, holder in matches if match}


def _loops(syntax: Syntax, states: list[str], layout: Any, torch: str) -> Iterator[str]:
    """For state in each of a list of layers."""
    shapes = {tuple(re.split(r"\[\d+\]", state, maxsplit=1)) for state in states}
    if len(states) < 2 or len(shapes) != 1 or len(parts := shapes.pop()) != 2:
        return
    layer, unit = syntax.unused_name("layer"), indent_unit(syntax)
    line = f"{layer}{parts[1]} = {detached(layer + parts[1], layout, torch)}"
    yield f"for {layer} in {parts[0]}:\n{unit}{line}"
    if attribute := re.match(r"\.(\w+)", parts[1]):
        yield f'for {layer} in {parts[0]}:\n{unit}if hasattr({layer}, "{attribute.group(1)}"):\n{unit * 2}{line}'


def detached(expression: str, layout: Any, torch: str, guarded: bool = False, depth: int = 0) -> str:
    """Code for a value with every tensor in it detached. `guarded` allows for a value that is sometimes None."""
    if guarded:
        return f"None if {expression} is None else {detached(expression, layout, torch)}"
    if layout == "tensor":
        return f"{expression}.detach()"
    container, members = layout
    item = ("t", "u", "w")[depth] if "tensor" in members else ("part", "piece", "bit")[depth]
    nested = [member for member in members if member not in ("tensor", "other")]
    if not nested:
        value = (
            f"{item}.detach() if {torch}.is_tensor({item}) else {item}" if "other" in members else f"{item}.detach()"
        )
    elif len(nested) == len(members):
        value = detached(
            item, [nested[0][0], [inner for member in nested for inner in member[1]]], torch, depth=depth + 1
        )
    elif container in ("list", "tuple"):
        parts = [f"{expression}[{index}]" for index in range(len(members))]
        items = [
            p if m == "other" else detached(p, m, torch, depth=depth + 1) for p, m in zip(parts, members, strict=True)
        ]
        return f"[{', '.join(items)}]" if container == "list" else f"({', '.join(items)})"
    else:
        raise NotApplicable("the state mixes tensors and containers")
    return {
        "list": f"[{value} for {item} in {expression}]",
        "tuple": f"tuple({value} for {item} in {expression})",
        "dict": f"{{key: {value} for key, {item} in {expression}.items()}}",
        "deque": f"type({expression})(({value} for {item} in {expression}), {expression}.maxlen)",
        "subclass": f"type({expression})(*({value} for {item} in {expression}))",
    }[container]
