"""Rewrites a module's syntax tree so that it reports each value it computes and each branch it takes."""

from __future__ import annotations

import ast
from typing import Any

from ..protocol import conditional_parts

# Two builtins, which `taps` provides.
TAP = "__safegrad_tap__"
RAN = "__safegrad_ran__"
TAPPED = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp)
UNTOUCHED_FIELDS = ("annotation", "returns", "pattern", "type_params")


def instrument(tree: ast.Module, path: str) -> ast.Module:
    for node in _children_first(tree):
        conditional = conditional_parts(node)
        for field, value in _fields(node):
            if isinstance(value, list):
                children = []
                for child in value:
                    children += _rewritten(child, path, conditional)
                setattr(node, field, children)
            elif field != "func" and isinstance(value, ast.expr):
                setattr(node, field, _rewritten(value, path, conditional)[0])
    return tree


def _children_first(tree: ast.Module) -> list[ast.AST]:
    """Without recursion: a long sum is a deep tree."""
    order: list[ast.AST] = [tree]
    for node in order:
        for _, value in _fields(node):
            members = value if isinstance(value, list) else [value]
            order += [member for member in members if isinstance(member, ast.AST)]
    return order[::-1]


def _rewritten(node: Any, path: str, conditional: list[ast.expr]) -> list[Any]:
    if node in conditional:
        # The report returns None, so the expression keeps its value.
        reported = [_call(RAN, node, path), *_rewritten(node, path, [])]
        return [ast.copy_location(ast.BoolOp(ast.Or(), reported), node)]
    if isinstance(node, ast.stmt) and not _must_come_first(node):
        return [ast.copy_location(ast.Expr(_call(RAN, node, path)), node), node]
    if isinstance(node, TAPPED) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        return [_call(TAP, node, path, node)]
    return [node]


def _call(function: str, node: Any, path: str, *arguments: ast.expr) -> ast.expr:
    """The place comes last, so that the instruction after an operation names it: see `places`."""
    place: Any = (path, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
    name = ast.copy_location(ast.Name(function, ast.Load()), node)
    constant = ast.copy_location(ast.Constant(place), node)
    return ast.copy_location(ast.Call(name, [*arguments, constant], []), node)


def _fields(node: ast.AST) -> list[tuple[str, Any]]:
    return [(field, value) for field, value in ast.iter_fields(node) if field not in UNTOUCHED_FIELDS]


def _must_come_first(statement: ast.stmt) -> bool:
    """A `__future__` import, or what may be a docstring."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
