"""Expressions other than calls and comprehensions."""

import ast
from functools import partial

from . import containers, names, operators, views
from .graph import AbstractTensor
from .machine import Machine
from .modules import contents, sliced
from .python import iterable
from .values import MISSING, UNKNOWN, Constant, Instance, Items, Table, Value


def condition(run: Machine, node: ast.expr) -> bool | None:
    if not isinstance(node, ast.BoolOp):
        return operators.truth(run.evaluate(node))
    deciding = isinstance(node.op, ast.Or)  # The answer at which Python stops evaluating operands.
    is_open = False  # Whether an earlier operand may have given it.
    with run.deeper():
        for operand in node.values:
            answer = _if_reached(run, operand) if is_open else condition(run, operand)
            if answer is deciding:
                return deciding
            is_open |= answer is None
    return None if is_open else not deciding


def _if_reached(run: Machine, operand: ast.expr) -> bool | None:
    """The answer of an operand that may not run. It goes around `either`, which would merge it."""
    answers: list[bool | None] = [None]
    run.either(lambda: answers.append(condition(run, operand)), lambda: None)
    return answers[-1]


def constant(run: Machine, node: ast.Constant) -> Value:
    if isinstance(node.value, Constant) or node.value is ...:
        return node.value
    return UNKNOWN


def name(run: Machine, node: ast.Name) -> Value:
    return names.look_up(run, node.id)


def attribute(run: Machine, node: ast.Attribute) -> Value:
    owner = run.evaluate(node.value)
    run.node = node
    return run.attribute(owner, node.attr)


def subscript(run: Machine, node: ast.Subscript) -> Value:
    owner = run.evaluate(node.value)
    index = run.evaluate(node.slice)
    run.node = node
    return get_item(run, owner, index)


def get_item(run: Machine, owner: Value, index: Value) -> Value:
    if isinstance(owner, AbstractTensor):
        return views.item(run, owner, index)
    result = run.special(owner, "__getitem__", index)
    if result is not MISSING:
        return result
    result = containers.get_item(run, contents(owner), index)
    if isinstance(owner, Instance) and isinstance(index, slice) and isinstance(result, Items):
        return sliced(run, owner, result)
    return result


def slice_(run: Machine, node: ast.Slice) -> Value:
    bounds = []
    for part in (node.lower, node.upper, node.step):
        bounds.append(run.evaluate(part) if part else None)
    return slice(*bounds)


def binary(run: Machine, node: ast.BinOp) -> Value:
    # A long sum nests to the left, too deeply for recursion.
    chain = [node]
    while isinstance(chain[-1].left, ast.BinOp):
        chain.append(chain[-1].left)
    value = run.evaluate(chain[-1].left)
    for link in reversed(chain):
        right = run.evaluate(link.right)
        run.node = link
        value = operators.binary(run, link.op, value, right)
    return value


def unary(run: Machine, node: ast.UnaryOp) -> Value:
    value = run.evaluate(node.operand)
    run.node = node
    return operators.unary(run, node.op, value)


def comparison(run: Machine, node: ast.Compare) -> Value:
    left = run.evaluate(node.left)
    result = True
    for kind, operand in zip(node.ops, node.comparators, strict=True):
        right = run.evaluate(operand)
        run.node = node
        answer = operators.compare(run, kind, left, right)
        if answer is False or len(node.ops) == 1:
            return answer
        if answer is not True:
            result = UNKNOWN
        left = right
    return result


def boolean(run: Machine, node: ast.BoolOp) -> Value:
    deciding = isinstance(node.op, ast.Or)
    for index, operand in enumerate(node.values[:-1], 1):
        value = run.evaluate(operand)
        known = operators.truth(value)
        if known is None:
            rest = ast.copy_location(ast.BoolOp(node.op, node.values[index:]), node)
            with run.deeper():
                return run.either(lambda value=value: value, partial(boolean, run, rest))
        if known == deciding:
            return value
    return run.evaluate(node.values[-1])


def choice(run: Machine, node: ast.IfExp) -> Value:
    known = condition(run, node.test)
    if known is None:
        return run.either(lambda: run.evaluate(node.body), lambda: run.evaluate(node.orelse))
    return run.evaluate(node.body if known else node.orelse)


def sequence(run: Machine, node: ast.Tuple | ast.List | ast.Set) -> Value:
    members = []
    is_partial = False
    for element in node.elts:
        if isinstance(element, ast.Starred):
            spread = containers.known_members(run, iterable(run.evaluate(element.value)))
            members += spread.members
            is_partial |= spread.partial
        else:
            members.append(run.evaluate(element))

    if isinstance(node, ast.Set):
        return run.unknown(*members)
    if isinstance(node, ast.Tuple) and not is_partial:
        return tuple(members)
    return run.new_list(members, is_partial)


def dictionary(run: Machine, node: ast.Dict) -> Value:
    entries, unplaced = {}, []
    for key_node, value_node in zip(node.keys, node.values, strict=True):
        key = run.evaluate(key_node) if key_node else MISSING  # `**other` has no key.
        value = run.evaluate(value_node)
        if key is MISSING and isinstance(value, Table) and not value.escaped:
            entries |= value.entries
        elif isinstance(key, Constant):
            entries[key] = value
        else:
            unplaced += [key, value]
    table = run.new_table(entries)
    return run.unknown(table, *unplaced) if unplaced else table


def formatted(run: Machine, node: ast.JoinedStr) -> Value:
    # Every field is evaluated for its effects, even once the text is unknown.
    parts = []
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            value = run.evaluate(part.value)
            is_plain = part.conversion < 0 and part.format_spec is None
        else:
            value = run.evaluate(part)
            is_plain = True
        parts.append(str(value) if is_plain and _has_short_text(value) else None)
    return UNKNOWN if None in parts else "".join(parts)


def _has_short_text(value: Value) -> bool:
    if isinstance(value, str):
        return len(value) < containers.LONGEST
    return type(value) is int and abs(value) < 1e9


def named(run: Machine, node: ast.NamedExpr) -> Value:
    value = run.evaluate(node.value)
    # `:=` binds outside any comprehension that it stands in.
    scope = next(scope for scope in run.scope.chain() if not scope.is_comprehension)
    with run.inside(scope):
        names.bind(run, node.target.id, value)
    return value
