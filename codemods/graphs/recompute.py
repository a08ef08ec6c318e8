"""Computes an outdated value again, just before it is used.

    value = critic(state)
    critic_opt.step()
    value = critic(state)  # added
    loss = -value.mean()

If nothing else reads the first value, its statement is moved instead.
"""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.slicing import backward_slice, flow_of
from ...analysis.syntax import (
    Function,
    Syntax,
    called_name,
    dotted,
    names_bound,
    names_read,
    nodes_in,
    parameters_of,
    walk_scope,
)
from ...source.text import Edit, Span
from ..candidate import Candidate, Project
from ..editing.expressions import replace
from ..editing.order import calls_of_one_step
from ..editing.statements import TRAINING_CALLS, insert_before, remove, source_of_each
from .share_graph import keeping

TITLE = "recompute the value at the current weights"
DRAWING_CALLS = {"rand", "randn", "rand_like", "randn_like", "rsample"}
COMPUTING = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.For | ast.If | ast.With | ast.Expr


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    building = _building_calls(finding, project)
    spans = [span for span in finding.spans("outdated") if span not in building]
    if not spans:
        return
    if finding.facts.get("carried"):
        yield from _at_handover(finding, project)
    for syntax, use in project.find(calls_of_one_step(finding, project, "used", "stepped")):
        user = syntax.statement(use)
        repeated = _to_repeat(syntax, user, spans) if _spans_a_step(finding, syntax, user) else []
        if not repeated:
            yield from _from_other_method(finding, project, syntax, user)
            continue
        insertion = insert_before(syntax, user, source_of_each(syntax, repeated))
        edits = (*_keeping_the_rest(finding, project, syntax, repeated), insertion)
        # A block cannot be left empty.
        moved = [each for each in _movable(syntax, repeated, user) if len(syntax.block(each)) > 1]
        drawing = set(filter(_draws, repeated))
        if drawing.issubset(moved):
            removals = [remove(syntax, [statement]) for statement in moved]
            yield Candidate(TITLE, (*removals, *edits), 30, "recomputed")
        if not drawing:
            yield Candidate(TITLE, edits, 32, "recomputed")


def _building_calls(finding: Finding, project: Project) -> tuple[Span, ...]:
    """For a value that a constructor computes, the calls that lead there. To repeat one would build a new model."""
    made = finding.stack("made")
    for depth, span in enumerate(made, 1):
        if any(getattr(syntax.scope(node), "name", "") == "__init__" for syntax, node in project.find([span])):
            return made[depth:]
    return ()


def _spans_a_step(finding: Finding, syntax: Syntax, user: ast.stmt) -> bool:
    """Whether the step can come between two statements of the user's function. If not, each call computes afresh."""
    scope = syntax.scope(user)
    stepping = finding.stack("stepped") or finding.stack("spent")
    is_generator = any(isinstance(node, ast.Yield) for node in walk_scope(scope))
    if not stepping or not isinstance(scope, Function) or is_generator:
        return True
    return any(map(syntax.span(scope).contains, stepping))


def _draws(statement: ast.stmt) -> bool:
    """Whether it draws random numbers. Such a statement can only move: run twice, it would give another sample."""
    return not DRAWING_CALLS.isdisjoint(map(called_name, ast.walk(statement)))


def _keeping_the_rest(finding: Finding, project: Project, syntax: Syntax, repeated: list[ast.stmt]) -> tuple[Edit, ...]:
    """A trunk that no step has outdated is not computed again, so its graph has to be kept."""
    if not finding.facts.get("needs_freed") or finding.facts.get("carried"):
        return ()
    scope = syntax.scope(repeated[0])
    outdated = finding.spans("outdated")
    for _, node, site in project.expressions(finding.expressions("freed")):
        if node not in syntax.parents or syntax.scope(node) is not scope or site.span in outdated:
            continue
        if not any(syntax.span(statement).contains(site.span) for statement in repeated):
            return keeping(finding, project)
    return ()


