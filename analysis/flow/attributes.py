"""Reading and writing attributes, with Python's rules for classes."""

from pathlib import Path

from . import names, tensors
from .graph import AbstractTensor
from .machine import Machine
from .values import (
    MISSING,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Constant,
    External,
    Instance,
    Items,
    Method,
    RunEnds,
    Selection,
    Super,
    Table,
    UserFunction,
    Value,
)

GRADIENT = ("grad", "_grad")
TORCH_SETTINGS = ("torch.backends.", "torch._dynamo.config", "torch._inductor.config")


def get(run: Machine, owner: Value, name: str) -> Value:
    if name in GRADIENT:
        run.note("unknown", run.node)
    match owner:
        case AbstractTensor():
            return tensors.attribute(run, owner, name)
        case External() | Path():
            return names.module_attribute(run, owner, name)
        case Instance(escaped=False):
            value = owner.names.get(name, MISSING)
            if value is not MISSING:
                return value
            return _inherited(run, owner, owner.kind.lookup_order, name)
        case Super(receiver=Instance(escaped=False) as receiver):
            kinds = receiver.kind.lookup_order
            if owner.after in kinds:
                return _inherited(run, receiver, kinds[kinds.index(owner.after) + 1 :], name)
        case Class():
            return _class_attribute(owner, name)
        case Selection() if name == "values":
            return owner[0]
        case Selection() if name == "indices":
            return owner[1]
        case Items() | Table() | str():
            return Method(owner, name)
    if isinstance(owner, Constant):
        return UNKNOWN
    return run.unknown(owner)


def put(run: Machine, owner: Value, name: str, value: Value) -> None:
    """Deletes the attribute if the value is MISSING."""
    if name in GRADIENT:
        run.note("unknown", run.node)
    if isinstance(owner, AbstractTensor):
        tensors.set_attribute(run, owner, name, value)
    elif isinstance(owner, Instance) and _stores_plainly(owner, name):
        run.heap.bind(owner.names, name, value)
    elif isinstance(owner, Class):
        run.heap.bind(owner.names, name, value)
        run.heap.escape(value if owner.escaped else None)
    elif isinstance(owner, Path) and (file := run.project.file_of(owner)):
        names.bind(run, name, value, names.module_scope(run, file))
    elif isinstance(owner, External) and owner.name.startswith("torch") and not _is_setting(owner):
        raise RunEnds  # torch itself is being patched.
    else:
        run.heap.escape(owner, value)


def defined(kind: Class, name: str) -> Value:
    """What the class or an ancestor in the project gives the name. MISSING if none does."""
    return _first_definition(kind.lookup_order, name)


def _first_definition(kinds: tuple[Class, ...], name: str) -> Value:
    for kind in kinds:
        value = kind.names.get(name, MISSING)
        if value is not MISSING:
            return value
    return MISSING


def _class_attribute(kind: Class, name: str) -> Value:
    value = defined(kind, name)
    if value is MISSING:
        return Method(kind, name)
    if isinstance(value, UserFunction):
        if value.binding == "classmethod":
            return Bound(value, kind)
        return value
    return UNKNOWN if kind.escaped else value


def _inherited(run: Machine, instance: Instance, kinds: tuple[Class, ...], name: str) -> Value:
    value = _first_definition(kinds, name)
    if value is MISSING:
        if name == "__class__":
            return instance.kind
        return Method(instance, name)
    if _may_be_descriptor(value):
        return run.unknown(instance, value)  # A descriptor is handed the instance.
    if not isinstance(value, UserFunction):
        return UNKNOWN if instance.kind.escaped else value
    if value.binding == "property":
        return run.call(value, Arguments((instance,)))
    if value.binding == "staticmethod":
        return value
    if value.binding == "classmethod":
        return Bound(value, instance.kind)
    return Bound(value, instance)


def _may_be_descriptor(class_attribute: Value) -> bool:
    return class_attribute is UNKNOWN or isinstance(class_attribute, Instance)


def _stores_plainly(instance: Instance, name: str) -> bool:
    """Whether setting the attribute is known to do nothing else."""
    if instance.escaped or name.endswith("__"):
        return False
    return not _may_be_descriptor(defined(instance.kind, name))


def _is_setting(owner: External) -> bool:
    return f"{owner.name}.".startswith(TORCH_SETTINGS)
