"""Keeps an operation's input off its singular point."""

import ast
from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.syntax import Syntax, argument, called_name, dotted
from ...faults.nonfinite.rule import UNDEFINED
from ...probe.torch_facts import STATISTICS
from ...source.text import Edit
from ..candidate import Candidate, Project
from ..editing.expressions import atom, replace
from ..editing.operands import Application, application, named, with_suffix
from ..editing.statements import module_name

TITLE = "keep the input off the singular point"
EXACTLY = "send no gradient through the singular point"
AT_ZERO = ("sqrt", "rsqrt", "pow", "log", "log2", "log10", "reciprocal", "div", "xlogy", "kl_div")
SINGULAR_IN_THE_SECOND = ("div", "reciprocal", "xlogy", "kl_div")
AT_ONE = ("acos", "asin", "atanh", "erfinv")
# What is added to a sum of squares is its root's square, so these are very small. Half precision has neither.
TINY = {"float16": ("1e-7",)}
OTHERWISE = ("1e-12", "1e-30")
CLAMPS = ("clamp", "clamp_min", "clip")
EDGES = ("0", "0.0", "1", "1.0")
LARGEST_EXPONENT = {"float16": "10", "float64": "700"}


def propose(finding: Finding, project: Project) -> Iterator[Candidate]:
    name = finding.facts.get("user", "")
    dtype = finding.facts.get("dtype", "float32")
    for syntax, node in project.find(finding.stack("used")[:1]):
        applied = application(syntax, node)
        if applied is None:
            continue
        if name in STATISTICS and finding.kind == UNDEFINED and isinstance(node, ast.Call):
            yield Candidate("take it as zero", (with_suffix(syntax, node, ".nan_to_num()"),), 11)
            continue
        yield from _cleaned(syntax, applied, finding.facts.get("positions", ()), name)
        if name == "entry" and isinstance(node, ast.BinOp):
            yield from _kept_as_nan(syntax, node, applied.tensors_at(finding.facts.get("positions", ())))
        is_second = name in SINGULAR_IN_THE_SECOND and len(applied.operands) > 1
        operand = applied.operands[1 if is_second else 0]
        for rank, suffix in enumerate(_clamps(name, dtype, finding.facts.get("value"))):
            yield Candidate(TITLE, _clamped(syntax, operand, suffix), 20 + rank)
        if square := _square(syntax, name, applied):
            yield Candidate(TITLE, (replace(syntax, node, f"{square}.clamp(min=1e-12).sqrt()"),), 20)
        if name in ("atan2", "hypot"):
            yield Candidate(EXACTLY, tuple(_off_the_origin(syntax, *applied.operands[:2])), 30)
        for rank, edits in enumerate(_exact_guards(syntax, name, operand)):
            yield Candidate(EXACTLY, edits, 30 + rank)


def _clamped(syntax: Syntax, operand: ast.expr, suffix: str) -> tuple[Edit, ...]:
    """An operand that is clamped to the very edge, as by `.clamp(-1, 1)`, gets tighter bounds and no second clamp."""
    statement = syntax.statement(operand)
    if isinstance(statement, ast.AugAssign) and operand is statement.target:
        target = syntax.text(operand)
        return (replace(syntax, statement, f"{target} = {target}{suffix}.pow({syntax.text(statement.value)})"),)

    guard = ast.parse(f"x{suffix}", mode="eval").body
    if isinstance(operand, ast.Call) and isinstance(guard, ast.Call) and called_name(operand).rstrip("_") in CLAMPS:
        first = int(syntax.qualified(operand.func).startswith("torch."))
        edits = []
        for position, side in enumerate(("min", "max")):
            wanted, present = argument(guard, position, side), argument(operand, first + position, side)
            if wanted and not (present and ast.unparse(present).lstrip("-") in EDGES):
                break
            if wanted and present:
                edits.append(replace(syntax, present, ast.get_source_segment(f"x{suffix}", wanted) or ""))
        else:
            if edits:
                return tuple(edits)
    return (with_suffix(syntax, operand, suffix),)


