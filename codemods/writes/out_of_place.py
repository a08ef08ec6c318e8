"""Turns `+=`, `relu_()` and `inplace=True` into operations that make a new tensor."""

import ast
from collections.abc import Iterator

import libcst as cst

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted, is_true, keyword, parameters_of
from ...faults.overwritten.rule import OVERWRITTEN
from ...probe.protocol import Role
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import drop_keyword, parenthesized, replace, rewrite, rewrite_statement, set_keyword

TITLE = "write out of place"
WITHOUT_TWIN = {"zero_", "fill_", "copy_", "normal_", "uniform_", "random_", "set_", "resize_", "requires_grad_"}
SUMS, PRODUCTS = (ast.Add, ast.Sub), (ast.Mult, ast.Div, ast.MatMult, ast.FloorDiv, ast.Mod)


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("reading") in ("update", "scratch") or finding.facts.get("writer") == "broadcast":
        return
    for syntax, call in project.calls(finding.stack("module")[:1], ""):
        yield from (Candidate("turn `inplace` off", (edit,), 15) for edit in _inplace_off(syntax, call))
    yield from at(finding, project, "written")


def at(finding: Finding, project: Project, role: Role) -> Iterator[Candidate]:
    """For the operation that has this role in the finding, if it is a write."""
    for syntax, writer in project.find(finding.stack(role)[:1]):
        writer = writer.value if isinstance(writer, ast.Expr) else writer
        if isinstance(writer, ast.AugAssign):
            yield Candidate(TITLE, (_assign(syntax, writer),), _rank(finding, syntax, writer, writer.target))
        elif isinstance(writer, ast.Call):
            yield from _out_of_place_call(finding, syntax, writer)


def _rank(finding: Finding, syntax: Syntax, writer: ast.AST, target: ast.expr) -> int:
    """Before the clone only where no caller can rely on the write, and the clone would be a detour."""
    base = target.value if isinstance(target, ast.Subscript) else target
    is_local = isinstance(base, ast.Name) and base.id not in parameters_of(syntax.scope(writer))
    saves_itself = any(syntax.span(writer).contains(span) for span in finding.stack("saved"))
    return 10 if is_local and (finding.facts.get("output") or saves_itself or finding.kind != OVERWRITTEN) else 30


def _assign(syntax: Syntax, writer: ast.AugAssign) -> Edit:
    value = writer.value
    binds_tighter = isinstance(value, ast.UnaryOp) or (
        isinstance(value, ast.BinOp) and isinstance(writer.op, SUMS) and isinstance(value.op, (*PRODUCTS, ast.Pow))
    )

    def change(node: cst.AugAssign) -> cst.Assign:
        operator = getattr(cst, type(node.operator).__name__.removesuffix("Assign"))()
        right = node.value if binds_tighter or isinstance(value, ast.Constant) else parenthesized(node.value)
        return cst.Assign([cst.AssignTarget(node.target)], cst.BinaryOperation(node.target, operator, right))

    return rewrite_statement(syntax, writer, change)


def _out_of_place_call(finding: Finding, syntax: Syntax, call: ast.Call) -> Iterator[Candidate]:
    name, function = called_name(call), call.func
    is_function = bool(syntax.qualified(function))
    target = (
        call.args[0] if is_function and call.args else function.value if isinstance(function, ast.Attribute) else None
    )
    if target is None:
        return
    if keyword(call, "inplace") is not None:
        edit = drop_keyword(syntax, call, "inplace")
    elif name.endswith("_") and name not in WITHOUT_TWIN:
        edit = replace(syntax, function, syntax.text(function)[:-1])
    else:
        return
    statement, rank = syntax.statement(call), _rank(finding, syntax, call, target)
    is_whole_statement = isinstance(statement, ast.Expr) and syntax.text(statement).startswith(syntax.text(call))
    if not is_whole_statement:
        yield Candidate(TITLE, (edit,), rank)
    elif dotted(target) or isinstance(target, ast.Subscript):
        start = syntax.file.offset(statement.lineno, statement.col_offset)
        yield Candidate(TITLE, (Edit(syntax.file.path, start, start, f"{syntax.text(target)} = "), edit), rank)


def _inplace_off(syntax: Syntax, call: ast.Call) -> Iterator[Edit]:
    setting = keyword(call, "inplace")
    if setting is not None:
        yield (
            drop_keyword(syntax, call, "inplace") if is_true(setting) else set_keyword(syntax, call, "inplace", "False")
        )
    elif call.args and is_true(call.args[-1]):
        yield replace(syntax, call.args[-1], "False")
    for options in (found.value for found in call.keywords if found.arg is None and setting is None):
        yield rewrite(syntax, options, _with_inplace_off)
    if call.args and setting is None and "inplace" in syntax.text(call.args[-1]):
        yield replace(syntax, call.args[-1], "False")


def _with_inplace_off(options: cst.BaseExpression) -> cst.Dict:
    return cst.Dict(
        [cst.StarredDictElement(options), cst.DictElement(cst.SimpleString('"inplace"'), cst.Name("False"))]
    )
