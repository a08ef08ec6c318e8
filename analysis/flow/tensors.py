"""Tensor attributes and methods, and the torch functions that mirror the methods."""

from dataclasses import replace

from ...faults.illegal_write.rule import OUT
from ...faults.left_graph.rule import NUMPY
from ...probe.torch_facts import is_in_place, writes_values
from . import autograd, views
from .backward import backward
from .evidence import Sighting, Stacks
from .graph import AbstractStorage, AbstractTensor
from .machine import Machine
from .operations import CASTS, DISCRETE, FILLS, OPERATIONS, PASS_THROUGH, RESHAPES, SPLITS, VIEWS, OpModel
from .values import (
    NUMBER,
    UNKNOWN,
    Arguments,
    External,
    Method,
    Selection,
    Stream,
    Value,
    as_value,
    certain_members,
    members_of,
)

SIZES = Stream(lambda _: NUMBER)  # The shape of a tensor of unknown rank.
FLOATING = {"torch.float16", "torch.bfloat16", "torch.float32", "torch.float64"}
FLOATING |= {"torch.half", "torch.float", "torch.double"}
# Where each function takes its `inplace` argument.
INPLACE_POSITIONS = {
    **dict.fromkeys(("relu", "relu6", "silu", "mish", "selu", "hardswish", "hardsigmoid"), 1),
    **dict.fromkeys(("leaky_relu", "elu", "celu"), 2),
    "hardtanh": 3,
}
UNMODELLED_OPTIONS = {"rounding_mode", "dtype", "return_indices", "max_norm"}
FACTORY_METHODS = {"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"}


def attribute(run: Machine, tensor: AbstractTensor, name: str) -> Value:
    if name in ("T", "mT"):
        return autograd.view(run, tensor, tensor.rank)
    if name == "data":
        # It shares memory but not the version counter, so autograd never sees a write to it.
        run.cuts.append(run.here())
        return AbstractTensor(AbstractStorage(), run.here(), rank=tensor.rank, dense=tensor.dense)
    if name == "shape":
        return _sizes(tensor)
    if name == "requires_grad":
        return as_value(tensor.requires_grad)
    if name in ("grad", "grad_fn", "device", "dtype", "ndim") or name.startswith("is_"):
        return UNKNOWN
    return Method(tensor, name)


def set_attribute(run: Machine, tensor: AbstractTensor, name: str, value: Value) -> None:
    if name == "requires_grad":
        autograd.make_leaf(run, tensor, value)
    elif name == "grad":
        run.heap.set(tensor, "has_grad", False)
    elif name == "data":
        run.heap.set(tensor, "storage", AbstractStorage())
        run.heap.set(tensor, "rank", None)
        run.heap.set(tensor, "dense", False)
        run.heap.set(tensor, "expanded", False)
    else:
        run.heap.escape(tensor, value)


def set_item(run: Machine, tensor: AbstractTensor, value: Value) -> None:
    autograd.apply_in_place(run, PASS_THROUGH, [tensor, value])


def call_method(run: Machine, tensor: AbstractTensor, name: str, call: Arguments) -> Value:
    match name:
        case "backward":
            return backward(run, call.after(tensor))
        case "requires_grad_":
            return autograd.make_leaf(run, tensor, call.get(0, "requires_grad", True))
        case "detach_":
            wanted = False if run.mode.inference is False else UNKNOWN
            return autograd.make_leaf(run, tensor, wanted)
        case "item" | "tolist":
            autograd.note_cut(run, tensor)
            return NUMBER if name == "item" else UNKNOWN
        case "size" if not call.values():
            return _sizes(tensor)
        case "size" | "dim" | "numel":
            return NUMBER
        case "numpy":
            if tensor.requires_grad and run.recording and not call.values():
                stacks: Stacks = {"used": run.here(), "made": tensor.made}
                run.report(Sighting(NUMPY, stacks, {"reads": tensor.mentions[-1:]}))
            return UNKNOWN
        case "unsqueeze_" | "squeeze_":
            run.heap.set(tensor, "rank", None)
            return tensor
        case "where":
            return UNKNOWN  # Its operands are in another order than those of the function.
    if name in FACTORY_METHODS:
        return created(run, call, None)
    return call_function(run, name, call.after(tensor))


def call_function(run: Machine, name: str, call: Arguments) -> Value:
    """`torch.NAME(...)` or `torch.nn.functional.NAME(...)`"""
    if name in ("max", "min") and isinstance(call.get(1, "other"), AbstractTensor):
        name = f"{name}imum"
    if name in INPLACE_POSITIONS:
        inplace = call.get(INPLACE_POSITIONS[name], "inplace", False)
        if inplace is True:
            name = f"{name}_"
        elif inplace is not False:
            name = ""  # It is unknown which of the two runs, and this name is in no table.

    if is_in_place(name) and (operation := OPERATIONS.get(name[:-1]) or FILLS.get(name[:-1])):
        return _compute(run, operation, call, in_place=True)
    if name in OPERATIONS:
        return _compute(run, OPERATIONS[name], call, in_place=False)
    if name in ("cat", "concat", "stack", "hstack", "vstack"):
        return _concatenate(run, name, call)

    first = call.get(0, "input", UNKNOWN)
    if name == "einsum" and isinstance(first, str):
        operands = members_of(call.args[1]) if len(call.args) == 2 else call.args[1:]
        if operands and len(operands) > 1:  # Of one operand it may give a view.
            return autograd.apply(run, PASS_THROUGH, operands)
    if name in ("dropout", "dropout1d", "dropout2d"):
        rate = call.get(1, "p", 0.5)
        training = call.get(2, "training", True)
        return dropout(run, first, rate, training, inplace=call.get(3, "inplace", False))
    if isinstance(first, AbstractTensor) and "out" not in call.keywords:
        result = _rearrange(run, first, name, call)
        if result is not None:
            return result

    if writes_values(name) and isinstance(first, AbstractTensor) and not name.startswith("_"):
        autograd.bump(run, first, certain=False)
        run.unknown(*call.values())
        return first
    if is_in_place(name) or name.startswith(("_", "register")):
        return run.unknown(*call.values())
    return unmodelled(run, call)