def _square(syntax: Syntax, name: str, applied: Application) -> str | None:
    """Code for the square of an operation that takes a root inside, where no guard can reach it."""
    operand = atom(syntax.text(applied.operands[0]))
    if name == "std":
        return f"{operand}.var({', '.join(applied.others(syntax))})"
    if name == "norm":
        # After the operand comes the order of the norm.
        options = [syntax.text(each) for each in applied.operands[2:]]
        options += [syntax.text(each) for each in applied.keywords if each.arg not in ("p", "ord")]
        return f"{operand}.square().sum({', '.join(options)})"
    return None


def _clamps(name: str, dtype: str, exponent: float | None) -> list[str]:
    tiny = TINY.get(dtype, OTHERWISE)
    if name == "div" and dtype.startswith(("int", "uint")):
        # A count, as of the tokens under a mask.
        return [".clamp(min=1)"]
    if name in AT_ZERO:
        floors = [f".clamp(min={number})" for number in tiny]
        # A small root of a small number is not small. `relu` gives exactly zero, and passes no gradient there.
        may_be_small_root = name == "pow" and (exponent is None or 0 < exponent < 0.5)
        return [".relu()", *reversed(floors)] if may_be_small_root else floors
    margin = {"float16": "1e-3", "bfloat16": "1e-2", "float64": "1e-15"}.get(dtype, "1e-7")
    if name in AT_ONE:
        return [f".clamp(-1 + {margin}, 1 - {margin})"]
    if name in ("exp", "expm1", "sinh", "cosh"):
        return [f".clamp(max={LARGEST_EXPONENT.get(dtype, '80')})"]
    bounds = {
        "acosh": f".clamp(min=1 + {margin})",
        "log1p": f".clamp(min=-1 + {margin})",
        "logit": f".clamp({margin}, 1 - {margin})",
    }
    return [bounds[name]] if name in bounds else []


def _cleaned(syntax: Syntax, applied: Application, positions: list[int], name: str) -> Iterator[Candidate]:
    """For an operand that is not finite itself, where its elements count for nothing."""
    if name in ("softmax", "log_softmax"):
        yield Candidate(TITLE, (with_suffix(syntax, applied.operands[0], ".clamp(min=-1e9)"),), 10)
        return
    for tensor in applied.tensors_at(positions):
        if not isinstance(getattr(tensor, "ctx", None), ast.Store):
            edit = with_suffix(syntax, tensor, ".nan_to_num(0, 0, 0)")
            yield Candidate("zero the elements that are masked, before the operation", (edit,), 12)


def _kept_as_nan(syntax: Syntax, operation: ast.BinOp, labels: list[ast.expr]) -> Iterator[Candidate]:
    """For a program that finds the missing labels by their NaN further on, as `nanmean` does."""
    for label in filter(dotted, labels):
        edit = with_suffix(syntax, operation, f'.masked_fill({syntax.text(label)}.isnan(), float("nan"))')
        yield Candidate("send no gradient through the missing labels", (edit,), 13)


def _exact_guards(syntax: Syntax, name: str, operand: ast.expr) -> Iterator[tuple[Edit, ...]]:
    """These change no value at all."""
    templates = []
    if name in ("div", "reciprocal"):
        templates = ["{x}.masked_fill({x} == 0, 1)"]
    elif name in ("softmax", "log_softmax"):
        templates = ['{x}.masked_fill({x}.isneginf(), float("-inf"))']
    elif name in AT_ZERO:
        templates = ["{torch}.where({x} > 0, {x}, 0)", "{torch}.where({x} > 0, {x}, {x}.detach())"]
    elif name in AT_ONE:
        templates = ["{torch}.where({x}.abs() < 1, {x}, {x}.detach().sign())"]
    elif name in ("norm", "angle"):
        templates = ["{torch}.where({x} != 0, {x}, 0)"]
    for template in templates:
        torch, imports = module_name(syntax, "torch")
        text, assignment = named(syntax, operand, "operand")
        yield (*imports, *assignment, replace(syntax, operand, template.format(x=text, torch=torch)))


def _off_the_origin(syntax: Syntax, *operands: ast.expr) -> Iterator[Edit]:
    torch, imports = module_name(syntax, "torch")
    yield from imports
    texts = [atom(syntax.text(operand)) for operand in operands]
    is_off = " | ".join(f"({text} != 0)" for text in texts)
    for operand, text in zip(operands, texts, strict=True):
        yield replace(syntax, operand, f"{torch}.where({is_off}, {text}, {text}.detach())")
