"""Rewrites a module's syntax tree so that it reports each value it computes and each branch it takes.

A statement keeps a plain twin, which runs in its place while tracing sleeps:

    if KEY in ROUTINE:
        y = f(x)
    else:
        REACH(KEY, place)
        y = TAP(f(TAP(x, place)), place)
"""

from __future__ import annotations

import ast
from functools import cache
from typing import Any, TypeVar

from ..protocol import conditional_parts

# Builtins, which `taps` and `sampling` provide.
TAP = "__safegrad_tap__"
RAN = "__safegrad_ran__"
REACH = "__safegrad_reach__"
TURN = "__safegrad_turn__"
ROUTINE = "__safegrad_routine__"

TAPPED = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp)
TWINNED = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)
LOOPS = (ast.For, ast.While)
LEAVES = (ast.Name, ast.Constant, ast.alias)
UNTOUCHED_FIELDS = ("annotation", "returns", "pattern", "type_params", "ctx", "op", "ops", "attr", "type_comment")
LOAD = ast.Load()

Node = TypeVar("Node", bound=ast.AST)


def instrument(tree: ast.Module, path: str) -> ast.Module:
    nodes = _children_first(tree)
    twins = _twins(nodes)
    for node in nodes:
        conditional = conditional_parts(node)
        for field in _fields(type(node)):
            value = getattr(node, field, None)
            if isinstance(value, list):
                children = []
                for child in value:
                    children += _rewritten(child, path, conditional, twins)
                setattr(node, field, children)
            elif field != "func" and isinstance(value, ast.expr):
                setattr(node, field, _rewritten(value, path, conditional, twins)[0])
    return tree


def _children_first(tree: ast.Module) -> list[ast.AST]:
    """The nodes that hold others. Without recursion: a long sum is a deep tree."""
    order: list[Any] = [tree]
    for node in order:
        for field in _fields(type(node)):
            value = getattr(node, field, None)
            for member in value if isinstance(value, list) else (value,):
                if _fields(type(member)):
                    order.append(member)
    return order[::-1]


def _twins(children_first: list[ast.AST]) -> dict[Any, Any]:
    """A copy of each node as it is now. `deepcopy` recurses, and is many times slower."""
    twins: dict[Any, Any] = {}
    for node in children_first:
        twin = type(node).__new__(type(node))
        for field, value in vars(node).items():
            if isinstance(value, list):
                value = [twins.get(member, member) for member in value]
            elif isinstance(value, ast.AST):
                value = twins.get(value, value)
            setattr(twin, field, value)
        twins[node] = twin
    return twins


def _rewritten(node: Any, path: str, conditional: list[ast.expr], twins: dict[Any, Any]) -> list[Any]:
    if node in conditional:
        # The report returns None, so the expression keeps its value.
        reported = [_call(RAN, node, _place(node, path)), *_rewritten(node, path, [], twins)]
        return [_at(node, ast.BoolOp(ast.Or(), reported))]
    if isinstance(node, ast.stmt) and not _must_come_first(node):
        return _reporting(node, twins.get(node), path)
    if isinstance(node, TAPPED) and isinstance(getattr(node, "ctx", LOAD), ast.Load):
        # The place comes last, so that the instruction after an operation names it: see `places`.
        return [_call(TAP, node, node, _place(node, path))]
    return [node]


def _reporting(statement: ast.stmt, twin: Any, path: str) -> list[ast.stmt]:
    key = f"{path}:{statement.lineno}:{statement.col_offset}"
    report = _reach(statement, key, path)
    if isinstance(statement, TWINNED):
        return [_at(statement, ast.If(_is_routine(statement, key), [twin], [report, statement]))]

    if isinstance(statement, ast.If) and not statement.orelse:
        # The place of its test stands for the `else` that it lacks.
        statement.orelse = [_at(statement, ast.Expr(_call(RAN, statement, _place(twin.test, path))))]
    if isinstance(statement, (ast.If, ast.While)):
        test = ast.IfExp(_is_routine(statement, key), twin.test, statement.test)
        statement.test = _at(statement.test, test)
    rewritten = [_unless(_is_routine(statement, key), report), statement]

    if isinstance(statement, LOOPS):
        turn = _call(TURN, statement, _constant(statement, key))
        is_asleep = _name(statement, ROUTINE)
        statement.body.insert(0, _unless(is_asleep, _at(statement, ast.Expr(turn))))
        # The loop's end wakes the probe, even where no statement follows.
        end = f"{key}:end"
        rewritten.append(_unless(_is_routine(statement, end), _reach(statement, end, path)))
    return rewritten


def _reach(statement: ast.stmt, key: str, path: str) -> ast.stmt:
    call = _call(REACH, statement, _constant(statement, key), _place(statement, path))
    return _at(statement, ast.Expr(call))


def _is_routine(node: ast.AST, key: str) -> ast.expr:
    """The key is a string because a string, unlike a place, keeps its hash."""
    return _at(node, ast.Compare(_constant(node, key), [ast.In()], [_name(node, ROUTINE)]))


def _unless(condition: ast.expr, statement: ast.stmt) -> ast.stmt:
    negated = _at(statement, ast.UnaryOp(ast.Not(), condition))
    return _at(statement, ast.If(negated, [statement], []))


def _call(function: str, node: ast.AST, *arguments: ast.expr) -> ast.expr:
    return _at(node, ast.Call(_name(node, function), list(arguments), []))


def _place(node: Any, path: str) -> ast.expr:
    return _constant(node, (path, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset))


def _name(node: ast.AST, name: str) -> ast.expr:
    return _at(node, ast.Name(name, LOAD))


def _constant(node: ast.AST, value: Any) -> ast.expr:
    return _at(node, ast.Constant(value))


def _at(original: Any, node: Node) -> Node:
    """As `ast.copy_location`, which takes several times as long."""
    located: Any = node
    located.lineno = original.lineno
    located.col_offset = original.col_offset
    located.end_lineno = original.end_lineno
    located.end_col_offset = original.end_col_offset
    return node


@cache
def _fields(kind: type) -> tuple[str, ...]:
    """Those that may hold code to rewrite."""
    if not issubclass(kind, ast.AST) or issubclass(kind, LEAVES):
        return ()
    return tuple(field for field in kind._fields if field not in UNTOUCHED_FIELDS)


def _must_come_first(statement: ast.stmt) -> bool:
    """A `__future__` import, or what may be a docstring."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