def _from_other_method(finding: Finding, project: Project, syntax: Syntax, user: ast.stmt) -> Iterator[Candidate]:
    """Repeats the lines by which another method stored the outdated values on `self`."""
    own = syntax.scope(user)
    instance = parameters_of(own)[:1]
    spans = finding.spans("outdated")
    methods = dict.fromkeys((file, file.scope(node)) for file, node in project.find(spans))
    for origin, method in methods:
        if method is own or not isinstance(method, Function) or method.name == "__init__":
            continue
        if not instance or parameters_of(method)[:1] != instance:
            continue
        earlier = list(_repeatable(method.body))
        outdated = _holding(origin, earlier, spans)
        repeated = _needed(earlier, outdated, user)
        # Of its variables, only the instance means the same in both methods.
        variables = {*parameters_of(method)[1:], *names_bound(method)}
        if not repeated or variables.intersection(names_read(*repeated)) - set(names_bound(*repeated)):
            continue
        if set(names_bound(*repeated)) & {*parameters_of(own), *names_bound(own)}:
            continue

        if repeated == method.body and len(parameters_of(method)) == 1:
            text = f"{instance[0]}.{method.name}()"
        else:
            text = source_of_each(origin, repeated)
        edits = (*_keeping_the_rest(finding, project, origin, repeated), insert_before(syntax, user, text))
        yield Candidate(TITLE, edits, 31, "recomputed")


def _at_handover(finding: Finding, project: Project) -> Iterator[Candidate]:
    """For `value = next_value`: evaluates the value again once the step is taken."""
    made = finding.spans("outdated")
    passed_on = (*finding.expressions("reads"), *finding.expressions("stores"))
    for syntax, read, _ in project.expressions(passed_on):
        handover = syntax.statement(read)
        if not isinstance(handover, ast.Assign) or not dotted(read):
            continue
        if read not in (handover.value, *getattr(handover.value, "elts", ())):
            continue
        sources = _holding(syntax, syntax.preceding(handover), made)
        for source in sources:
            if not isinstance(source, ast.Assign) or dotted(source.targets[0]) != dotted(read):
                continue
            edit = replace(syntax, read, syntax.text(source.value))
            yield Candidate(TITLE, (edit,), 29, "recomputed")


def _holding(syntax: Syntax, statements: list[ast.stmt], spans: list[Span]) -> list[ast.stmt]:
    """The statements that contain one of the places."""
    return [statement for statement in statements if any(map(syntax.span(statement).contains, spans))]


def _to_repeat(syntax: Syntax, user: ast.stmt, outdated_spans: list[Span]) -> list[ast.stmt]:
    earlier = list(_repeatable(syntax.leading_to(user)))
    outdated = _holding(syntax, earlier, outdated_spans)
    if needed := _needed(earlier, outdated, user):
        return needed
    # A user that reads none of them by name gets them through a function.
    return [statement for statement in outdated if not isinstance(statement, ast.Expr)]


def _repeatable(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Of a block that also trains, such as a critic's loop, the other statements count singly."""
    for statement in statements:
        if _is_repeatable(statement):
            yield statement
        elif isinstance(statement, ast.For | ast.While | ast.If | ast.With):
            yield from _repeatable(statement.body)


def _is_repeatable(statement: ast.stmt) -> bool:
    called_names = map(called_name, ast.walk(statement))
    return isinstance(statement, COMPUTING) and TRAINING_CALLS.isdisjoint(called_names)


def _needed(earlier: list[ast.stmt], outdated: list[ast.stmt], user: ast.stmt) -> list[ast.stmt]:
    """The outdated statements that the user needs, and the first values of what they add to."""
    flows = {statement: flow_of(statement) for statement in earlier}
    return backward_slice(flows, flow_of(user).reads, current=set(earlier).difference(outdated))


def _movable(syntax: Syntax, needed: list[ast.stmt], user: ast.stmt) -> list[ast.stmt]:
    """The statements that can leave their old place, since nothing but the user and what follows it reads them."""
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
    results = {*names_bound(statement), *flow_of(statement).updates}
    if isinstance(statement, ast.For):
        results.difference_update(names_bound(statement.target))
    return results
