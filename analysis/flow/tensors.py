"""Tensor attributes, methods and indexing, and the torch functions that mirror the methods."""

from dataclasses import replace

from ...faults.illegal_write.rule import OUT
from ...faults.left_graph.rule import NUMPY
from . import autograd
from .backward import backward
from .evidence import Evidence
from .graph import Storage, Tensor
from .machine import Machine
from .operations import CASTS, DISCRETE, FILLS, OPERATIONS, PASS_THROUGH, RESHAPES, SPLITS, VIEWS, Operation
from .values import NUMBER, UNKNOWN, Call, External, Method, Selection, Stream, Value, is_number, members_of

SIZES = Stream(lambda _: NUMBER)
FLOATING = {f"torch.{name}" for name in ("float", "float16", "float32", "float64", "double", "half", "bfloat16")}
INPLACE_POSITIONS = {"relu": 1, "relu6": 1, "silu": 1, "mish": 1, "selu": 1, "hardswish": 1, "hardsigmoid": 1}
INPLACE_POSITIONS |= {"leaky_relu": 2, "elu": 2, "celu": 2, "hardtanh": 3}
FACTORY_METHODS = {"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"}


def attribute(run: Machine, tensor: Tensor, name: str) -> Value:
    if name in ("T", "mT"):
        return autograd.view(run, tensor, tensor.rank)
    if name == "data":
        # It shares memory but not the version counter, so autograd never complains of a write to it.
        run.cuts.append(run.here())
        return Tensor(Storage(), run.here(), rank=tensor.rank, dense=tensor.dense)
    if name == "shape":
        return _sizes(tensor)
    if name == "requires_grad" and tensor.requires_grad is not None:
        return tensor.requires_grad
    if name in ("grad", "grad_fn", "device", "dtype", "ndim", "requires_grad") or name.startswith("is_"):
        return UNKNOWN
    return Method(tensor, name)


def set_attribute(run: Machine, tensor: Tensor, name: str, value: Value) -> None:
    if name == "requires_grad":
        autograd.make_leaf(run, tensor, value)
    elif name == "grad":
        run.heap.set(tensor, "has_grad", False)
    elif name == "data":
        for field, new in (("storage", Storage()), ("rank", None), ("dense", False), ("expanded", False)):
            run.heap.set(tensor, field, new)
    else:
        run.heap.escape(tensor, value)


def item(run: Machine, tensor: Tensor, index: Value) -> Tensor:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(_is_position(part) or part is None or part is ... or isinstance(part, slice) for part in parts):
        return autograd.view_or_copy(run, tensor)
    change = sum(part is None for part in parts) - sum(map(_is_position, parts))
    rank = None if tensor.rank is None else tensor.rank + change
    return autograd.view(run, tensor, rank, tensor.dense and all(map(_is_position, parts)))


def set_item(run: Machine, tensor: Tensor, value: Value) -> None:
    autograd.apply_in_place(run, PASS_THROUGH, [tensor, value])


def pieces(run: Machine, tensor: Tensor, drops_dimension: bool) -> Stream:
    """The results of `chunk`, `split`, `unbind` or iteration."""
    template = autograd.view(run, tensor, tensor.rank - drops_dimension if tensor.rank else None)
    template.siblings = (template.made, tensor.mentions[-1:]) if template.base else None
    return Stream(lambda _: replace(template), tensor)


def call_method(run: Machine, tensor: Tensor, name: str, call: Call) -> Value:
    match name:
        case "backward":
            return backward(run, call.after(tensor))
        case "requires_grad_":
            return autograd.make_leaf(run, tensor, call.get(0, "requires_grad", True))
        case "detach_":
            return autograd.make_leaf(run, tensor, False if run.mode.inference is False else UNKNOWN)
        case "item" | "tolist":
            run.cuts += [run.here()] if tensor.requires_grad else []
            return NUMBER if name == "item" else UNKNOWN
        case "size" | "dim" | "numel":
            return _sizes(tensor) if name == "size" and not call.values() else NUMBER
        case "numpy":
            if tensor.requires_grad and run.recording and not call.values():
                run.report(Evidence(NUMPY, {"used": run.here(), "made": tensor.made}, {"reads": tensor.mentions[-1:]}))
            return UNKNOWN
        case "unsqueeze_" | "squeeze_":
            run.heap.set(tensor, "rank", None)
            return tensor
        case "where":
            return UNKNOWN  # Its operands are in another order than those of the function.
    if name in FACTORY_METHODS:
        return created(run, call, None)
    return call_function(run, name, call.after(tensor))


