"""Inserts, removes, moves and wraps whole statements, in the file's own indentation and line ends."""

import ast
import io
import re
from collections.abc import Sequence

from ...analysis.syntax import Syntax, called_name
from ...source.text import Edit

TRAINING_CALLS = {"backward", "step", "zero_grad", "update", "unscale_", "clip_grad_norm_", "clip_grad_value_"}


class NotApplicable(Exception):
    """The code has a shape that this rewrite cannot keep intact."""


def newline(syntax: Syntax) -> str:
    found = re.search(r"\r\n|\r|\n", syntax.file.text)
    return found.group() if found else "\n"


def first_line(statement: ast.stmt) -> int:
    return min([statement.lineno, *(decorator.lineno for decorator in getattr(statement, "decorator_list", []))])


def last_line(statement: ast.stmt) -> int:
    return statement.end_lineno or statement.lineno


def indentation(syntax: Syntax, statement: ast.stmt) -> str:
    line = syntax.file.lines[statement.lineno - 1]
    return line[: len(line) - len(line.lstrip(" \t\f"))].replace("\f", "")


def indent_unit(syntax: Syntax) -> str:
    bodies = (getattr(node, "body", None) for node in syntax.tree.body)
    return next((unit for body in bodies if body and (unit := indentation(syntax, body[0]))), "    ")


def owns_its_lines(syntax: Syntax, statement: ast.stmt) -> bool:
    file, span = syntax.file, syntax.span(statement)
    before = file.lines[span.line - 1][: file.character(span.line, span.column)]
    after = file.lines[span.end_line - 1][file.character(span.end_line, span.end_column) :]
    return not before.strip() and after.strip().lstrip(";").strip()[:1] in ("", "#")


def indented(text: str, prefix: str) -> str:
    return "".join(prefix + line if line.strip() else line for line in io.StringIO(text, newline="\n"))


def source_of(syntax: Syntax, statements: Sequence[ast.stmt]) -> str:
    """Adjacent statements with the comments above and between them, starting in the first column."""
    if not all(owns_its_lines(syntax, statement) for statement in statements):
        return "".join(syntax.text(statement) + "\n" for statement in statements)
    strings = (
        n for statement in statements for n in ast.walk(statement) if isinstance(n, ast.Constant | ast.JoinedStr)
    )
    if any(node.lineno != node.end_lineno and syntax.text(node).endswith(('"""', "'''")) for node in strings):
        raise NotApplicable("indenting would change a string")
    lines = syntax.file.lines[_comment_start(syntax, statements[0]) - 1 : last_line(statements[-1])]
    prefix = indentation(syntax, statements[0])
    return "".join(line.removeprefix(prefix).rstrip("\r\n") + "\n" for line in lines)


def _comment_start(syntax: Syntax, statement: ast.stmt) -> int:
    line, prefix = first_line(statement), indentation(syntax, statement)
    while line > 3 and syntax.file.lines[line - 2].startswith(prefix + "#"):
        line -= 1
    return line


def _laid_out(syntax: Syntax, beside: ast.stmt, text: str) -> str:
    text = text.replace("\r\n", "\n").rstrip("\n") + "\n" if not text.endswith("\n\n") else text
    return indented(text, indentation(syntax, beside)).replace("\n", newline(syntax))


def _on_one_line(text: str) -> str:
    statements = ast.parse(text).body
    if any(hasattr(statement, "body") for statement in statements):
        raise NotApplicable("a block cannot share a line")
    return "; ".join(ast.get_source_segment(text, statement) or "" for statement in statements)


def insert_before(syntax: Syntax, statement: ast.stmt, text: str) -> Edit:
    file = syntax.file
    if not owns_its_lines(syntax, statement):
        position = file.offset(statement.lineno, statement.col_offset)
        return Edit(file.path, position, position, _on_one_line(text) + "; ")
    if file.lines[statement.lineno - 1].lstrip().startswith("elif"):
        raise NotApplicable("nothing can stand before an elif")
    position = file.line_starts[_comment_start(syntax, statement) - 1]
    return Edit(file.path, position, position, _laid_out(syntax, statement, text))


def insert_after(syntax: Syntax, statement: ast.stmt, text: str) -> Edit:
    file, span = syntax.file, syntax.span(statement)
    if not owns_its_lines(syntax, statement):
        position = file.offset(span.end_line, span.end_column)
        return Edit(file.path, position, position, "; " + _on_one_line(text))
    position, text = file.line_starts[span.end_line], _laid_out(syntax, statement, text)
    if not file.lines[span.end_line - 1].endswith(("\n", "\r")):
        text = newline(syntax) + text.rstrip("\r\n")
    return Edit(file.path, position, position, text)


def replace_statements(syntax: Syntax, statements: Sequence[ast.stmt], text: str) -> Edit:
    """Replaces adjacent statements, with the comments above them, by text that starts in the first column."""
    if not all(owns_its_lines(syntax, statement) for statement in statements):
        raise NotApplicable("the statement shares its line")
    if not text and len(statements) == len(syntax.block(statements[0])):
        raise NotApplicable("the block would be empty")
    file = syntax.file
    start, end = (
        file.line_starts[_comment_start(syntax, statements[0]) - 1],
        file.line_starts[last_line(statements[-1])],
    )
    text = text and _laid_out(syntax, statements[0], text)
    return Edit(file.path, start, end, text if file.text[end - 1] in "\r\n" else text.rstrip("\r\n"))


def remove(syntax: Syntax, statements: Sequence[ast.stmt]) -> Edit:
    return replace_statements(syntax, statements, "")


def remove_decorator(syntax: Syntax, decorator: ast.expr) -> Edit:
    starts = syntax.file.line_starts
    return Edit(syntax.file.path, starts[decorator.lineno - 1], starts[decorator.end_lineno or 0], "")


def wrap(syntax: Syntax, statement: ast.stmt, header: str) -> Edit:
    return replace_statements(
        syntax, [statement], f"{header}\n{indented(source_of(syntax, [statement]), indent_unit(syntax))}"
    )


def module_name(syntax: Syntax, module: str) -> tuple[str, tuple[Edit, ...]]:
    """The name under which the file knows a module, and the import to add if it does not."""
    for node in syntax.tree.body:
        for alias in node.names if isinstance(node, ast.Import) else ():
            if alias.name == module or (not alias.asname and alias.name.startswith(module + ".")):
                return alias.asname or module, ()
    body = syntax.tree.body
    first = next(node for node in body if not _must_come_first(node, body))
    return module, (insert_before(syntax, first, f"import {module}"),)


def _must_come_first(node: ast.stmt, body: list[ast.stmt]) -> bool:
    is_docstring = node is body[0] and isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or (isinstance(node, ast.ImportFrom) and node.module == "__future__")


def is_training_call(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and called_name(statement.value) in TRAINING_CALLS


def end_of_step(syntax: Syntax, statement: ast.stmt) -> ast.stmt:
    """The last of the training calls that directly follow a backward."""
    for later in syntax.following(statement):
        if not is_training_call(later):
            break
        statement = later
    return statement
