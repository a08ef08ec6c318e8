"""Guesses at the lines behind each rule, from the look of the source alone."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..analysis.slicing import GROWING
from ..probe.torch_facts import CLIPPERS, GRAD_SWITCHES, REWRAPPING, TO_PYTHON
from .messages import NOT_FINITE_CODES, Diagnosis
from .statements import Statement, distance, nearest_feeders

BACKWARDS = {"backward", "manual_backward", "grad"}
SINGULAR = {"sqrt", "rsqrt", "acos", "asin", "arccos", "arcsin", "atan2", "atanh", "pow", "std", "log", "log2", "log10"}
GRAPH_EXITS = {*TO_PYTHON, *REWRAPPING, "detach", "Tensor", "FloatTensor", "Variable", "argmax", "from_numpy"}
COUNTER = re.compile("step|iter|count|epoch|^[ijn]$")
CACHES = {"cache", "lru_cache", "cached_property"}
CONSTANTS = {"zeros", "ones", "randn", "rand", "empty", "tensor", "range", "len", "arange", "randint"}
OPERATORS = {"Mul": ast.Mult, "Div": ast.Div, "Pow": ast.Pow, "Mm": ast.MatMult}
# For these rules, a call of one of the functions is suspect.
SUSPECT_CALLS = {
    "SG301": ({"backward"}, "may run inside the compiled function"),
    "SG302": ({"jvp"}, "takes the `jvp`"),
    "SG402": ({"chunk", "split", "unbind", "register_full_backward_hook"}, "makes such views"),
    "SG403": ({"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid"}, "expands a tensor"),
    "SG405": ({"inference_mode"}, "makes inference tensors"),
    "SG406": ({"zeros", "ones", "empty", "full", "eye"}, "makes a tensor that the transform does not follow"),
    "SG753": (set(CLIPPERS), "clips the gradients"),
    "SG801": ({"DistributedDataParallel", "DDP"}, "wraps the model"),
    "SG821": ({"checkpoint", "checkpoint_sequential"}, "checkpoints a segment"),
    "SG822": ({"checkpoint", "checkpoint_sequential"}, "checkpoints a segment"),
}
# And for these, a keyword argument.
SUSPECT_KEYWORDS = {
    "SG202": ("retain_graph", "keeps a graph for a later backward"),
    "SG304": ("retain_graph", "retains the graph"),
    "SG305": ("create_graph", "asks for a second derivative"),
    "SG402": ("inplace", "works in place"),
}

Guess = tuple[Statement, str]


@dataclass(frozen=True)
class Scene:
    diagnosis: Diagnosis
    failing: Statement | None
    feeders: list[Statement]  # those that the failing line depends on, nearest first
    everything: list[Statement]  # those first, then the rest


def scene_of(diagnosis: Diagnosis, statements: Sequence[Statement], named: Sequence[Statement]) -> Scene:
    """`named` are the statements that the log names, the most telling first."""
    starts = named or [each for each in statements if each.calls & BACKWARDS]
    feeders = list(nearest_feeders(starts, statements))
    rest = list(statements)
    if starts:
        rest.sort(key=lambda each: distance(each, starts[0]))
    failing = starts[0] if starts else None
    return Scene(diagnosis, failing, feeders, list(dict.fromkeys(feeders + rest)))


def guesses(scene: Scene) -> Iterator[Guess]:
    """The most likely first."""
    code = scene.diagnosis.code
    if code in BY_CODE:
        yield from BY_CODE[code](scene)
    if code in SUSPECT_CALLS:
        names, reason = SUSPECT_CALLS[code]
        pool = scene.feeders if code == "SG406" else scene.everything
        yield from ((each, reason) for each in pool if each.calls & names or each.reads & names & GRAD_SWITCHES)
    if code.startswith("SG30"):
        yield from ((each, "compiles the code") for each in scene.everything if _compiles(each))
    if code in SUSPECT_KEYWORDS:
        keyword, reason = SUSPECT_KEYWORDS[code]
        yield from ((each, reason) for each in scene.everything if each.passes(keyword))


def may_step_before_a_backward(scene: Scene) -> bool:
    """Whether a graph may outlive a step. With one backward and then one step, only a retained one can."""
    backwards = [each for each in scene.everything if each.calls & BACKWARDS]
    steps = [each for each in scene.everything if "step" in each.calls]
    if any(each.passes("retain_graph") or each.passes("create_graph") for each in backwards):
        return True
    return any(_precedes(step, backward) for step in steps for backward in backwards)


def _compiles(statement: Statement) -> bool:
    names = {statement.syntax.qualified(part) for part in statement.parts}
    return "torch.compile" in names or bool(statement.calls & {"aot_function", "aot_module"})


def _precedes(first: Statement, second: Statement) -> bool:
    return first.scope is second.scope and first.line < second.line


def _performs(statement: Statement, operation: str) -> bool:
    """Whether it may make a node of this name, as `leaky_relu_` and `nn.LeakyReLU` make `LeakyRelu`."""
    spellings = {name.replace("_", "").lower() for name in statement.calls}
    if operation.removeprefix("Linalg").lower() in spellings:
        return True
    operator = OPERATORS.get(operation)
    return operator is not None and any(isinstance(part, operator) for part in statement.parts)


def _is_counter(statement: Statement) -> bool:
    node = statement.node
    if not isinstance(node, ast.AugAssign):
        return False
    if statement.calls & {"item", "len"}:
        return True
    return isinstance(node.value, ast.Constant) and bool(COUNTER.search(ast.unparse(node.target)))


def _overwrites(scene: Scene) -> Iterator[Guess]:
    operation = scene.diagnosis.operation
    makers = [each for each in scene.everything if _performs(each, operation)]
    results = {name for maker in makers for name in maker.binds}
    # A layer is built in one statement, and called in another.
    results |= {name for each in scene.everything if each.calls & results for name in each.binds}
    used = {name for each in scene.feeders for name in each.reads}

    writes = [each for each in scene.everything if each.writes and each.function != "__init__"]
    writes = [each for each in writes if not _is_counter(each)]
    for write in writes:
        if write.writes & results:
            yield write, f"writes in place to what may be the result of `{operation}`"
    for each in scene.everything:
        if each in writes and each.writes & used:
            yield each, "writes in place to a value that the loss depends on"
        elif each.passes("inplace") or "inplace" in each.binds:
            yield each, "works in place"
    yield from ((each, f"may be the `{operation}` that the message names") for each in makers[:1])
    yield from ((each, "writes in place") for each in writes)


def _carried(scene: Scene) -> Iterator[Guess]:
    for each in scene.feeders:
        if "detach" in each.calls or _is_counter(each) or not (each.loops or each.function == "forward"):
            continue
        is_stored = each.function == "forward" and _sets_attribute(each)
        is_own_past = bool(each.loops and each.binds & each.reads) and not _is_reset(each, scene)
        if is_stored or is_own_past:
            yield each, "may carry a value, with its graph, into the next step"


def _sets_attribute(statement: Statement) -> bool:
    if statement.attributes & {*statement.writes, *GROWING}:
        return True
    return any(isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store) for part in statement.parts)


def _is_reset(statement: Statement, scene: Scene) -> bool:
    """Whether the failing line's own loop gives the value a fresh start."""
    if not scene.failing or not scene.failing.loops:
        return False
    loop = scene.failing.loops[0]
    earlier = [each for each in scene.feeders if loop in each.loops and _precedes(each, statement)]
    fresh = {name for each in earlier for name in each.binds - each.reads}
    return statement.binds & statement.reads <= fresh