def unmodelled(run: Machine, call: Arguments) -> Value:
    """A torch function that is not in the tables. It leaves the graphs of its operands alone."""
    values = []
    for value in call.values():
        values += members_of(value) or (value,)
    autograd.blur(run, values)
    return run.unknown(*(value for value in values if not isinstance(value, AbstractTensor)))


def created(run: Machine, call: Arguments, rank: int | None, dense: bool = True) -> Value:
    if "out" in call.keywords:
        return unmodelled(run, call)
    tensor = autograd.fresh(run, rank, dense)
    wanted = call.get(None, "requires_grad", False)
    if wanted is False:
        return tensor
    return autograd.make_leaf(run, tensor, wanted)


def dropout(run: Machine, value: Value, rate: Value, training: Value, inplace: Value) -> Value:
    if not isinstance(value, AbstractTensor):
        return UNKNOWN
    if training is False or (isinstance(rate, int | float) and rate == 0):
        return value
    if training is not True or not isinstance(rate, float) or not isinstance(inplace, bool):
        return autograd.view_or_copy(run, value, value.rank)
    apply = autograd.apply_in_place if inplace else autograd.apply
    return apply(run, OpModel(shape="pointwise"), [value])


def _compute(run: Machine, operation: OpModel, call: Arguments, in_place: bool) -> Value:
    if call.keywords.keys() & UNMODELLED_OPTIONS:
        return unmodelled(run, call)
    if operation.operands[0] == "condition" and len(call.values()) == 1:
        return UNKNOWN  # `where(condition)` gives indices.

    operands = [call.get(index, name) for index, name in enumerate(operation.operands)]
    extras = list(call.args[len(operands) :])
    for name, value in call.keywords.items():
        if name not in (*operation.operands, "out", "inplace"):
            extras.append(value)
    if "weight" in operation.operands and any(isinstance(extra, str) for extra in extras):
        # padding="same" may pad a copy of the input.
        operation = replace(operation, saves=operation.saves[1:])
    if operation is OPERATIONS["norm"] and call.get(1, "p") == "nuc":
        operation = OpModel()

    if in_place:
        return autograd.apply_in_place(run, operation, operands, extras)
    result = autograd.apply(run, operation, operands, extras)
    out = call.keywords.get("out")
    if out is not None:
        if result.requires_grad:
            run.report(Sighting(OUT, {"written": run.here()}))
        return autograd.apply_in_place(run, PASS_THROUGH, [out, result])
    if operation.results == 1:
        return result
    return (result, *(autograd.further_result(result) for _ in range(1, operation.results)))


def _concatenate(run: Machine, name: str, call: Arguments) -> Value:
    given = call.get(0, "tensors")
    if "out" in call.keywords:
        return unmodelled(run, call)
    operands = members_of(given)
    if operands is None:
        operands = (*certain_members(given), UNKNOWN)
    run.heap.spend(len(operands) // 4)
    result = autograd.apply(run, PASS_THROUGH, operands)

    ranks = [rank for rank in map(autograd.rank_of, operands) if rank is not None]
    if ranks and len(ranks) == len(operands):
        if name == "stack":
            result.rank = max(ranks) + 1
        elif name in ("cat", "concat"):
            result.rank = max(ranks)
    return result


def _rearrange(run: Machine, tensor: AbstractTensor, name: str, call: Arguments) -> Value:
    """A function that passes on, picks or compares a tensor's values. None for any other."""
    others = call.values()[1:]
    if name == "detach":
        return views.detached(run, tensor)
    if name in ("long", "int", "bool"):
        result = autograd.discrete(run)
        result.inference = False  # It may be the tensor itself.
        return result
    if name in DISCRETE:
        return autograd.discrete(run)
    if name in SPLITS:
        return views.pieces(run, tensor, drops_dimension=name == "unbind")

    if any(isinstance(other, External) and other.name not in FLOATING for other in others):
        return None  # Another type, or another memory format.
    if name in CASTS:
        return views.cast(run, tensor, others)
    if name in VIEWS:
        return views.viewed(run, tensor, name, others)
    if name in RESHAPES:
        return views.reshaped(run, tensor, name, others)

    if name in ("max", "min"):
        if not others:
            return autograd.apply(run, OpModel(), [tensor])
        if type(others[0]) is int or "dim" in call.keywords:
            return _selection(run, tensor)
    if name in ("topk", "sort"):
        return _selection(run, tensor)
    return None


def _selection(run: Machine, tensor: AbstractTensor) -> Selection:
    values = autograd.apply(run, OpModel(), [tensor])
    return Selection((values, autograd.discrete(run)))


def _sizes(tensor: AbstractTensor) -> Value:
    if tensor.rank is None or tensor.escaped:
        return SIZES
    return (NUMBER,) * tensor.rank
