"""Computes in torch what the program computes in numpy from a value that has a graph."""

import ast
from collections.abc import Iterator

import libcst as cst

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, names_bound, names_read, statements_in
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import parenthesized, rewrite, with_keyword
from ..editing.statements import module_name

RENAMED = {"concatenate": "cat", "power": "pow", "max": "amax", "min": "amin", "expand_dims": "unsqueeze"}
KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "a_min": "min", "a_max": "max", "ddof": "correction"}
WRAPPERS = ("float", "array", "asarray", "tensor", "as_tensor", "from_numpy")
LEAVING = ("numpy", "cpu", "item")


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    for syntax, node in list(project.find(finding.stack("used")))[:1]:
        torch, imports = module_name(syntax, "torch")
        aliases = {name for name, module in syntax.imports.items() if module == "numpy"}
        edits = list(_translations(syntax, syntax.statement(node), aliases, torch))
        yield Candidate("compute it in torch", (*imports, *edits), 62, "reconnected")


def _translations(syntax: Syntax, first: ast.stmt, aliases: set[str], torch: str) -> Iterator[Edit]:
    """Of the statement at which the value leaves torch, and of the later ones that use what comes of it."""
    arrays: set[str] = set()
    for statement in statements_in(syntax.scope(first)):
        value = getattr(statement, "value", None)
        is_derived = statement.lineno > first.lineno and not arrays.isdisjoint(names_read(statement))
        if (statement is first or is_derived) and not isinstance(statement, ast.Expr) and value is not None:
            translator = _Translator(aliases, torch, None if statement is first else arrays)
            yield rewrite(syntax, value, translator.translate)
            arrays.update(names_bound(statement))


class _Translator(cst.CSTTransformer):
    def __init__(self, aliases: set[str], torch: str, arrays: set[str] | None) -> None:
        self.aliases, self.torch = aliases, torch
        self.arrays = arrays  # a call that reads none of these is left alone

    def translate(self, expression: cst.BaseExpression) -> cst.BaseExpression:
        return cst.ensure_type(expression.visit(self), cst.BaseExpression)

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        code = cst.Module([]).code_for_node
        if self.arrays is not None and self.arrays.isdisjoint(names_read(ast.parse(f"({code(original_node)})"))):
            return updated_node
        function, arguments = updated_node.func, updated_node.args
        head, *path = code(function).split(".")
        if isinstance(function, cst.Attribute) and path[-1] in LEAVING and not arguments:
            return function.value
        if arguments and [head, *path][-1] in WRAPPERS:
            return parenthesized(arguments[0].value)
        if head not in self.aliases or "(" in code(function):
            return updated_node
        name = ".".join([self.torch, *path[:-1], RENAMED.get(path[-1], path[-1])])
        call = updated_node.with_changes(func=cst.parse_expression(name), args=list(map(_keyword, arguments)))
        # numpy's default is the biased estimate, and torch's is not.
        is_biased = path[-1] in ("std", "var") and "correction" not in code(call)
        return with_keyword(call, "correction", "0") if is_biased else call


def _keyword(argument: cst.Arg) -> cst.Arg:
    if argument.keyword and argument.keyword.value in KEYWORDS:
        return argument.with_changes(keyword=cst.Name(KEYWORDS[argument.keyword.value]))
    return argument
