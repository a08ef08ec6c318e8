"""The forward half of autograd: operations record nodes and save tensors, and writes bump versions."""

from collections.abc import Container, Sequence

from ...faults.illegal_write.rule import EXPANDED, FUNCTION_VIEW, INFERENCE, LEAF, VIEW
from .evidence import Evidence
from .graph import Edge, Node, Saved, Storage, Tensor, Write
from .machine import Machine
from .operations import PASS_THROUGH, REFUSE_OVERLAP, RESULT, Operation
from .values import UNKNOWN, Constant, Value, is_number


def fresh(run: Machine, rank: int | None = None, dense: bool = False, grad: bool | None = False) -> Tensor:
    return Tensor(Storage(), run.here(), grad, rank=rank, dense=dense, inference=run.mode.inference is True)


def make_leaf(run: Machine, tensor: Tensor, wanted: Value) -> Tensor:
    """`tensor.requires_grad_(wanted)`"""
    before = tensor.requires_grad
    run.heap.escape(tensor.origin)
    if wanted is True and before:
        return tensor
    is_leaf = wanted is True and before is False and tensor.base is None
    grad = wanted if isinstance(wanted, bool) else None
    node = Node(run.here(), leaf=tensor) if grad else None
    for field, value in (("base", None), ("origin", None), ("grad", grad), ("leaf", is_leaf), ("node", node)):
        run.heap.set(tensor, field, value)
    return tensor


def requires_grad(value: Value) -> bool | None:
    if isinstance(value, Tensor):
        return value.requires_grad
    return False if is_number(value) or isinstance(value, Constant) else None


def blur(run: Machine, values: Sequence[Value]) -> None:
    """An unknown tensor may now share memory with these, and a write to it could give them a graph."""
    for value in values:
        if isinstance(value, Tensor) and value.requires_grad is False:
            run.heap.set(value.root, "grad", None)


def view(run: Machine, source: Tensor, rank: int | None = None, dense: bool = False) -> Tensor:
    result = Tensor(source.storage, run.here(), None, rank=rank, dense=dense, inference=source.inference)
    if run.recording:
        result.base, result.siblings = source.root, source.siblings
        result.grad = source.requires_grad
    else:
        blur(run, [source])
    result.discrete, result.forbidden = source.discrete, source.forbidden
    return result


def view_or_copy(run: Machine, source: Tensor, rank: int | None = None) -> Tensor:
    result = fresh(run, rank, grad=None)
    result.inference, result.origin = source.inference and result.inference, source
    if run.recording and source.requires_grad:
        result.grad, result.node = True, source.graph
    blur(run, [source])
    return result


def apply(run: Machine, operation: Operation, operands: Sequence[Value], extras: Sequence[Value] = ()) -> Tensor:
    """`extras` are further arguments, which a gradient may or may not reach."""
    result = fresh(run, *_layout(operation, operands, extras), grad=_result_grad(run, operands, extras))
    if result.grad:
        saved = _saved(run, operation, operands, result, range(RESULT, len(operands)))
        result.node = _record(run, operation, operands, saved)
    return result


def apply_in_place(
    run: Machine, operation: Operation, operands: Sequence[Value], extras: Sequence[Value] = ()
) -> Value:
    target = operands[0]
    if not isinstance(target, Tensor):
        return UNKNOWN
    grad = _result_grad(run, operands, extras)
    # Copying a tensor to itself returns before any check.
    _check_write(run, target, bool(grad), operation in REFUSE_OVERLAP and target not in operands[1:])
    # Where an in-place operation needs the old values of its target, it saves a copy.
    before = _saved(run, operation, operands, target, range(1, len(operands))) if grad else ()
    bump(run, target)
    if grad:
        saved = before + _saved(run, operation, operands, target, [RESULT])
        run.heap.set(target.root, "node", _record(run, operation, operands, saved))
        run.heap.set(target.root, "grad", True)
    elif grad is None:
        blur(run, [target])
    return target


def bump(run: Machine, tensor: Tensor, by_step: bool = False) -> None:
    write = Write(run.here(), tensor.storage.write, by_step, run.layer)
    run.heap.set(tensor.storage, "write", write)
    run.heap.set(tensor.storage, "possible_write", write)


def save(run: Machine, tensor: Tensor, is_result: bool = False, certain: bool = True) -> Saved:
    certain = certain and (is_result or not run.mode.casts)
    if tensor.inference and not is_result:
        stacks = {"made": tensor.root.made, "saved": run.here()}
        run.report(Evidence(INFERENCE, stacks, {"reads": tensor.mentions}, certain=certain))
    return Saved(tensor.storage, (run.here(),) if is_result else tensor.mentions, is_result, certain, run.time)


