"""Turns `+=`, `relu_()` and `inplace=True` into operations that make a new tensor."""

import ast
from collections.abc import Iterator

import libcst as cst

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, called_name, dotted, is_true, keyword, last_name, parameters_of
from ...faults.illegal_write.rule import EXPANDED, UNBATCHED
from ...faults.overwritten.rule import OVERWRITTEN
from ...probe.vocabulary import Role
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import (
    chained,
    drop_keyword,
    insert_at,
    parenthesized,
    replace,
    rewrite,
    rewrite_statement,
    set_keyword,
    start_of,
)
from ..editing.flags import set_by_caller

TITLE = "write out of place"
# Dropping the underscore from these does not give the same operation out of place.
WITHOUT_TWIN = {"zero_", "fill_", "copy_", "normal_", "uniform_", "random_", "set_", "resize_", "requires_grad_"}
RESHAPING = ("squeeze_", "unsqueeze_", "transpose_", "t_")
SUMS = (ast.Add, ast.Sub)
TIGHTER_THAN_SUMS = (ast.Mult, ast.Div, ast.MatMult, ast.FloorDiv, ast.Mod, ast.Pow)
# Ranks on either side of that of `clone_read`.
BEFORE_THE_CLONE = 10
AFTER_THE_CLONE = 30


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    if finding.facts.get("reading") == "update":
        return
    if finding.facts.get("writer") == "broadcast":
        return
    yield from inplace_off(finding, project)
    yield from at(finding, project, "written")


def inplace_off(finding: Finding, project: Project) -> Iterator[Candidate]:
    for role in ("module", "written"):
        for edit in set_by_caller(project, finding.stack(role), "inplace", "False"):
            yield Candidate("turn `inplace` off", (edit,), 14)
    for edit in _settings_off(finding, project):
        yield Candidate("turn `inplace` off", (edit,), 15)


def at(finding: Finding, project: Project, role: Role) -> Iterator[Candidate]:
    """For the operation that has this role in the finding, if it is a write."""
    for syntax, writer in project.find(finding.stack(role)[:1]):
        if isinstance(writer, ast.Expr):
            writer = writer.value
        if isinstance(writer, ast.AugAssign):
            yield from _out_of_place_assignment(finding, project, syntax, writer)
        elif isinstance(writer, ast.Call):
            yield from _out_of_place_call(finding, syntax, writer)


def has_twin(name: str) -> bool:
    """Whether a method writes in place, and does the same out of place without its underscore."""
    return name.endswith("_") and name not in WITHOUT_TWIN


def to_twin(syntax: Syntax, call: ast.Call) -> Edit:
    """`x.relu_()` to `x.relu()`."""
    return replace(syntax, call.func, syntax.text(call.func).removesuffix("_"))


def _out_of_place_assignment(
    finding: Finding, project: Project, syntax: Syntax, writer: ast.AugAssign
) -> Iterator[Candidate]:
    if not _indexes_the_tensor(finding, project, writer.target):
        edit = _plain_assignment(syntax, writer)
        yield Candidate(TITLE, (edit,), _rank(finding, syntax, writer, writer.target))
    elif _saves_itself(finding, syntax, writer):
        # `x[i] = x[i] ** 2` still writes to `x`, and so over the operand that it now saves.
        edit = _plain_assignment(syntax, writer, "clone")
        yield Candidate("compute on a copy of the slice", (edit,), AFTER_THE_CLONE)


def _indexes_the_tensor(finding: Finding, project: Project, target: ast.expr) -> bool:
    """Whether the run shows that the `x` of `x[i]` is the overwritten tensor, and no list that holds it."""
    if finding.kind != OVERWRITTEN or not isinstance(target, ast.Subscript):
        return False
    if finding.facts.get("writer") == "__setitem__":
        return True
    sites = (*finding.expressions("results"), *finding.expressions("aliases"))
    return any(node is target.value for _, node, _ in project.expressions(sites))


def _saves_itself(finding: Finding, syntax: Syntax, writer: ast.AST) -> bool:
    return any(syntax.span(writer).contains(span) for span in finding.stack("saved"))


def _rank(finding: Finding, syntax: Syntax, writer: ast.AST, target: ast.expr) -> int:
    """Ranks the edit before `clone_read` only where no caller can rely on the write, and a clone would be a detour."""
    # Out of place this gives a view, and a slice or a result that it reshapes has no other name.
    if called_name(writer) in RESHAPING and not dotted(target):
        return BEFORE_THE_CLONE
    # `x[i] = x[i] + y` is refused like `x[i] += y`, unless `x` is a list.
    if isinstance(target, ast.Subscript) and finding.kind in (EXPANDED, UNBATCHED):
        return AFTER_THE_CLONE
    base = target.value if isinstance(target, ast.Subscript) else target
    is_local = isinstance(base, ast.Name) and base.id not in parameters_of(syntax.scope(writer))
    saves_itself = _saves_itself(finding, syntax, writer)
    clone_is_a_detour = finding.facts.get("output") or saves_itself or finding.kind != OVERWRITTEN
    if is_local and clone_is_a_detour:
        return BEFORE_THE_CLONE
    return AFTER_THE_CLONE


