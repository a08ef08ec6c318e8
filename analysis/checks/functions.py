"""Custom Functions that break their contract with autograd."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ...faults.function.rule import NOT_DIRTY, WRITES_GRADIENT, WRONG_COUNT
from ...source.text import SourceFile
from ..flow import autograd
from ..flow.definitions import AUTOGRAD_FUNCTIONS
from ..flow.entries import SMALL_BUDGET, run_from, start_function
from ..flow.evidence import Sighting
from ..flow.graph import AbstractTensor, Moment
from ..flow.interpreter import Interpreter
from ..flow.project import ModuleIndex
from ..flow.values import Constant, Mode, Value
from ..index import Index, index_of
from ..syntax import last_name, methods_of, positional_of, statements_in, uncalled, walk_scope, words_in
from .control import may_be_unrecorded, may_expect_error

# These hand on the arguments and the results as they are.
DECORATORS = ("staticmethod", "once_differentiable", "custom_fwd", "custom_bwd")


class Outcome(NamedTuple):
    """What `forward` or `backward` does when it is given a new tensor for each parameter."""

    written: list[AbstractTensor]  # Those that it may change in place.
    results: list[tuple[ast.Return, Value]]


def sightings(file: SourceFile, project: ModuleIndex) -> Iterator[Sighting]:
    if "def backward" not in file.text or "autograd" not in file.text:
        return
    for statement in statements_in(file.tree):
        if not isinstance(statement, ast.ClassDef) or not {"forward", "backward"} <= methods_of(statement).keys():
            continue
        if _is_plain_function(index_of(file), statement):
            yield from _sightings_in(index_of(file), statement, project)


def _sightings_in(index: Index, function: ast.ClassDef, project: ModuleIndex) -> Iterator[Sighting]:
    methods = methods_of(function)
    forward, backward = methods["forward"], methods["backward"]
    has_context = "setup_context" not in methods
    inputs = positional_of(forward)[has_context:]

    gradients = _run(project, index.file, backward, positional_of(backward)[1:])
    required = len(inputs) - len(forward.args.defaults)
    if _returns_too_few(index, function, gradients, required) and _is_meant_to_work(index, function):
        yield Sighting(WRONG_COUNT, {"defined": Moment(index.file, backward)})
    # Both are harmless where nothing else holds the tensor.
    if gradients.written:
        yield Sighting(WRITES_GRADIENT, {"defined": Moment(index.file, backward)}, certain=False)
    if "mark_dirty" not in words_in(function):
        outputs = _run(project, index.file, forward, inputs)
        # An input that is changed and not returned is mostly a buffer, which has no gradient.
        if any(result is tensor for _, result in outputs.results for tensor in outputs.written):
            yield Sighting(NOT_DIRTY, {"defined": Moment(index.file, forward)}, certain=False)


def _run(project: ModuleIndex, file: SourceFile, method: ast.FunctionDef, parameters: list[ast.arg]) -> Outcome:
    given: dict[str, AbstractTensor] = {}

    def start(run: Interpreter) -> None:
        run.heap.budget = SMALL_BUDGET
        run.mode = Mode(grad=False)
        given.update({parameter.arg: autograd.fresh(run, grad=None) for parameter in parameters})
        start_function(run, method, given)

    run = run_from(project, file, start)
    return Outcome([tensor for tensor in given.values() if tensor.storage.possible_write], run.results)


def _is_plain_function(index: Index, function: ast.ClassDef) -> bool:
    """Whether autograd calls `forward` and `backward` as they are written."""
    if len(function.bases) != 1 or index.qualified(function.bases[0]) not in AUTOGRAD_FUNCTIONS:
        return False
    methods = methods_of(function)
    if function.decorator_list or "apply" in methods or index.is_subclassed(function):
        return False
    for method in (methods["forward"], methods["backward"]):
        decorators = [last_name(uncalled(found)) for found in method.decorator_list]
        if not set(decorators).issubset(DECORATORS) or len(index.bindings(method)) > 1:
            return False
    return not any(isinstance(node.ctx, ast.Store) for node in index.attributes.get("backward", ()))


def _returns_too_few(index: Index, function: ast.ClassDef, gradients: Outcome, required: int) -> bool:
    counts = [_count(value) for _, value in gradients.results]
    known = [count for count in counts if count is not None]
    if any(count < required for count in known):
        return True
    # A shorter return may be there for calls that leave out an optional argument.
    returns = {node for node in walk_scope(methods_of(function)["backward"]) if isinstance(node, ast.Return)}
    is_whole = known == counts and returns == {statement for statement, _ in gradients.results}
    return bool(known) and is_whole and max(known) < _fewest_arguments(index, function)


def _count(result: Value) -> int | None:
    """How many gradients `backward` returns. None if that is unknown, or if it returns only constants such as None."""
    if isinstance(result, tuple):
        return None if all(isinstance(member, Constant) for member in result) else len(result)
    return 1 if isinstance(result, AbstractTensor) else None


def _applications(index: Index, function: ast.ClassDef) -> list[ast.Call | None]:
    """For each use of the class, the call of its `apply`, or None."""
    found = []
    for mention in index.mentions(function):
        if mention is not function:
            parent = index.parents[mention]
            found.append(index.call_of(parent) if last_name(parent) == "apply" else None)
    return found


def _fewest_arguments(index: Index, function: ast.ClassDef) -> int:
    counts = []
    for call in _applications(index, function):
        given = call.args if call else []
        counts.append(sum(not isinstance(value, ast.Starred) for value in given))
    return min(counts, default=0)


def _is_meant_to_work(index: Index, function: ast.ClassDef) -> bool:
    """False if the file may be testing for the error, or applies the Function only under `no_grad`."""
    calls = _applications(index, function)
    if calls and all(call and may_be_unrecorded(index, call) for call in calls):
        return False
    triggers = [function, *filter(None, calls), *index.method_calls("backward"), *index.method_calls("grad")]
    return not any(may_expect_error(index, trigger) for trigger in triggers)
