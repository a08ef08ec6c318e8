"""The forward half of autograd: operations record nodes and save tensors, writes bump versions."""

from collections.abc import Container, Sequence
from dataclasses import replace

from ...faults.illegal_write.rule import EXPANDED, FUNCTION_VIEW, INFERENCE, LEAF, VIEW
from .evidence import Sighting, Stacks
from .graph import AbstractEdge, AbstractNode, AbstractStorage, AbstractTensor, SavedValue, Write
from .machine import Machine
from .operations import PASS_THROUGH, REFUSE_OVERLAP, RESULT, OpModel
from .values import UNKNOWN, Constant, Value, as_answer, is_number


def fresh(run: Machine, rank: int | None = None, dense: bool = False, grad: bool | None = False) -> AbstractTensor:
    """A tensor with memory of its own."""
    inference = run.mode.inference is True
    storage = AbstractStorage()
    return AbstractTensor(storage, run.here(), grad, rank=rank, dense=dense, inference=inference)


def discrete(run: Machine) -> AbstractTensor:
    result = fresh(run)
    result.discrete = True
    return result


def further_result(first: AbstractTensor) -> AbstractTensor:
    """Another result of the same operation: it has the same node, and other memory."""
    return replace(first, storage=AbstractStorage())


def make_leaf(run: Machine, tensor: AbstractTensor, wanted: Value) -> AbstractTensor:
    """`tensor.requires_grad_(wanted)`"""
    before = tensor.requires_grad
    run.heap.escape(tensor.origin)
    if wanted is True and before:
        return tensor
    is_leaf = wanted is True and before is False and tensor.base is None
    grad = as_answer(wanted)
    node = AbstractNode(run.here(), leaf=tensor) if grad else None
    run.heap.set(tensor, "base", None)
    run.heap.set(tensor, "origin", None)
    run.heap.set(tensor, "grad", grad)
    run.heap.set(tensor, "leaf", is_leaf)
    run.heap.set(tensor, "node", node)
    return tensor


def requires_grad(value: Value) -> bool | None:
    if isinstance(value, AbstractTensor):
        return value.requires_grad
    if is_number(value) or isinstance(value, Constant):
        return False
    return None


def rank_of(value: Value) -> int | None:
    if isinstance(value, AbstractTensor):
        return value.rank
    return None


def is_dense(value: Value) -> bool:
    return isinstance(value, AbstractTensor) and value.dense


def note_cut(run: Machine, tensor: AbstractTensor) -> None:
    """The tensor's value leaves the graph here, which may explain a later loss without one."""
    if tensor.requires_grad:
        run.cuts.append(run.here())


def blur(run: Machine, values: Sequence[Value]) -> None:
    """An unknown tensor may now share memory with these. A write to it could give them a graph."""
    for value in values:
        if isinstance(value, AbstractTensor) and value.requires_grad is False:
            run.heap.set(value.root, "grad", None)


def view(run: Machine, source: AbstractTensor, rank: int | None = None, dense: bool = False) -> AbstractTensor:
    result = AbstractTensor(source.storage, run.here(), grad=None, rank=rank, dense=dense)
    result.inference = source.inference
    result.discrete = source.discrete
    result.forbidden = source.forbidden
    if run.recording:
        result.base = source.root
        result.siblings = source.siblings
        result.grad = source.requires_grad
    else:
        blur(run, [source])
    return result


def view_or_copy(run: Machine, source: AbstractTensor, rank: int | None = None) -> AbstractTensor:
    """Keeps only what holds of both: the result leads to the source's graph."""
    result = fresh(run, rank, grad=None)
    result.inference = source.inference and result.inference
    result.origin = source
    if run.recording and source.requires_grad:
        result.grad = True
        result.node = source.graph
    blur(run, [source])
    return result


def apply(run: Machine, operation: OpModel, operands: Sequence[Value], extras: Sequence[Value] = ()) -> AbstractTensor:
    """`extras` are further arguments, which a gradient may or may not reach."""
    rank, dense = _layout(operation, operands, extras)
    result = fresh(run, rank, dense, _result_grad(run, operands, extras))
    if result.grad:
        saved = _saved(run, operation, operands, result, range(RESULT, len(operands)))
        result.node = _record(run, operation, operands, saved)
    return result


def apply_in_place(run: Machine, operation: OpModel, operands: Sequence[Value], extras: Sequence[Value] = ()) -> Value:
    target = operands[0]
    if not isinstance(target, AbstractTensor):
        return UNKNOWN
    grad = _result_grad(run, operands, extras)
    # Copying a tensor to itself returns before any check.
    refuses_overlap = operation in REFUSE_OVERLAP and target not in operands[1:]
    _check_write(run, target, bool(grad), refuses_overlap)
    if not grad:
        bump(run, target)
        if grad is None:
            blur(run, [target])
        return target

    # The other operands are saved before the write, and the result after it. Where an in-place
    # operation needs the old values of its target, it saves a copy.
    saved = _saved(run, operation, operands, target, range(1, len(operands)))
    bump(run, target)
    saved += _saved(run, operation, operands, target, [RESULT])
    run.heap.set(target.root, "node", _record(run, operation, operands, saved))
    run.heap.set(target.root, "grad", True)
    return target


