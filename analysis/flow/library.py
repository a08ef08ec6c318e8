"""Calls of things that are imported from outside the project."""

import itertools
import math
from dataclasses import replace

from ...faults.left_graph.rule import DEEPCOPY
from . import autograd, backward, modules, optimizers, python, tensors
from .attributes import defined
from .containers import iteration, known_members
from .evidence import Sighting, Stacks
from .graph import AbstractStorage, AbstractTensor
from .machine import Machine, PathEnds
from .operations import OPTIMIZERS, PASS_THROUGH, OpModel
from .values import (
    MISSING,
    NUMBER,
    UNKNOWN,
    Arguments,
    Bound,
    External,
    GradMode,
    Instance,
    Items,
    Method,
    RunEnds,
    Super,
    Table,
    UserFunction,
    Value,
    as_answer,
    as_value,
    certain_members,
    is_number,
)
from .views import rank_of_size

SIZED_FACTORIES = {"zeros", "ones", "empty", "rand", "randn"}
FACTORY_RANKS = {"arange": 1, "linspace": 1, "randperm": 1, "eye": 2, "randint": None}
LIKE_FACTORIES = {f"{name}_like" for name in (*SIZED_FACTORIES, "full")}
FROM_DATA = {"tensor", "from_numpy", "FloatTensor", "LongTensor"}
# Context managers, and what each changes in the mode.
GRAD_MODES: dict[str, dict[str, bool | None]] = {
    "no_grad": {"grad": False},
    "enable_grad": {"grad": True},
    "autocast": {"casts": True},
    "amp.autocast": {"casts": True},
    "cuda.amp.autocast": {"casts": True},
    "set_detect_anomaly": {},
    "detect_anomaly": {},
    "profiler.record_function": {},
    "cuda.device": {},
}
# These read their arguments, and neither keep nor change anything that the analysis relies on.
READERS = (
    "json.",
    "logging.",
    "numpy.",
    "torch.allclose",
    "torch.equal",
    "torch.manual_seed",
    "torch.nn.utils.clip_grad_",
    "torch.nn.utils.parameters_to_vector",
    "torch.optim.lr_scheduler.",
    "torch.save",
)
# These change what autograd or every module does from then on.
GLOBAL_CHANGES = ("register_module_", "register_optimizer_", "torch._C.", "torch.__future__.")
LIST_READERS = {"mean", "sum", "std", "stack", "concatenate"}
PROGRESS_BARS = {"tqdm.tqdm", "tqdm.auto.tqdm"}
NUMBER_FUNCTIONS = {"math.sqrt", "math.log", "math.exp", "math.ceil", "math.floor"}
NUMBER_FUNCTIONS |= {"random.random", "time.time"}
COPY_HOOKS = ("__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
DISTRIBUTION = "Distribution"
PARAMETERS = "<parameters>"
DISTRIBUTIONS = {"Normal", "Categorical", "Bernoulli"}


def call_external(run: Machine, name: str, call: Arguments) -> Value:
    if "." not in name:
        return python.call_builtin(run, name, call)
    if name.startswith("numpy."):
        _check_conversion(run, name.removeprefix("numpy."), call)
    if name.startswith(READERS):
        callbacks = [value for value in call.values() if isinstance(value, UserFunction | Bound)]
        return run.unknown(*callbacks)
    if name.startswith("torch."):
        if any(change in name for change in GLOBAL_CHANGES):
            raise RunEnds
        return _call_torch(run, name.removeprefix("torch."), call)

    if name in NUMBER_FUNCTIONS:
        return NUMBER
    if name == "copy.deepcopy" and len(call.args) == 1:
        return _deep_copy(run, call.args[0], {})
    if name == "itertools.product" and not call.keywords:
        sequences, partial = _members_of_each(run, call.args)
        run.heap.spend(math.prod(map(len, sequences)) // 4)  # First, as the product may be huge.
        return run.new_list(list(itertools.product(*sequences)), partial, once=True)
    if name == "itertools.chain":
        sequences, partial = _members_of_each(run, call.args)
        return run.new_list(list(itertools.chain(*sequences)), partial, once=True)
    if name in PROGRESS_BARS:
        walked = call.get(0, "iterable")
        if isinstance(walked, range):
            return walked
        return iteration(run, run.unknown(*call.values()))
    if name == "tqdm.trange":
        return python.call_builtin(run, "range", Arguments(call.args))
    if name == "contextlib.nullcontext" and not call.values():
        return GradMode({})
    if name in ("sys.exit", "os._exit"):
        raise PathEnds
    return run.unknown(*call.values())


def _members_of_each(run: Machine, values: tuple[Value, ...]) -> tuple[list[tuple[Value, ...]], bool]:
    """The known members of each iterable, and whether any may have more."""
    found = [known_members(run, python.iterable(value)) for value in values]
    return [known.members for known in found], any(known.partial for known in found)


def _call_torch(run: Machine, name: str, call: Arguments) -> Value:
    package, _, last = name.rpartition(".")
    manager = name.removeprefix("autograd.").removeprefix("grad_mode.")
    if manager in GRAD_MODES or manager in ("set_grad_enabled", "inference_mode"):
        return _grad_mode(run, manager, call)
    if name.startswith("nn.") and name.removeprefix("nn.") in modules.MODULES:
        return modules.new_module(run, name.removeprefix("nn."), call)
    if name == "compile":
        run.compiles = True
        return call.get(0, "model", External("torch.compile"))  # Without one, it is a decorator.
    if f"torch.{name}" in optimizers.SCALERS:
        return optimizers.new_scaler(run)
    has_lone_tensor = len(call.args) == 1 and isinstance(call.args[0], AbstractTensor)
    if name == "autograd.Variable" and has_lone_tensor:
        alias = tensors.call_function(run, "detach", Arguments(call.args))
        return autograd.make_leaf(run, alias, call.get(None, "requires_grad", False))
    if package == "optim" and last in (*OPTIMIZERS, "LBFGS"):
        return optimizers.new_optimizer(run, call)
    if name in ("nn.Parameter", "nn.parameter.Parameter"):
        data = call.get(0, "data")
        tensor = autograd.fresh(run, autograd.rank_of(data))
        tensor.parameter = True
        return autograd.make_leaf(run, tensor, call.get(1, "requires_grad", True))
    if package == "nn.init":
        if last.endswith("_"):
            return call.get(0, "tensor")
        return UNKNOWN
    if name == "autograd.backward":
        return backward.backward(run, call)
    if name == "autograd.grad":
        return backward.grad(run, call)
    if name == "is_tensor" and call.args:
        return python.is_tensor(call.args[0])
    if name == "is_grad_enabled":
        return as_value(run.recording)

    if package in ("", "nn.functional"):
        return _create(run, name, call) or tensors.call_function(run, last, call)
    if package.startswith("distributions") and last in DISTRIBUTIONS:
        return _new_distribution(run, call)
    if package == "linalg":
        return tensors.call_function(run, name, call)
    if package in ("distributions", "fft", "special"):
        return tensors.unmodelled(run, call)
    return run.unknown(*call.values())


def _check_conversion(run: Machine, name: str, call: Arguments) -> None:
    """A numpy function that converts a tensor fails where `Tensor.numpy` does."""
    if "dtype" in call.keywords:
        return
    first = call.get(0, "a")
    if name in LIST_READERS:
        # Some of these hand a lone tensor to its own method, but all convert the members of a list.
        converted = certain_members(first)
    elif name in ("array", "asarray") and len(call.args) == 1:
        converted = (*certain_members(first), first)
    else:
        return
    for value in converted:
        if isinstance(value, AbstractTensor):
            tensors.call_method(run, value, "numpy", Arguments())


def _grad_mode(run: Machine, name: str, call: Arguments) -> Value:
    switch = call.get(0, "mode", True)
    is_decorating = isinstance(switch, UserFunction | Bound)
    if is_decorating and name in ("no_grad", "enable_grad", "inference_mode"):
        return run.unknown(switch)
    if name == "inference_mode":
        if switch is True:
            return GradMode({"inference": True, "grad": False})
        # Leaving inference mode also switches gradients on.
        return GradMode({"inference": None, "grad": None})
    if name == "set_grad_enabled":
        # It switches at once, with or without a `with`.
        previous = run.mode
        run.mode = replace(previous, grad=as_answer(switch))
        return GradMode({"grad": run.mode.grad}, previous)
    return GradMode(dict(GRAD_MODES[name]))


def _create(run: Machine, name: str, call: Arguments) -> Value:
    """None if the function is not a factory."""
    first = call.get(0, "input")
    if name in SIZED_FACTORIES:
        return tensors.created(run, call, rank_of_size(call.args))
    if name == "full":
        return tensors.created(run, call, rank_of_size(call.args[:1]))
    if name in FACTORY_RANKS:
        return tensors.created(run, call, FACTORY_RANKS[name])
    if name in LIKE_FACTORIES:
        return tensors.created(run, call, autograd.rank_of(first), autograd.is_dense(first))
    if name not in FROM_DATA or (isinstance(first, AbstractTensor) and name != "tensor"):
        return None

    if not is_number(first):
        run.cuts.append(run.here())
    is_scalar = name == "tensor" and is_number(first)  # To `FloatTensor`, a number is a size.
    return tensors.created(run, call, 0 if is_scalar else None, dense=False)


def _deep_copy(run: Machine, value: Value, copies: dict[int, Value]) -> Value:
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
            copy.members = tuple(_deep_copy(run, member, copies) for member in value.members)
        case Table():
            copy = copies[id(value)] = run.new_table({})
            for key, member in value.entries.items():
                copy.entries[key] = _deep_copy(run, member, copies)
        case Instance() if all(defined(value.kind, hook) is MISSING for hook in COPY_HOOKS):
            copy = copies[id(value)] = Instance(value.kind, run.new_names())
            for name, member in value.names.items():
                copy.names[name] = _deep_copy(run, member, copies)
        case tuple() if type(value) is tuple:
            copy = tuple(_deep_copy(run, member, copies) for member in value)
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


def _new_distribution(run: Machine, call: Arguments) -> Instance:
    held = tuple(_as_it_is_now(run, value) for value in call.values())
    return run.new_native(DISTRIBUTION, {PARAMETERS: held})


def call_distribution(run: Machine, distribution: Instance, name: str, call: Arguments) -> Value:
    held = distribution.names[PARAMETERS]
    if name == "log_prob":
        return autograd.apply(run, OpModel(), held, call.values())
    if name == "rsample":
        return autograd.apply(run, PASS_THROUGH, held)
    return autograd.fresh(run) if name == "sample" else UNKNOWN


def _as_it_is_now(run: Machine, value: Value) -> Value:
    """A distribution may hold the tensor or one derived from it. Only the present graph is sure."""
    if isinstance(value, AbstractTensor) and value.graph and run.recording:
        return AbstractTensor(AbstractStorage(), run.here(), True, value.graph)
    return UNKNOWN
