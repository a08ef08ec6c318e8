"""Finds, in code that did not run, the write, the read or the carried value that a patch is about."""

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted, is_true, keyword, names_read
from ...probe.torch_facts import TO_PYTHON, writes_values

# The statements of a branch, or one arm of a conditional expression.
Arm = Sequence[ast.AST]
# A place in an arm, and what it has in common with the fault.
Matches = Iterator[tuple[ast.AST, str]]

# Stands for the target of `inplace=True` on a layer, which is whatever the layer is given.
LAYERS_INPUT = "<input>"
# What these return has neither the memory nor the graph that the fault is about.
COPIES = ("clone", "deepcopy")
CUTS = (*TO_PYTHON, "detach", "detach_", "float")


def likeness(
    finding: Finding, syntax: Syntax, patched: ast.stmt, added: str, is_replaced: bool
) -> Callable[[Arm], Matches]:
    """`patched` is the statement that the patch replaces or stands beside, and `added` its new text."""
    subject = _holder(syntax.node_at(finding.span)) if finding.span.path == syntax.file.path else ""
    if finding.stack("spent") or finding.stack("stepped"):
        # Any other patch is about the order of a whole step, which no single line shows.
        if "detach" not in added:
            return lambda _: iter(())
        stored = _stored(patched) if is_replaced else {}
        carried = {subject} if subject and subject in added else set()
        return partial(_same_carried_value, carried, stored)

    targets = {target for _, target in _writes(patched)}
    targets |= _targets_nearby(finding, syntax, patched)
    if targets:
        return partial(_same_write, targets, bool(finding.facts.get("output")))
    if subject and finding.stack("saved") and not finding.facts.get("output"):
        return partial(_same_read, subject)
    return partial(_same_statement, patched if is_replaced else None)


def _targets_nearby(finding: Finding, syntax: Syntax, patched: ast.stmt) -> set[str]:
    """What the faulty write changes, if it lies in the patched statement's own block."""
    spans = [syntax.span(statement) for statement in syntax.block(patched)]
    targets = set()
    for span in finding.stack("written"):
        node = syntax.node_at(span) if any(own.contains(span) for own in spans) else None
        if node:
            targets |= {target for _, target in _writes(syntax.statement(node))}
    return targets


def _same_write(targets: set[str], is_result: bool, arm: Arm) -> Matches:
    harmless: set[str] = set()
    for part in arm:
        for node, target in _writes(part):
            if target in targets - harmless:
                yield node, "has the same write"
        for name, value in _stored(part).items():
            # Arithmetic does not save its result.
            if called_name(value) in COPIES or (is_result and isinstance(value, ast.BinOp)):
                harmless.add(name)
            else:
                harmless.discard(name)


def _same_read(subject: str, arm: Arm) -> Matches:
    for part in arm:
        for node in _users(part, {subject}):
            # A sum saves nothing.
            if not isinstance(getattr(node, "op", None), ast.Add | ast.Sub):
                yield node, f"also reads `{subject}`"


def _same_carried_value(carried: set[str], stored: dict[str, ast.expr], arm: Arm) -> Matches:
    carried = set(carried)
    found: list[tuple[ast.AST, str]] = []
    for part in arm:
        if _cuts(part, carried | stored.keys()):
            return
        used = [name for name in sorted(carried) if any(_users(part, {name}))]
        found += [(part, f"uses the same carried `{name}`") for name in used]
        for name, value in _stored(part).items():
            if name in stored and _shares_input(value, stored[name]):
                found.append((part, f"also keeps a graph in `{name}`"))
            carried.discard(name)
    yield from found


def _same_statement(patched: ast.stmt | None, arm: Arm) -> Matches:
    for part in arm:
        if patched and ast.dump(part) == ast.dump(patched):
            yield part, "has the same statement"


def _writes(code: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """Each in-place write, with the variable or attribute that it changes."""
    for node in ast.walk(code):
        target = _holder(_written(node))
        if target:
            yield node, target
        elif isinstance(node, ast.Call) and is_true(keyword(node, "inplace")):
            yield node, (_holder(node.args[0]) if node.args else "") or LAYERS_INPUT


def _written(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.AugAssign(target=target) | ast.Assign(targets=[ast.Subscript() as target]):
            return target
        case ast.Call(func=ast.Attribute(value=receiver, attr=name)) if writes_values(name):
            is_function = dotted(receiver) in ("torch", "F")
            return node.args[0] if is_function and node.args else receiver
        case ast.Call():
            return keyword(node, "out")
    return None


def _holder(node: ast.AST | None) -> str:
    """`self.grid` for `self.grid[i][j]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return dotted(node) if node else ""


def _stored(statement: ast.AST) -> dict[str, ast.expr]:
    """The value that a statement keeps under each name, or adds to it."""
    match statement:
        case ast.Assign(targets=targets, value=value):
            names = [each for target in targets for each in getattr(target, "elts", [target])]
            return {_holder(name): value for name in names if _holder(name)}
        case ast.AugAssign(target=target, value=value):
            return {_holder(target): value}
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr="append"), args=[value])):
            return {_holder(owner): value}
    return {}


def _users(code: ast.AST, names: set[str]) -> Iterator[ast.AST]:
    """The operations that have one of these as an operand."""
    for node in ast.walk(code):
        saves_nothing = called_name(node) in (*COPIES, *CUTS, "append", "print", "len", "size")
        if not saves_nothing and any(_holder(operand) in names for operand in _operands(node)):
            yield node


def _operands(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BinOp(left=left, right=right):
            return [left, right]
        case ast.Call(func=callee, args=arguments):
            receiver = [callee.value] if isinstance(callee, ast.Attribute) else []
            return receiver + [each for argument in arguments for each in getattr(argument, "elts", [argument])]
    return []


def _cuts(code: ast.AST, names: set[str]) -> bool:
    """Whether the code mentions one of these, and takes something out of the graph."""
    nodes = list(ast.walk(code))
    has_cut = any(called_name(node) in CUTS or dotted(node).endswith(".data") for node in nodes)
    return has_cut and any(dotted(node) in names for node in nodes)


def _shares_input(value: ast.expr, other: ast.expr) -> bool:
    """Tells a value that is computed like the other from a fresh start, such as `torch.zeros(3)`."""
    is_fresh = called_name(value).removeprefix("new_").startswith(("zeros", "ones", "full", "empty"))
    return not is_fresh and bool(set(names_read(value)) & set(names_read(other)) - {"torch"})
