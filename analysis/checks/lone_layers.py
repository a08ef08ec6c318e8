"""Runs each layer's `forward` by itself, and then a backward, so that it needs no caller.

Its first input is taken to require grad, which no source says. So what it shows is a suspicion.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...faults.illegal_write.rule import EXPANDED, LEAF, VIEW
from ...faults.overwritten.rule import OVERWRITTEN
from ...source.text import SourceFile
from ..flow import autograd
from ..flow.attributes import defined
from ..flow.backward import backward
from ..flow.entries import SMALL_BUDGET, run_from, start_function
from ..flow.evidence import Sighting
from ..flow.graph import AbstractNode, AbstractTensor
from ..flow.interpreter import Interpreter
from ..flow.modules import is_module
from ..flow.names import module_attribute
from ..flow.project import ModuleIndex
from ..flow.values import UNKNOWN, Arguments, Class, Table, UserFunction, Value, members_of
from ..syntax import last_name, lines_of, methods_of, positional_of, statements_in

# Only a write can make every backward fail, so a layer without one is not run.
WRITE = re.compile(r"[-+*/]= |[^\W_]_\(|\] *=[^=]|[-+*/]=\w|inplace *= *True|(?:LU|Dropout\w*)\(.*True")
KINDS = (OVERWRITTEN, LEAF, VIEW, EXPANDED)


def sightings(project: ModuleIndex) -> Iterator[Sighting]:
    for file in project.sources.values():
        for layer, forward in _layers(file):
            run = run_from(project, file, partial(_start_built, layer=layer))
            if forward not in run.entered:
                run = run_from(project, file, partial(_start_unbuilt, forward=forward))
            for sighting in run.evidence:
                if sighting.certain and sighting.kind in KINDS:
                    # The backward is nowhere in the source.
                    stacks = {role: place for role, place in sighting.stacks.items() if role != "read"}
                    yield replace(sighting, stacks=stacks, certain=False)


def _layers(file: SourceFile) -> Iterator[tuple[ast.ClassDef, ast.FunctionDef]]:
    if "def forward(" not in file.text or "torch" not in file.text or not WRITE.search(file.text):
        return
    functions = (node for node in file.tree.body if isinstance(node, ast.FunctionDef))
    writers = [f"{function.name}(" for function in functions if WRITE.search(lines_of(function, file))]
    for node in statements_in(file.tree):
        if isinstance(node, ast.ClassDef) and (forward := _forward_of(node)):
            text = lines_of(node, file)
            if WRITE.search(text) or any(writer in text for writer in writers):
                yield node, forward


def _forward_of(layer: ast.ClassDef) -> ast.FunctionDef | None:
    # A custom Function's forward runs without a graph, and so may one with a decorator.
    if not layer.bases or any(last_name(base).endswith("Function") for base in layer.bases):
        return None
    forward = methods_of(layer).get("forward")
    return forward if forward and len(forward.args.args) > 1 and not forward.decorator_list else None


def _start_built(run: Interpreter, layer: ast.ClassDef) -> None:
    """With the layer as its constructor builds it by default."""
    run.heap.budget = SMALL_BUDGET
    file = run.scope.file
    if layer not in file.tree.body:
        return
    run.node = layer.bases[0]  # The calls that follow need a place, and the source has none.
    kind = module_attribute(run, file.path.with_suffix(""), layer.name)
    if not isinstance(kind, Class):
        return
    with run.muting():
        module = run.call(kind, Arguments((), _required(defined(kind, "__init__"), skipped=1)))
    forward = defined(kind, "forward")
    if is_module(module) and isinstance(forward, UserFunction):
        arguments = Arguments((module, _input(run)), _required(forward, skipped=2))
        _differentiate(run, run.call(forward, arguments))


def _start_unbuilt(run: Interpreter, forward: ast.FunctionDef) -> None:
    """With nothing known of `self`, as where a base class is from another library."""
    run.heap.budget = SMALL_BUDGET
    _differentiate(run, start_function(run, forward, {forward.args.args[1].arg: _input(run)}))


def _required(function: Value, skipped: int) -> dict[str, Value]:
    """Unknown values for the parameters that have no default, after the first few."""
    if not isinstance(function, UserFunction):
        return {}
    parameters = [*positional_of(function.node)[skipped:], *function.node.args.kwonlyargs]
    return {parameter.arg: UNKNOWN for parameter in parameters if parameter.arg not in function.defaults}


def _input(run: Interpreter) -> AbstractTensor:
    """The result of an earlier layer that has saved nothing."""
    tensor = autograd.fresh(run, dense=True, grad=True)
    tensor.node = AbstractNode(run.here())
    return tensor


def _differentiate(run: Interpreter, output: Value) -> None:
    members = output.entries.values() if isinstance(output, Table) else members_of(output) or (output,)
    roots = tuple(each for each in members if isinstance(each, AbstractTensor) and each.requires_grad)
    backward(run, Arguments((roots,)))
