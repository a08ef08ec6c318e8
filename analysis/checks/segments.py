"""Finds a checkpointed closure that reads a loop's variable.

    for layer in layers:
        x = checkpoint(lambda x: layer(x), x)

When the backward calls the closures again, each of them gets the last layer.
"""

import ast
import re
from collections.abc import Iterator

from ...faults.checkpoint.rule import OTHER_RECOMPUTATION
from ...source.text import SourceFile
from ..flow.evidence import Sighting
from ..flow.graph import Moment
from ..flow.machine import Machine
from ..flow.optimizers import CHECKPOINT
from ..flow.values import UserFunction
from ..index import Index, index_of
from ..slicing import feeding
from ..syntax import (
    Closure,
    Comprehension,
    called_name,
    calls_in,
    names_bound,
    names_read,
    parameters_of,
    statements_in,
    words_in,
)
from .control import conditions, has_jump, is_single, may_be_unrecorded, may_expect_error
from .effects import is_foreign, is_inert, may_touch_gradients
from .timeline import Timeline

Repetition = ast.For | Comprehension


def calls_to_reach(file: SourceFile) -> Iterator[ast.Call]:
    """The text is searched first, which spares indexing the files that checkpoint no closure."""
    text = file.text
    for callee in ("checkpoint", *re.findall(r"checkpoint as (\w+)", text)) if "checkpoint" in text else ():
        given = re.findall(rf"{callee}\(\s*(?:function *= *)?(\w+)", text)
        if any(first == "lambda" or f" def {first}(" in text or f"{first} = lambda" in text for first in given):
            index = index_of(file)
            yield from (call for call in index.calls_named(callee) if index.qualified(call.func) == CHECKPOINT)


def sightings(run: Machine) -> Iterator[Sighting]:
    for event, *_ in Timeline(run.log).visits("checkpoint"):
        closure = event.call.get(0, "function")
        if not isinstance(closure, UserFunction) or not isinstance(closure.node, Closure):
            continue
        # A helper may stand between the loop and `checkpoint`, and may choose the passes on which to call that.
        may_skip = False
        for frame in event.place.stack():
            index = index_of(frame.file)
            scope = index.syntax.scope(frame.node)
            if may_be_unrecorded(index, frame.node) or may_expect_error(index, frame.node):
                break
            if index.syntax.is_within(closure.node, scope):
                yield from _stale_reads(index, frame, closure.node, may_skip)
                break
            if may_touch_gradients(index, scope):
                break
            may_skip |= any(isinstance(node, ast.If | ast.IfExp) for node in ast.walk(scope))


def _stale_reads(index: Index, call: Moment, closure: Closure, may_skip: bool) -> Iterator[Sighting]:
    for loop in index.syntax.around(call.node):
        if not isinstance(loop, Repetition):
            continue
        if _may_differentiate(index, loop):
            return
        reads = _late_reads(index, closure, loop)
        if reads and _moves_on(index, loop):
            # A branch may pick the last pass alone.
            is_picked = may_skip or words_in(*conditions(index, call.node, loop)) & set(names_bound(loop))
            certain = not is_picked and any(_shapes_gradient(index, read, closure) for read in reads)
            yield Sighting(OTHER_RECOMPUTATION, {"segment": call}, certain=certain)
            return


def _headers(loop: Repetition) -> list[ast.For] | list[ast.comprehension]:
    return [loop] if isinstance(loop, ast.For) else loop.generators


def _may_differentiate(index: Index, loop: Repetition) -> bool:
    """Whether a backward may run before the variable changes."""
    if isinstance(loop, ast.GeneratorExp) and called_name(index.parents[loop]) not in ("sum", "list", "tuple"):
        return True
    if may_touch_gradients(index, loop):
        return True
    for call in calls_in(loop):
        is_for_effect = isinstance(index.parents[call], ast.Expr)
        if is_foreign(index, call) or (is_for_effect and not is_inert(index, call)):
            return True
    return False


def _moves_on(index: Index, loop: Repetition) -> bool:
    """Whether the loop's variable certainly has another value by the end of the loop."""
    if has_jump(loop):
        return False
    for header in _headers(loop):
        if is_single(index, header.iter) or getattr(header, "ifs", None):
            return False
    return not _may_be_tied(index, loop)


def _may_be_tied(index: Index, loop: Repetition) -> bool:
    """Whether the loop may go over one layer again and again, as in `[layer] * 4`."""
    variables = [node for node in ast.walk(loop) if isinstance(node, ast.Name | ast.Attribute)]
    origins = {origin for variable in variables for origin in index.origins(variable)}
    origins.update(header.iter for header in _headers(loop))
    for origin in origins:
        for node in ast.walk(origin) if isinstance(origin, ast.expr) else ():
            match node:
                case ast.BinOp(left=ast.List() | ast.Tuple(), op=ast.Mult()):
                    return True
                case ast.ListComp(elt=ast.Name() | ast.Attribute()) | ast.GeneratorExp(elt=ast.Name()):
                    return True
                case ast.List(elts=[first, second, *_]) | ast.Tuple(elts=[first, second, *_]):
                    if not isinstance(first, ast.Call) and ast.dump(first) == ast.dump(second):
                        return True
    return False


def _late_reads(index: Index, closure: Closure, loop: Repetition) -> list[ast.Name]:
    """Where the closure reads a variable of the loop, or a member that such a variable picks."""
    targets = [node for header in _headers(loop) for node in ast.walk(header.target) if isinstance(node, ast.Name)]
    counters = {target.id for target in targets}
    for statement in loop.body if isinstance(loop, ast.For) else ():
        match statement:
            case ast.Assign(targets=[ast.Name() as target], value=ast.Subscript(slice=position)):
                if counters.intersection(names_read(position)):
                    targets.append(target)

    reads = []
    for target in targets:
        # The defaults of the closure are read at once.
        inside = [mention for mention in index.mentions(target) if _is_in_body(index, mention, closure)]
        reads += [mention for mention in inside if isinstance(mention, ast.Name)]
    return reads


def _is_in_body(index: Index, node: ast.AST, closure: Closure) -> bool:
    return index.syntax.is_within(node, closure) and not index.syntax.is_within(node, closure.args)


def _shapes_gradient(index: Index, read: ast.Name, closure: Closure) -> bool:
    """Whether it picks what is called, or is a factor. A term that is only added, or a label, changes no gradient."""
    if isinstance(closure, ast.FunctionDef) and index.syntax.statement(read) not in _computation(closure):
        return False
    node: ast.AST = read
    while isinstance(index.parents[node], ast.Attribute | ast.Subscript):
        node = index.parents[node]
    parent = index.parents[node]
    if isinstance(parent, ast.BinOp):
        other = parent.right if parent.left is node else parent.left
        is_factor = isinstance(parent.op, ast.Mult | ast.Div | ast.MatMult | ast.Pow)
        return is_factor and _depends_on_input(other, closure)
    call = index.call_of(node)
    return call is not None and any(_depends_on_input(given, closure) for given in call.args)


def _computation(function: ast.FunctionDef) -> list[ast.stmt]:
    statements = list(statements_in(function))
    returns = [statement for statement in statements if isinstance(statement, ast.Return)]
    return [*returns, *(source for result in returns for source in feeding(statements, result))]


def _depends_on_input(value: ast.expr, closure: Closure) -> bool:
    computation = feeding(closure.body, value) if isinstance(closure, ast.FunctionDef) else []
    return bool(words_in(value, *computation).intersection(parameters_of(closure)))
