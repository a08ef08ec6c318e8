"""Rewrites one expression or simple statement with libcst.

Only the node's own text is parsed and replaced, so that no byte outside it can change.
"""

import ast
import os
from collections.abc import Callable
from typing import Any

import libcst as cst

from ...analysis.syntax import Syntax
from ...source.text import Edit

ATOMS = (cst.Name, cst.Attribute, cst.Subscript, cst.Call, cst.List, cst.Dict, cst.ListComp, cst.DictComp)
TIGHT_EQUAL = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def replace(syntax: Syntax, node: Any, text: str) -> Edit:
    """The smallest edit that gives a node this text."""
    start, old = syntax.file.offset(node.lineno, node.col_offset), syntax.text(node)
    before = len(os.path.commonprefix([old, text]))
    after = len(os.path.commonprefix([old[before:][::-1], text[before:][::-1]]))
    return Edit(syntax.file.path, start + before, start + len(old) - after, text[before : len(text) - after])


def rewritten(text: str, change: Callable[[Any], cst.BaseExpression]) -> str:
    # Brackets let the expression run over several lines, and a list leaves its own parentheses alone.
    module = cst.parse_module(f"[{text}]")
    holder: Any = module.body[0].body[0].value  # pyright: ignore
    expression = holder.elements[0].value if len(holder.elements) == 1 else cst.Tuple(holder.elements)
    return module.code_for_node(change(expression))


def rewrite(syntax: Syntax, node: ast.expr, change: Callable[[Any], cst.BaseExpression]) -> Edit:
    return replace(syntax, node, rewritten(syntax.text(node), change))


def rewrite_statement(syntax: Syntax, node: ast.stmt, change: Callable[[Any], cst.BaseSmallStatement]) -> Edit:
    module = cst.parse_module(syntax.text(node))
    return replace(syntax, node, module.code_for_node(change(module.body[0].body[0])))  # pyright: ignore


def parenthesized(expression: cst.BaseExpression) -> cst.BaseExpression:
    if expression.lpar or isinstance(expression, ATOMS):
        return expression
    return expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def atom(text: str) -> str:
    """The expression, in parentheses if an attribute or an operator beside it would bind tighter."""
    return rewritten(text, parenthesized)


def chained(expression: cst.BaseExpression, *methods: str) -> cst.BaseExpression:
    for method in methods:
        expression = cst.Call(cst.Attribute(parenthesized(expression), cst.Name(method)))
    return expression


def call_on(syntax: Syntax, node: ast.expr, *methods: str) -> Edit:
    """`x` to `x.method()`."""
    file, parent = syntax.file, syntax.parents[node]
    start = file.offset(node.lineno, node.col_offset)
    end = start + len(syntax.text(node))
    if file.text[start - 1 : start] + file.text[end : end + 1] == "()" and not isinstance(parent, ast.Call):
        return Edit(file.path, end + 1, end + 1, "".join(f".{method}()" for method in methods))
    return rewrite(syntax, node, lambda expression: chained(expression, *methods))


def with_keyword(call: cst.Call, name: str, value: str) -> cst.Call:
    parsed = cst.parse_expression(value)
    if any(argument.keyword and argument.keyword.value == name for argument in call.args):
        return call.with_changes(
            args=[a.with_changes(value=parsed) if a.keyword and a.keyword.value == name else a for a in call.args]
        )
    return with_argument(call, cst.Arg(parsed, cst.Name(name), TIGHT_EQUAL))


def with_argument(call: cst.Call, new: cst.Arg) -> cst.Call:
    if not call.args:
        return call.with_changes(args=[new])
    *others, last = call.args
    # The new last argument inherits the trailing comma and the closing line break.
    new = new.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    last = last.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace(""))
    if isinstance(last.value, cst.GeneratorExp):
        last = last.with_changes(value=parenthesized(last.value))
    return call.with_changes(args=[*others, last, new])


def without_keyword(call: cst.Call, name: str) -> cst.Call:
    kept = [argument for argument in call.args if not (argument.keyword and argument.keyword.value == name)]
    if kept and kept[-1] is not call.args[-1]:
        last = call.args[-1]
        kept[-1] = kept[-1].with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    return call.with_changes(args=kept)


def set_keyword(syntax: Syntax, call: ast.Call, name: str, value: str) -> Edit:
    return rewrite(syntax, call, lambda node: with_keyword(node, name, value))


def drop_keyword(syntax: Syntax, call: ast.Call, name: str) -> Edit:
    return rewrite(syntax, call, lambda node: without_keyword(node, name))


def renamed(text: str, names: dict[str, str]) -> str:
    """Statements, starting in the first column, with variables replaced by other expressions."""

    class Renamer(cst.CSTTransformer):
        def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
            return cst.parse_expression(names[updated_node.value]) if updated_node.value in names else updated_node

        def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.Attribute:
            return updated_node.with_changes(attr=original_node.attr)

        def leave_Arg(self, original_node: cst.Arg, updated_node: cst.Arg) -> cst.Arg:
            return updated_node.with_changes(keyword=original_node.keyword)

    return cst.parse_module(text).visit(Renamer()).code