def _plain_assignment(syntax: Syntax, writer: ast.AugAssign, *methods: str) -> Edit:
    """`x += y` to `x = x + y`, or to `x = x.method() + y`."""

    def change(node: cst.AugAssign) -> cst.Assign:
        # libcst calls the operator of `+=` AddAssign, and that of `+` Add.
        operator = getattr(cst, type(node.operator).__name__.removesuffix("Assign"))()
        right = node.value if _value_binds_tighter(writer) else parenthesized(node.value)
        operation = cst.BinaryOperation(chained(node.target, *methods), operator, right)
        return cst.Assign([cst.AssignTarget(node.target)], operation)

    return rewrite_statement(syntax, writer, change)


def _value_binds_tighter(writer: ast.AugAssign) -> bool:
    value = writer.value
    if isinstance(value, ast.BinOp):
        return isinstance(writer.op, SUMS) and isinstance(value.op, TIGHTER_THAN_SUMS)
    return isinstance(value, ast.UnaryOp | ast.Constant)


def _out_of_place_call(finding: Finding, syntax: Syntax, call: ast.Call) -> Iterator[Candidate]:
    target = _written_by(syntax, call)
    if target is None:
        return
    name = called_name(call)
    if keyword(call, "inplace") is not None:
        edit = drop_keyword(syntax, call, "inplace")
    elif has_twin(name):
        edit = to_twin(syntax, call)
    else:
        return

    rank = _rank(finding, syntax, call, target)
    statement = syntax.statement(call)
    starts_statement = syntax.text(statement).startswith(syntax.text(call))
    drops_its_result = isinstance(statement, ast.Expr) and starts_statement
    if not drops_its_result:
        yield Candidate(TITLE, (edit,), rank)
    elif dotted(target) or isinstance(target, ast.Subscript):
        assignment = insert_at(syntax, start_of(syntax, statement), f"{syntax.text(target)} = ")
        yield Candidate(TITLE, (assignment, edit), rank)


def _written_by(syntax: Syntax, call: ast.Call) -> ast.expr | None:
    """`x` in `torch.relu_(x)` or in `x.relu_()`."""
    is_imported_function = bool(syntax.qualified(call.func))
    if is_imported_function and call.args:
        return call.args[0]
    if isinstance(call.func, ast.Attribute):
        return call.func.value
    return None


def _settings_off(finding: Finding, project: Project) -> Iterator[Edit]:
    """For a module that writes in place, where it was told to."""
    setter = finding.stack("module")[:1]
    for syntax, node in project.find(setter):
        if value := _assigned_to_inplace(syntax, node):
            yield replace(syntax, value, "False")
            return
    for syntax, call in project.calls(setter, ""):
        yield from _inplace_off(syntax, call)


def _assigned_to_inplace(syntax: Syntax, node: ast.AST) -> ast.expr | None:
    """The value in `layer.inplace = value` or in `setattr(layer, "inplace", value)`."""
    if isinstance(node, ast.Attribute):
        node = syntax.statement(node)
    elif isinstance(node, ast.Expr):
        node = node.value
    match node:
        case ast.Assign(targets=targets) if all(last_name(target) == "inplace" for target in targets):
            return node.value
        case ast.Call(func=ast.Name(id="setattr"), args=[_, ast.Constant(value="inplace"), value]):
            return value
    return None


def _inplace_off(syntax: Syntax, constructor: ast.Call) -> Iterator[Edit]:
    """One edit for each way in which the module may have been given `inplace`."""
    setting = keyword(constructor, "inplace")
    if is_true(setting):
        yield drop_keyword(syntax, constructor, "inplace")
        return
    if setting is not None:
        yield set_keyword(syntax, constructor, "inplace", "False")
        return

    positional = constructor.args
    if positional and is_true(positional[-1]):
        yield replace(syntax, positional[-1], "False")
    for argument in constructor.keywords:
        if argument.arg is None:  # `**options`
            yield rewrite(syntax, argument.value, _with_inplace_off)
    if positional and "inplace" in syntax.text(positional[-1]):
        yield replace(syntax, positional[-1], "False")


def _with_inplace_off(options: cst.BaseExpression) -> cst.Dict:
    inplace_off = cst.DictElement(cst.SimpleString('"inplace"'), cst.Name("False"))
    return cst.Dict([cst.StarredDictElement(options), inplace_off])