def _computed_once(scene: Scene) -> Iterator[Guess]:
    if not scene.failing or not scene.failing.loops:
        return
    loop = scene.failing.loops[0]
    inside = [each for each in scene.feeders if loop in each.loops]
    called = {name for each in inside for name in each.calls}
    used = {name for each in inside for name in each.reads} - called
    for each in scene.feeders:
        is_outside = loop not in each.loops and isinstance(each.node, ast.Assign)
        if is_outside and each.binds & used and each.calls - CONSTANTS:
            yield each, "is computed outside the loop, so several steps may share its graph"


def _earlier(scene: Scene, calls: set[str]) -> list[Statement]:
    failing = scene.failing
    found = [each for each in scene.everything if failing and each.calls & calls and _precedes(each, failing)]
    return sorted(found, key=lambda each: -each.line)


def _shared(scene: Scene) -> Iterator[Guess]:
    """Where an earlier backward's loss takes a value that the failing one takes too."""
    earlier = _earlier(scene, BACKWARDS)
    own = set(scene.feeders)
    theirs = list(nearest_feeders(earlier, scene.everything))
    common = {name for each in theirs if each in own and each.loops for name in each.binds}
    for each in theirs:
        if each not in own and each.reads & common and "detach" not in each.calls:
            yield each, "uses a value that both backwards go through"