def bump(run: Machine, tensor: AbstractTensor, by_step: bool = False, certain: bool = True) -> None:
    write = Write(run.here(), tensor.storage.write, by_step, run.layer)
    if certain:
        run.heap.set(tensor.storage, "write", write)
    run.heap.set(tensor.storage, "possible_write", write)


def save(run: Machine, tensor: AbstractTensor, is_result: bool = False, certain: bool = True) -> SavedValue:
    if is_result:
        mentions = (run.here(),)
    else:
        mentions = tensor.mentions
        certain = certain and not run.mode.casts
        if tensor.inference:
            stacks: Stacks = {"made": tensor.root.made, "saved": run.here()}
            run.report(Sighting(INFERENCE, stacks, {"reads": mentions}, certain=certain))
    return SavedValue(tensor.storage, mentions, is_result, certain, run.time)


def edges_to(operands: Sequence[Value]) -> tuple[AbstractEdge, ...]:
    edges = []
    for operand in operands:
        if isinstance(operand, AbstractTensor) and operand.graph:
            edges.append(AbstractEdge(operand.graph, operand.mentions))
    return tuple(edges)


def _result_grad(run: Machine, operands: Sequence[Value], extras: Sequence[Value]) -> bool | None:
    if not run.recording:
        return run.recording
    states = [requires_grad(operand) for operand in operands]
    if True in states:
        return True
    if None in states or any(requires_grad(extra) is not False for extra in extras):
        return None
    return False


def _saved(
    run: Machine, operation: OpModel, operands: Sequence[Value], result: AbstractTensor, among: Container[int]
) -> tuple[SavedValue, ...]:
    saved = []
    for index, needed in operation.saves:
        value = result if index == RESULT else operands[index]
        if index not in among or not isinstance(value, AbstractTensor):
            continue
        if needed is not None and not requires_grad(operands[needed]):
            continue
        certain = operation.shape != "product" or _is_used_as_it_is(operation, operands, index)
        found = save(run, value, index == RESULT, certain)
        if operation.results > 1:
            found = found._replace(mentions=())  # The call does not evaluate to the tensor.
        saved.append(found)
    return tuple(saved)


def _record(run: Machine, operation: OpModel, operands: Sequence[Value], saved: tuple[SavedValue, ...]) -> AbstractNode:
    frees = operation.frees
    if operation.is_linear:
        # The gradient of a bias alone needs no buffer.
        frees = any(requires_grad(operand) for operand in operands[:2])
    place = run.here()
    run.last_recorded[place.frames()] = place.time
    return AbstractNode(place, edges_to(operands), saved, frees)


def _is_used_as_it_is(operation: OpModel, operands: Sequence[Value], index: int) -> bool:
    """A product folds batch dimensions into one, and copies an operand that cannot be folded."""
    operand = operands[index]
    other_rank = rank_of(operands[1 - index])
    is_weight = operation.is_linear and index == 1
    needs_no_folding = operand.rank in (1, 2) or operand.rank == other_rank == 3
    if is_weight or needs_no_folding:
        return True
    return index == 0 and operand.dense and (operation.is_linear or other_rank in (1, 2))


def _layout(operation: OpModel, operands: Sequence[Value], extras: Sequence[Value]) -> tuple[int | None, bool]:
    """The result's rank, and whether it is contiguous."""
    tensors = [operand for operand in operands if not is_number(operand) and operand is not None]
    if operation is PASS_THROUGH or not tensors:
        return None, False
    ranks = list(map(rank_of, tensors))
    known = [rank for rank in ranks if rank is not None]

    match operation.shape:
        case "pointwise":
            rank = max(known) if len(known) == len(ranks) else None
            return rank, all(map(is_dense, tensors))
        case "product" if operation.is_linear:
            return ranks[0], True
        case "product" if len(known) == 2:
            has_vector = min(known) <= 1  # Its one dimension is summed over.
            rank = max(known) - 1 if has_vector else max(known)
            return rank, False
        case "reduction" if not extras:
            return 0, True
        case "same rank":
            return ranks[0], False
    return None, False


def _check_write(run: Machine, target: AbstractTensor, is_recorded: bool, refuses_overlap: bool) -> None:
    """Reports a write that torch refuses on the spot."""
    stacks: Stacks = {"written": run.here(), "module": run.layer, "made": target.root.made}
    is_tracked = is_recorded and target.requires_grad
    if is_tracked and target.root.leaf:
        is_update = target.root.parameter or target.root.has_grad
        run.report(Sighting(LEAF, stacks, facts={"reading": "update" if is_update else "scratch"}))
    elif is_tracked and target.siblings:
        stacks["made"], sources = target.siblings
        run.report(Sighting(VIEW, stacks, {"sources": sources}))
    elif is_tracked and target.forbidden:
        run.report(Sighting(FUNCTION_VIEW, stacks))
    elif target.expanded and refuses_overlap:
        stacks["made"] = target.made
        run.report(Sighting(EXPANDED, stacks, {"reads": target.mentions[-1:]}))
    elif target.inference and run.mode.inference is False and not run.heap.mode_escaped:
        run.report(Sighting(INFERENCE, stacks, {"reads": target.mentions[-1:]}))