def call_function(run: Machine, name: str, call: Call) -> Value:
    """`torch.NAME(...)` or `torch.nn.functional.NAME(...)`"""
    first = call.get(0, "input", UNKNOWN)
    if name in ("max", "min") and isinstance(call.get(1, "other"), Tensor):
        name = f"{name}imum"
    if name in INPLACE_POSITIONS and (inplace := call.get(INPLACE_POSITIONS[name], "inplace", False)) is not False:
        name = f"{name}_" if inplace is True else ""
    if name.endswith("_") and (operation := OPERATIONS.get(name[:-1]) or FILLS.get(name[:-1])):
        return _compute(run, operation, call, in_place=True)
    if name in OPERATIONS:
        return _compute(run, OPERATIONS[name], call, in_place=False)
    if name in ("cat", "concat", "stack", "hstack", "vstack"):
        return _concatenate(run, name, call)
    if name == "einsum" and isinstance(first, str):
        operands = members_of(call.args[1]) if len(call.args) == 2 else call.args[1:]
        if operands and len(operands) > 1:  # Of one operand it may give a view.
            return autograd.apply(run, PASS_THROUGH, operands)
    if name in ("dropout", "dropout1d", "dropout2d"):
        return dropout(run, first, call.get(1, "p", 0.5), call.get(2, "training", True), call.get(3, "inplace", False))
    if isinstance(first, Tensor) and "out" not in call.keywords and (result := _rearrange(run, first, name, call)):
        return result
    if name.endswith("_") or name.startswith(("_", "register")):
        return run.unknown(*call.values())
    return unmodelled(run, call)


def unmodelled(run: Machine, call: Call) -> Value:
    """A torch function that is not in the tables. It leaves the graphs of its operands alone."""
    values = [member for value in call.values() for member in members_of(value) or (value,)]
    autograd.blur(run, values)
    return run.unknown(*(value for value in values if not isinstance(value, Tensor)))


def created(run: Machine, call: Call, rank: int | None, dense: bool = True) -> Value:
    if "out" in call.keywords:
        return unmodelled(run, call)
    tensor, wanted = autograd.fresh(run, rank, dense), call.get(None, "requires_grad", False)
    return tensor if wanted is False else autograd.make_leaf(run, tensor, wanted)


def dropout(run: Machine, value: Value, rate: Value, training: Value, inplace: Value) -> Value:
    if not isinstance(value, Tensor):
        return UNKNOWN
    if training is False or (isinstance(rate, int | float) and rate == 0):
        return value
    if training is not True or not isinstance(rate, float) or not isinstance(inplace, bool):
        return autograd.view_or_copy(run, value, value.rank)
    return (autograd.apply_in_place if inplace else autograd.apply)(run, Operation(shape="pointwise"), [value])


def discrete(run: Machine) -> Tensor:
    result = autograd.fresh(run)
    result.discrete = True
    return result


def _compute(run: Machine, operation: Operation, call: Call, in_place: bool) -> Value:
    if call.keywords.keys() & {"rounding_mode", "dtype", "return_indices", "max_norm"}:
        return unmodelled(run, call)
    if operation.operands[0] == "condition" and len(call.values()) == 1:
        return UNKNOWN
    operands = [call.get(index, name) for index, name in enumerate(operation.operands)]
    named = {*operation.operands, "out", "inplace"}
    extras = [*call.args[len(operands) :], *(value for name, value in call.keywords.items() if name not in named)]
    if any(isinstance(extra, str) for extra in extras) and "weight" in operation.operands:
        operation = replace(operation, saves=operation.saves[1:])  # padding="same" may pad a copy of the input.
    if operation is OPERATIONS["norm"] and call.get(1, "p") == "nuc":
        operation = Operation()
    if in_place:
        return autograd.apply_in_place(run, operation, operands, extras)
    result, out = autograd.apply(run, operation, operands, extras), call.keywords.get("out")
    if out is None:
        return result if operation.results == 1 else (result, *_further_results(result, operation.results - 1))
    if result.requires_grad:
        run.report(Evidence(OUT, {"written": run.here()}))
    return autograd.apply_in_place(run, PASS_THROUGH, [out, result])


