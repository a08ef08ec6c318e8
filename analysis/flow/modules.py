"""The methods of `nn.Module` and of its containers."""

from . import autograd, layers
from .containers import known_members
from .graph import AbstractTensor
from .machine import Machine
from .values import (
    MISSING,
    UNKNOWN,
    Arguments,
    Class,
    Constant,
    Instance,
    Items,
    Names,
    Table,
    Value,
    is_vague,
    members_of,
)

SEQUENCES = {"Sequential", "ModuleList", "ParameterList"}
PARALLEL = "parallel.DistributedDataParallel"
MODULES = {*layers.LAYERS, *SEQUENCES, "Module", "ModuleDict", PARALLEL}
# Attributes that only the model has, under names that no program can use.
MEMBERS = "<members>"
BUFFERS = "<buffers>"  # Followed by a buffer's name.
REGISTRATIONS = {"register_buffer", "register_parameter", "add_module"}
CONVERSIONS = {"to", "cuda", "cpu", "float", "double", "half", "bfloat16"}
LISTINGS = {"parameters", "buffers", "modules", "children"}


def native_name(dotted: str) -> str | None:
    """The modelled module that a name means: "Linear" for "torch.nn.Linear"."""
    name = dotted.removeprefix("torch.nn.")
    return name if name != dotted and name in MODULES else None


def is_module(value: Value) -> bool:
    return isinstance(value, Instance) and value.kind.native in MODULES


def is_plain_tensor(value: Value) -> bool:
    """A `ParameterList` holds a new parameter in the place of one."""
    return isinstance(value, AbstractTensor) and not value.parameter


def contents(value: Value) -> Value:
    """The list or dict inside a container module, and any other value as it is."""
    if isinstance(value, Instance) and not value.escaped:
        return value.names.get(MEMBERS, value)
    return value


def new_module(run: Machine, native: str, call: Arguments) -> Instance:
    kind = Class(Names(__name__=native.rpartition(".")[2]), (), native)
    module = Instance(kind, run.new_names())
    _initialise(run, module, call)
    return module


def sliced(run: Machine, container: Instance, members: Items) -> Instance:
    return Instance(container.kind, run.new_names({"training": True, MEMBERS: members}))


def call_method(run: Machine, module: Instance, name: str, call: Arguments) -> Value:
    first = call.get(0, "name")
    if name == "__init__":
        return _initialise(run, module, call)
    if name == "forward":
        return _forward(run, module, call)
    if name.removeprefix("named_") in LISTINGS and not call.values():
        return _listing(run, module, name)
    if name in REGISTRATIONS and isinstance(first, str):
        default = UNKNOWN if len(call.values()) > 1 else None  # It may come under another keyword.
        return _register(run, module, name, first, call.get(1, "tensor", default))
    if name == "eval":
        return run.call(run.attribute(module, "train"), Arguments((False,)))
    if name in ("state_dict", "load_state_dict"):
        shares_tensors = call.keywords.keys() & {"assign", "keep_vars"}
        if shares_tensors:
            return run.unknown(module, *call.values())
        return UNKNOWN

    if name == "train":
        _set_training(run, module, call.get(0, "mode", True))
    elif name == "compile":
        run.compiles = True
    elif name == "requires_grad_":
        for tensor in parameters(run, module):
            autograd.make_leaf(run, tensor, call.get(0, "requires_grad", True))
    elif name == "zero_grad":
        for tensor in parameters(run, module):
            run.heap.set(tensor, "has_grad", False)
    elif name == "apply" and call.args:
        descendants, _ = _descendants(run, module)
        for part in reversed(descendants):  # torch visits a module after its children.
            run.call(call.args[0], Arguments((part,)))
    elif name not in CONVERSIONS:
        return run.unknown(module, *call.values())
    return module


def parameters(run: Machine, module: Instance) -> list[AbstractTensor]:
    listed = _listing(run, module, "parameters").members
    return [tensor for tensor in listed if isinstance(tensor, AbstractTensor)]


def _initialise(run: Machine, module: Instance, call: Arguments) -> None:
    attributes = _initial_attributes(run, module.kind.native, call)
    run.heap.bind(module.names, "training", True)
    if attributes is None:
        run.heap.escape(module, *call.values())
        return
    for name, value in attributes.items():
        run.heap.bind(module.names, name, value)


def _initial_attributes(run: Machine, native: str, call: Arguments) -> dict[str, Value] | None:
    """None if these arguments are not modelled."""
    if native in layers.LAYERS:
        return layers.build(run, native, call)
    if native == PARALLEL:
        if "mixed_precision" in call.keywords:
            return None
        return {"module": call.get(0, "module")}
    if native in SEQUENCES or native == "ModuleDict":
        members = _initial_members(run, native, call)
        return None if members is None else {MEMBERS: members}
    return {}