def edges_to(operands: Sequence[Value]) -> tuple[Edge, ...]:
    return tuple(Edge(value.graph, value.mentions) for value in operands if isinstance(value, Tensor) and value.graph)


def _result_grad(run: Machine, operands: Sequence[Value], extras: Sequence[Value]) -> bool | None:
    if not run.recording:
        return run.recording
    states = [requires_grad(operand) for operand in operands]
    if True in states:
        return True
    return None if None in states or any(requires_grad(extra) is not False for extra in extras) else False


def _saved(
    run: Machine, operation: Operation, operands: Sequence[Value], result: Tensor, among: Container[int]
) -> tuple[Saved, ...]:
    saved = []
    for index, needed in operation.saves:
        value = result if index == RESULT else operands[index]
        if index in among and isinstance(value, Tensor) and (needed is None or requires_grad(operands[needed])):
            certain = operation.shape != "product" or _is_used_as_it_is(operation, operands, index)
            found = save(run, value, index == RESULT, certain)
            # A call with several results does not evaluate to the tensor.
            saved.append(found._replace(mentions=()) if operation.results > 1 else found)
    return tuple(saved)


def _record(run: Machine, operation: Operation, operands: Sequence[Value], saved: tuple[Saved, ...]) -> Node:
    frees = operation.frees
    if len(operation.operands) == 3 and operation.shape == "product":
        # The gradient of a bias alone needs no buffer.
        frees = any(requires_grad(operand) for operand in operands[:2])
    place = run.here()
    run.last_recorded[place.frames()] = place.time
    return Node(place, edges_to(operands), saved, frees)


def _is_used_as_it_is(operation: Operation, operands: Sequence[Value], index: int) -> bool:
    """A product folds batch dimensions together, and copies an operand whose strides do not allow that."""
    operand, other = operands[index], operands[1 - index]
    is_linear, other_rank = len(operation.operands) == 3, other.rank if isinstance(other, Tensor) else None
    if operand.rank in (1, 2) or (is_linear and index == 1) or operand.rank == other_rank == 3:
        return True
    return index == 0 and operand.dense and (is_linear or other_rank in (1, 2))


def _layout(operation: Operation, operands: Sequence[Value], extras: Sequence[Value]) -> tuple[int | None, bool]:
    """The result's rank, and whether it is contiguous."""
    tensors = [operand for operand in operands if not is_number(operand) and operand is not None]
    ranks = [tensor.rank if isinstance(tensor, Tensor) else None for tensor in tensors]
    known = [rank for rank in ranks if rank is not None]
    if operation is PASS_THROUGH or not ranks:
        return None, False
    if operation.shape == "pointwise" and len(known) == len(ranks):
        return max(known), all(tensor.dense for tensor in tensors)
    if operation.shape == "pointwise":
        return None, all(isinstance(tensor, Tensor) and tensor.dense for tensor in tensors)
    if operation.shape == "product" and len(operation.operands) == 3:
        return ranks[0], True
    if operation.shape == "product" and len(known) == 2:
        return (max(known) if min(known) > 1 else max(known) - 1), False
    if operation.shape == "reduction" and not extras:
        return 0, True
    return (ranks[0] if operation.shape == "same rank" else None), False


def _check_write(run: Machine, target: Tensor, is_recorded: bool, refuses_overlap: bool) -> None:
    stacks = {"written": run.here(), "module": run.layer, "made": target.root.made}
    if is_recorded and target.root.leaf and target.requires_grad:
        is_update = target.root.parameter or target.root.has_grad
        run.report(Evidence(LEAF, stacks, facts={"reading": "update" if is_update else "scratch"}))
    elif is_recorded and target.siblings and target.requires_grad:
        made, sources = target.siblings
        run.report(Evidence(VIEW, {**stacks, "made": made}, {"sources": sources}))
    elif is_recorded and target.forbidden and target.requires_grad:
        run.report(Evidence(FUNCTION_VIEW, stacks))
    elif target.expanded and refuses_overlap:
        run.report(Evidence(EXPANDED, {**stacks, "made": target.made}, {"reads": target.mentions[-1:]}))
    elif target.inference and run.mode.inference is False and not run.heap.mode_escaped:
        run.report(Evidence(INFERENCE, stacks, {"reads": target.mentions[-1:]}))
