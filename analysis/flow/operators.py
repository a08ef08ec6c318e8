"""Arithmetic, comparisons and truth."""

import ast
import operator
from collections.abc import Callable

from ..syntax import OPERATORS
from . import autograd, containers, tensors
from .graph import AbstractTensor
from .machine import Machine
from .modules import contents
from .operations import PAIR, OpModel
from .values import (
    MISSING,
    NUMBER,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Constant,
    Instance,
    Items,
    Table,
    UserFunction,
    Value,
    as_value,
    is_number,
    is_vague,
    members_of,
)

ARITHMETIC: dict[type, Callable[[Value, Value], Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
ORDERINGS: dict[type, Callable[[Value, Value], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
LARGEST = 2**53  # Numbers beyond this are not computed with, as integers can grow without bound.


def truth(value: Value) -> bool | None:
    value = contents(value)
    match value:
        case int() | float() | str() | None | range():
            return bool(value)
        case tuple() | Items(once=False) | Table():
            size = containers.length(value)
            return None if size is NUMBER else size > 0
        case Instance(escaped=False) if not _defines_truth(value.kind):
            return True
        case UserFunction() | Class() | Bound():
            return True
    return None


def binary(run: Machine, kind: ast.operator, left: Value, right: Value) -> Value:
    if is_number(left) and is_number(right):
        return _arithmetic(kind, left, right)
    if isinstance(left, str):
        is_short = isinstance(right, str) and len(left) + len(right) < containers.LONGEST
        if is_short and isinstance(kind, ast.Add):
            return left + right
        return UNKNOWN
    if not (_is_operand(left) and _is_operand(right)):
        return _combine_sequences(run, kind, left, right)
    if not isinstance(left, AbstractTensor) and not isinstance(right, AbstractTensor):
        return run.unknown(left, right)

    name = OPERATORS.get(type(kind))
    if name is None:
        return UNKNOWN
    if name == "div" and not isinstance(left, AbstractTensor):
        # torch computes `c / x` as `x.reciprocal() * c`, which saves other tensors than `div` does.
        return autograd.apply(run, OpModel(PAIR, shape="pointwise"), [left, right])
    return tensors.call_function(run, name, Arguments((left, right)))


def augmented(run: Machine, kind: ast.operator, left: Value, right: Value) -> Value:
    if isinstance(left, AbstractTensor):
        if isinstance(kind, ast.MatMult):
            return binary(run, kind, left, right)  # A tensor has no `__imatmul__`.
        name = OPERATORS.get(type(kind), "copy")  # Any other operator is a write too.
        tensors.call_function(run, f"{name}_", Arguments((left, right)))
        return left
    items = contents(left)
    if isinstance(items, Items) and isinstance(kind, ast.Add):
        containers.extend(run, items, *containers.known_members(run, contents(right)))
        return left
    if isinstance(items, Items | Table):
        return run.unknown(left, right)
    return binary(run, kind, left, right)


def unary(run: Machine, kind: ast.unaryop, value: Value) -> Value:
    if isinstance(kind, ast.Not):
        known = truth(value)
        return UNKNOWN if known is None else not known
    if isinstance(kind, ast.USub) and is_number(value):
        return _arithmetic(ast.Sub(), 0, value)
    if isinstance(kind, ast.USub) and isinstance(value, AbstractTensor):
        return tensors.call_function(run, "neg", Arguments((value,)))
    if isinstance(kind, ast.Invert) and isinstance(value, AbstractTensor):
        return autograd.discrete(run)
    return run.unknown(value)


def compare(run: Machine, kind: ast.cmpop, left: Value, right: Value) -> Value:
    known = None
    if isinstance(kind, ast.Is | ast.IsNot):
        known = _identical(left, right)
    elif isinstance(kind, ast.In | ast.NotIn):
        known = _contains(contents(right), left)
    elif isinstance(left, AbstractTensor) or isinstance(right, AbstractTensor):
        return autograd.discrete(run)
    elif isinstance(kind, ast.Eq | ast.NotEq):
        if isinstance(left, Constant) and isinstance(right, Constant):
            known = left == right
    elif isinstance(left, int | float) and isinstance(right, int | float):
        known = ORDERINGS[type(kind)](left, right)

    if known is not None and isinstance(kind, ast.IsNot | ast.NotIn | ast.NotEq):
        return not known
    return as_value(known)


def _defines_truth(kind: Class) -> bool:
    return any("__bool__" in base.names or "__len__" in base.names for base in kind.lookup_order)


def _is_operand(value: Value) -> bool:
    return isinstance(value, AbstractTensor) or is_number(value) or is_vague(value)


def _arithmetic(kind: ast.operator, left: Value, right: Value) -> Value:
    if left is NUMBER or right is NUMBER or type(kind) not in ARITHMETIC:
        return NUMBER
    if max(abs(left), abs(right)) > LARGEST:
        return NUMBER
    try:
        return ARITHMETIC[type(kind)](left, right)
    except ArithmeticError:
        return NUMBER


def _combine_sequences(run: Machine, kind: ast.operator, left: Value, right: Value) -> Value:
    if isinstance(kind, ast.Add) and isinstance(left, Items) and isinstance(right, Items):
        first = containers.known_members(run, left)
        second = containers.known_members(run, right)
        return run.new_list(first.members + second.members, first.partial or second.partial)
    if isinstance(kind, ast.Add) and isinstance(left, tuple) and isinstance(right, tuple):
        run.heap.spend(len(left) + len(right))
        return left + right
    if isinstance(kind, ast.Mult) and type(right) is int:
        members = members_of(left)
        if members and 0 <= len(members) * right <= containers.LONGEST:
            repeated = members * right
            if isinstance(left, Items):
                return run.new_list(repeated)
            return repeated
    return run.unknown(left, right)


def _identical(left: Value, right: Value) -> bool | None:
    if is_vague(left) or is_vague(right):
        return None
    if left is None or right is None:
        return left is right
    # Only for these does one abstract value stand for exactly one object.
    if isinstance(left, bool | Instance) and type(left) is type(right):
        return left is right
    return None


def _contains(container: Value, member: Value) -> bool | None:
    if not isinstance(member, Constant):
        return None
    if isinstance(container, Table) and not container.escaped:
        return container.entries.get(member, MISSING) is not MISSING
    if isinstance(container, str) and isinstance(member, str):
        return member in container
    members = members_of(container)
    if members is None or not all(isinstance(other, Constant) for other in members):
        return None
    return member in members
