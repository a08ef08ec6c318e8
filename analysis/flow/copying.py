"""`copy.deepcopy`"""

from ...faults.left_graph.rule import DEEPCOPY
from . import autograd
from .attributes import defined
from .evidence import Sighting, Stacks
from .graph import AbstractTensor
from .machine import Machine
from .values import MISSING, UNKNOWN, Bound, Instance, Items, Method, Super, Table, Value

COPY_HOOKS = ("__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def deep_copy(run: Machine, value: Value, copies: dict[int, Value]) -> Value:
    if id(value) in copies:
        return copies[id(value)]
    if getattr(value, "escaped", False):
        return UNKNOWN
    with run.deeper():
        return _copy(run, value, copies)


def _copy(run: Machine, value: Value, copies: dict[int, Value]) -> Value:
    """A container's copy is registered before it is filled, as it may contain itself."""
    match value:
        case AbstractTensor():
            copy = copies[id(value)] = _copy_tensor(run, value)
        case Items():
            copy = copies[id(value)] = run.new_list((), value.partial)
            copy.members = tuple(deep_copy(run, member, copies) for member in value.members)
        case Table():
            copy = copies[id(value)] = run.new_table({})
            for key, member in value.entries.items():
                copy.entries[key] = deep_copy(run, member, copies)
        case Instance() if all(defined(value.kind, hook) is MISSING for hook in COPY_HOOKS):
            copy = copies[id(value)] = Instance(value.kind, run.new_names())
            for name, member in value.names.items():
                copy.names[name] = deep_copy(run, member, copies)
        case tuple() if type(value) is tuple:
            copy = tuple(deep_copy(run, member, copies) for member in value)
        case Instance() | Method() | Bound() | Super():
            copy = run.unknown(value)
        case _:
            copy = value
    return copy


def _copy_tensor(run: Machine, tensor: AbstractTensor) -> AbstractTensor:
    if tensor.graph and tensor.graph.leaf is None:
        stacks: Stacks = {"used": run.here(), "made": tensor.made}
        run.report(Sighting(DEEPCOPY, stacks, {"stores": tensor.mentions}))
    copy = autograd.fresh(run, tensor.rank)
    copy.parameter = tensor.parameter
    return autograd.make_leaf(run, copy, tensor.requires_grad)