def _spent(scene: Scene) -> Iterator[Guess]:
    for each in _earlier(scene, BACKWARDS)[:1]:
        yield each, "an earlier backward, which may have spent the graph"
    yield from _shared(scene)
    yield from _carried(scene)
    functions = [each for each in scene.everything if isinstance(each.node, ast.FunctionDef)]
    yield from ((each, "may cache a value with its graph") for each in functions if each.reads & CACHES)
    yield from _computed_once(scene)


def _stale(scene: Scene) -> Iterator[Guess]:
    yield from ((each, "changes weights before that backward") for each in _earlier(scene, {"step"})[:1])
    yield from _shared(scene)
    yield from _carried(scene)
    yield from _computed_once(scene)


def _leaves(scene: Scene) -> Iterator[Guess]:
    written = scene.failing.writes if scene.failing else set()
    for each in scene.feeders:
        is_leaf = each.passes("requires_grad") or each.calls & {"requires_grad_", "Parameter"}
        if is_leaf and each.binds & written:
            yield each, "makes the leaf"
    if not written:
        yield from ((each, "works in place") for each in scene.everything if each.passes("inplace"))


def _exits(scene: Scene) -> Iterator[Guess]:
    for each in scene.feeders:
        if each.calls & GRAPH_EXITS or "data" in each.attributes:
            yield each, "may take a value that the loss depends on out of the graph"
    blocks = {node for each in scene.feeders for node in each.enclosing}
    for each in scene.everything:
        is_lasting = isinstance(each.node, ast.Expr) or each.node in blocks
        if each.reads & GRAD_SWITCHES and is_lasting:
            yield each, "turns grad mode off"
    for each in scene.everything:
        if {"requires_grad", "requires_grad_"} & (each.binds | each.calls) and "False" in ast.unparse(each.node):
            yield each, "freezes weights"


def _kept(scene: Scene) -> Iterator[Guess]:
    if scene.failing and "deepcopy" in scene.failing.calls:
        stores = [each for each in scene.everything if each.function == "forward" and _sets_attribute(each)]
        yield from ((each, "keeps a tensor with its graph on the module") for each in stores)


def _not_finite(scene: Scene) -> Iterator[Guess]:
    if operation := scene.diagnosis.operation:
        yield from ((each, f"has a `{operation}`") for each in scene.everything if _performs(each, operation))
        return
    if scene.diagnosis.code == "SG604":
        yield from ((each, "sets the learning rate") for each in scene.everything if each.passes("lr"))
    for each in scene.feeders:
        if names := sorted(each.calls & {*SINGULAR, "exp"}):
            yield each, f"`{names[0]}` or its gradient is not finite for some inputs"
    for each in scene.feeders:
        quotients = [part for part in each.parts if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Div)]
        if any(not isinstance(quotient.right, ast.Constant) for quotient in quotients):
            yield each, "divides by a value that may be zero"


def _unregistered(scene: Scene) -> Iterator[Guess]:
    for each in scene.everything:
        if not isinstance(each.node, ast.Assign):
            continue
        value = each.node.value
        is_container = isinstance(value, ast.List | ast.ListComp | ast.Dict | ast.DictComp)
        if is_container and each.function == "__init__":
            yield each, "a plain list or dict, in which a module looks for no weights"
        elif "Parameter" in each.calls or each.passes("requires_grad"):
            is_plain_parameter = isinstance(value, ast.Call) and ast.unparse(value.func).endswith("Parameter")
            if not is_plain_parameter:
                yield each, "makes a weight that may be no `nn.Parameter`"


def _named_parameters(scene: Scene) -> Iterator[Guess]:
    for parameter in scene.diagnosis.parameters:
        owners = [part for part in parameter.split(".") if part not in ("weight", "bias") and not part.isdigit()]
        for each in scene.everything:
            if owners and owners[-1] in each.binds and _sets_attribute(each):
                yield each, f"may define `{parameter}`"


def _returned_gradients(scene: Scene) -> Iterator[Guess]:
    name = scene.diagnosis.operation
    for each in scene.everything:
        if isinstance(each.node, ast.Return) and each.function == "backward" and name in each.binds:
            yield each, f"returns the gradients of `{name}`"


BY_CODE: dict[str, Callable[[Scene], Iterator[Guess]]] = {
    "SG101": _overwrites,
    "SG201": _spent,
    "SG202": _stale,
    "SG401": _leaves,
    "SG501": _exits,
    "SG502": _kept,
    "SG701": _unregistered,
    "SG801": _named_parameters,
    "SG841": _returned_gradients,
    **dict.fromkeys(NOT_FINITE_CODES, _not_finite),
}
