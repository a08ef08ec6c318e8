"""Rewrites one expression or simple statement with libcst.

Only the node's own text is parsed and replaced, so that no byte outside it can change.

libcst is slow on whole files and alters some spacing, so codemods find their nodes with `ast`.
"""

import ast
import os
from collections.abc import Callable
from typing import Any

import libcst as cst

from ...analysis.syntax import Syntax
from ...source.text import Edit

ATOMS = (cst.Name, cst.Attribute, cst.Subscript, cst.Call, cst.List, cst.Dict, cst.ListComp, cst.DictComp)
NO_SPACE = cst.SimpleWhitespace("")
TIGHT_EQUAL = cst.AssignEqual(NO_SPACE, NO_SPACE)


def start_of(syntax: Syntax, node: ast.expr | ast.stmt | ast.keyword | ast.arg) -> int:
    """The offset of a node in its file's text."""
    return syntax.file.offset(node.lineno, node.col_offset)


def end_of(syntax: Syntax, node: ast.expr | ast.arg) -> int:
    return start_of(syntax, node) + len(syntax.text(node))


def insert_at(syntax: Syntax, position: int, text: str) -> Edit:
    return Edit(syntax.file.path, position, position, text)


def replace(syntax: Syntax, node: Any, text: str) -> Edit:
    """The smallest edit that gives a node this text."""
    old = syntax.text(node)
    same_head = len(os.path.commonprefix([old, text]))
    same_tail = len(os.path.commonprefix([old[same_head:][::-1], text[same_head:][::-1]]))

    start = start_of(syntax, node)
    end = start + len(old)
    changed = text[same_head : len(text) - same_tail]
    return Edit(syntax.file.path, start + same_head, end - same_tail, changed)


def rewritten(text: str, change: Callable[[Any], cst.BaseExpression]) -> str:
    # Brackets let the expression run over several lines,
    # and a list leaves its own parentheses alone.
    module = cst.parse_module(f"[{text}]")
    elements = _first_statement(module).value.elements
    # A tuple without parentheses has become the list's elements.
    expression = elements[0].value if len(elements) == 1 else cst.Tuple(elements)
    return module.code_for_node(change(expression))


def rewrite(syntax: Syntax, node: ast.expr, change: Callable[[Any], cst.BaseExpression]) -> Edit:
    return replace(syntax, node, rewritten(syntax.text(node), change))


def rewrite_statement(syntax: Syntax, node: ast.stmt, change: Callable[[Any], cst.BaseSmallStatement]) -> Edit:
    module = cst.parse_module(syntax.text(node))
    changed = change(_first_statement(module))
    return replace(syntax, node, module.code_for_node(changed))


def _first_statement(module: cst.Module) -> Any:
    line: Any = module.body[0]
    return line.body[0]


def parenthesized(expression: cst.BaseExpression) -> cst.BaseExpression:
    if expression.lpar or isinstance(expression, ATOMS):
        return expression
    return expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def atom(text: str) -> str:
    """The expression, in parentheses if an attribute or an operator beside it binds tighter."""
    return rewritten(text, parenthesized)


def chained(expression: cst.BaseExpression, *methods: str) -> cst.BaseExpression:
    for method in methods:
        expression = cst.Call(cst.Attribute(parenthesized(expression), cst.Name(method)))
    return expression


def call_on(syntax: Syntax, node: ast.expr, *methods: str) -> Edit:
    """`x` to `x.method()`."""
    return suffixed(syntax, node, "".join(f".{method}()" for method in methods))


def suffixed(syntax: Syntax, node: ast.expr, suffix: str) -> Edit:
    if _has_own_parentheses(syntax, node):
        return insert_at(syntax, end_of(syntax, node) + 1, suffix)
    return replace(syntax, node, atom(syntax.text(node)) + suffix)


def _has_own_parentheses(syntax: Syntax, node: ast.expr) -> bool:
    """`ast` leaves them out of its span. Those around a sole argument may be the call's."""
    text = syntax.file.text
    start, end = start_of(syntax, node), end_of(syntax, node)
    if text[start - 1 : start] != "(" or text[end : end + 1] != ")":
        return False
    parent = syntax.parents[node]
    if not isinstance(parent, ast.Call) or node not in parent.args:
        return True
    return "(" in text[end_of(syntax, parent.func) : start - 1]


def with_keyword(call: cst.Call, name: str, value: str) -> cst.Call:
    parsed = cst.parse_expression(value)
    arguments = list(call.args)
    for index, argument in enumerate(arguments):
        if _has_keyword(argument, name):
            arguments[index] = argument.with_changes(value=parsed)
    if any(_has_keyword(argument, name) for argument in arguments):
        return call.with_changes(args=arguments)
    return with_argument(call, cst.Arg(parsed, cst.Name(name), TIGHT_EQUAL))


def with_argument(call: cst.Call, new: cst.Arg) -> cst.Call:
    if not call.args:
        return call.with_changes(args=[new])
    *others, last = call.args
    new = _ending_like(new, last)
    # Where each argument has a line of its own, so does the new one, unless that parts a comment from its argument.
    has_comment = "#" in cst.Module([]).code_for_node(last)
    separator = others[-1].comma if others and not has_comment else cst.MaybeSentinel.DEFAULT
    last = last.with_changes(comma=_without_comment(separator), whitespace_after_arg=NO_SPACE)
    if isinstance(last.value, cst.GeneratorExp):
        # Only a sole argument may share the call's parentheses.
        last = last.with_changes(value=parenthesized(last.value))
    return call.with_changes(args=[*others, last, new])


def _without_comment(comma: cst.Comma | cst.MaybeSentinel) -> cst.Comma | cst.MaybeSentinel:
    if not isinstance(comma, cst.Comma) or not isinstance(comma.whitespace_after, cst.ParenthesizedWhitespace):
        return cst.MaybeSentinel.DEFAULT
    line_break = comma.whitespace_after.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
    return cst.Comma(whitespace_after=line_break)


def without_keyword(call: cst.Call, name: str) -> cst.Call:
    kept = [argument for argument in call.args if not _has_keyword(argument, name)]
    if kept and kept[-1] is not call.args[-1]:
        kept[-1] = _ending_like(kept[-1], call.args[-1])
    return call.with_changes(args=kept)


def _has_keyword(argument: cst.Arg, name: str) -> bool:
    return argument.keyword is not None and argument.keyword.value == name


def _ending_like(argument: cst.Arg, last: cst.Arg) -> cst.Arg:
    """A new last argument inherits the trailing comma and the closing line break."""
    return argument.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)


def set_keyword(syntax: Syntax, call: ast.Call, name: str, value: str) -> Edit:
    return rewrite(syntax, call, lambda node: with_keyword(node, name, value))


def drop_keyword(syntax: Syntax, call: ast.Call, name: str) -> Edit:
    return rewrite(syntax, call, lambda node: without_keyword(node, name))


def renamed(text: str, names: dict[str, str]) -> str:
    """Statements, starting in the first column, with variables replaced by other expressions."""

    class Renamer(cst.CSTTransformer):
        def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
            if updated_node.value in names:
                return cst.parse_expression(names[updated_node.value])
            return updated_node

        # To libcst an attribute's name and a keyword are `Name` nodes too, so they are put back.
        def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.Attribute:
            return updated_node.with_changes(attr=original_node.attr)

        def leave_Arg(self, original_node: cst.Arg, updated_node: cst.Arg) -> cst.Arg:
            return updated_node.with_changes(keyword=original_node.keyword)

    return cst.parse_module(text).visit(Renamer()).code