def _further_results(first: Tensor, count: int) -> list[Tensor]:
    return [replace(first, storage=Storage()) for _ in range(count)]


def _concatenate(run: Machine, name: str, call: Call) -> Value:
    given = call.get(0, "tensors")
    if "out" in call.keywords:
        return unmodelled(run, call)
    operands = members_of(given)
    if operands is None:
        operands = (*(() if getattr(given, "escaped", True) else getattr(given, "members", ())), UNKNOWN)
    run.heap.spend(len(operands) // 4)
    result = autograd.apply(run, PASS_THROUGH, operands)
    ranks = [operand.rank for operand in operands if isinstance(operand, Tensor) and operand.rank is not None]
    if len(ranks) == len(operands) > 0 and name in ("cat", "concat", "stack"):
        result.rank = max(ranks) + (name == "stack")
    return result


def _rearrange(run: Machine, tensor: Tensor, name: str, call: Call) -> Value:
    """None if the name is not one of those that keep a tensor's values."""
    others = call.values()[1:]
    if name == "detach":
        run.cuts += [run.here()] if tensor.requires_grad else []
        alias = Tensor(tensor.storage, run.here(), rank=tensor.rank, dense=tensor.dense, inference=tensor.inference)
        return replace(alias, expanded=True, made=tensor.made) if tensor.expanded else alias
    if name in ("long", "int", "bool"):
        result = discrete(run)
        result.inference = False  # It may be the tensor itself.
        return result
    if name in DISCRETE:
        return discrete(run)
    if name in SPLITS:
        return pieces(run, tensor, name == "unbind")
    if any(isinstance(other, External) and other.name not in FLOATING for other in others):
        return None  # Another type, or another memory format.
    if name in CASTS:
        if any(isinstance(other, Tensor) and not other.requires_grad for other in others):
            return None
        result = autograd.view_or_copy(run, tensor, tensor.rank)
        result.dense = tensor.dense
        return result
    rank = _rank_after(tensor, name, others)
    if name in VIEWS:
        result = autograd.view(run, tensor, rank, tensor.dense and name in ("view", "view_as", "squeeze", "unsqueeze"))
        if name == "expand" and rank is not None and tensor.rank is not None:
            added = (members_of(others[0]) or others)[: max(rank - tensor.rank, 0)]
            result.expanded = any(type(size) is int and size > 1 for size in added)
        return result
    if name in RESHAPES:
        is_view = tensor.dense and name.startswith("reshape")
        result = autograd.view(run, tensor, rank) if is_view else autograd.view_or_copy(run, tensor, rank)
        result.dense = tensor.dense or (name == "contiguous" and not others)
        return result
    if name in ("max", "min") and not others:
        return autograd.apply(run, Operation(), [tensor])
    if name in ("max", "min") and (type(others[0]) is int or "dim" in call.keywords) or name in ("topk", "sort"):
        return Selection((autograd.apply(run, Operation(), [tensor]), discrete(run)))
    return None


def _rank_after(tensor: Tensor, name: str, arguments: tuple[Value, ...]) -> int | None:
    if name in ("view", "reshape", "expand"):
        return rank_of_size(arguments)
    if tensor.rank is not None and name == "unsqueeze":
        return tensor.rank + 1
    return tensor.rank if name in ("t", "transpose", "permute", "movedim", "narrow", "contiguous") else None


def rank_of_size(arguments: tuple[Value, ...]) -> int | None:
    if len(arguments) != 1:
        return len(arguments) if arguments and all(map(is_number, arguments)) else None
    sizes = members_of(arguments[0])
    return len(sizes) if sizes is not None else 1 if is_number(arguments[0]) else None


def _sizes(tensor: Tensor) -> Value:
    return SIZES if tensor.rank is None or tensor.escaped else (NUMBER,) * tensor.rank


def _is_position(index: Value) -> bool:
    return index is NUMBER or type(index) is int