def _initial_members(run: Machine, native: str, call: Arguments) -> Items | Table | None:
    if call.keywords:
        return None
    if not call.args:
        if native == "ModuleDict":
            return run.new_table({})
        return run.new_list(())

    first = call.args[0]
    if native == "ModuleDict":
        is_known = isinstance(first, Table) and not first.escaped
        return run.new_table(first.entries) if is_known else None
    if native == "Sequential":
        is_mapping = len(call.args) == 1 and not is_module(first)
        return None if is_mapping else run.new_list(call.args)
    members, partial = known_members(run, contents(first))
    if any(map(is_plain_tensor, members)):
        return None
    return run.new_list(members, partial)


def _register(run: Machine, module: Instance, method: str, name: str, value: Value) -> None:
    run.heap.bind(module.names, name, value)
    if method == "register_buffer":
        run.heap.bind(module.names, f"{BUFFERS}{name}", True)
    elif MEMBERS in module.names:
        run.heap.escape(module)


def _forward(run: Machine, module: Instance, call: Arguments) -> Value:
    native = module.kind.native
    if native in layers.LAYERS:
        return layers.forward(run, module, native, call)
    if native == PARALLEL and not call.keywords:
        # It may move the arguments to its device, and may copy the result.
        wrapped = module.names.get("module", UNKNOWN)
        moved = tuple(_moved(run, argument) for argument in call.args)
        return _moved(run, run.call(wrapped, Arguments(moved)))
    if native != "Sequential" or len(call.args) != 1:
        return run.unknown(module, *call.values())

    members = members_of(contents(module))
    # A module that is set as an attribute of a Sequential joins its sequence.
    if members is None or any(map(is_module, module.names.values())):
        return run.unknown(module, *call.values())
    value = call.args[0]
    for member in members:
        value = run.call(member, Arguments((value,)))
    return value


def _moved(run: Machine, value: Value) -> Value:
    if isinstance(value, AbstractTensor):
        return autograd.view_or_copy(run, value, value.rank)
    if isinstance(value, Constant):
        return value
    return run.unknown(value)


def _set_training(run: Machine, module: Instance, mode: Value) -> None:
    run.heap.bind(module.names, "training", mode)
    parts, _ = _parts(run, module)
    for _, child in parts:
        if is_module(child):
            run.call(run.attribute(child, "train"), Arguments((mode,)))


def _parts(run: Machine, module: Instance) -> tuple[list[tuple[str, Value]], bool]:
    """Everything that a module holds directly, by name, and whether it may hold more."""
    if module.escaped:
        return [], True
    parts = []
    for name, value in module.names.items():
        if name != MEMBERS and value is not MISSING:
            parts.append((name, value))
    members = module.names.get(MEMBERS)
    if isinstance(members, Items) and not members.escaped:
        parts += [(str(index), member) for index, member in enumerate(members.members)]
    elif isinstance(members, Table) and not members.escaped:
        parts += [(str(key), member) for key, member in members.entries.items()]
    run.heap.spend(len(parts))

    hides_members = getattr(members, "escaped", False) or getattr(members, "partial", False)
    is_opaque = layers.WEIGHTS in module.names
    return parts, hides_members or is_opaque or any(is_vague(value) for _, value in parts)


def _descendants(run: Machine, root: Instance) -> tuple[dict[Instance, str], bool]:
    """The path of each module, in the order of `named_modules`, and whether there may be more."""
    paths: dict[Instance, str] = {}
    partial = False
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if module in paths:
            continue
        paths[module] = path
        parts, may_hold_more = _parts(run, module)
        partial |= may_hold_more
        for name, part in reversed(parts):
            if is_module(part):
                pending.append((_joined(path, name), part))
    return paths, partial


def _listing(run: Machine, root: Instance, method: str) -> Items:
    """The result of `parameters`, `named_children` and the like."""
    kind = method.removeprefix("named_")
    modules, partial = _descendants(run, root)
    if kind == "modules":
        paths = modules
    elif kind == "children":
        paths = _held_by(run, {root: ""}, kind)
    else:
        paths = _held_by(run, modules, kind)
    if kind == "buffers":
        # BatchNorm's running statistics are not modelled.
        partial |= any(module.kind.native.startswith("Batch") for module in modules)

    if method == kind:
        listed = run.new_list(list(paths), partial, once=True)
        listed.module = root if kind == "parameters" else None
        return listed
    named = []
    for part, path in paths.items():
        is_real = "<" not in path  # Otherwise only the model has that name.
        named.append((path if is_real else UNKNOWN, part))
    return run.new_list(named, partial, once=True)


def _held_by(run: Machine, modules: dict[Instance, str], kind: str) -> dict[Value, str]:
    """The path of each part of this kind. A shared one is listed once, under its first path."""
    paths: dict[Value, str] = {}
    for module, path in modules.items():
        parts, _ = _parts(run, module)
        for name, part in parts:
            if _belongs(kind, module, name, part):
                paths.setdefault(part, _joined(path, name))
    return paths


def _belongs(kind: str, module: Instance, name: str, part: Value) -> bool:
    if kind == "children":
        return is_module(part)
    if kind == "parameters":
        return isinstance(part, AbstractTensor) and part.parameter
    return isinstance(part, AbstractTensor) and BUFFERS + name in module.names


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
