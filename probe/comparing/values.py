"""Traces the operations that lead to one step, with a few sums over each value and over its gradient.

The sums ignore the order of the elements, and add up over the parts of a batch. So they can be held against those of a
run with other micro-batches, other ranks or another implementation: see `verification/configurations/narrowing`.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import places, torch_api
from ..log.history import tensors_in
from ..mapping.naming import named_modules, running_variables
from ..observer import BackwardCall, Call, Observer, Trace
from ..patches import Patches
from ..recording.state import gradient_of, parameters_of
from .format import Dataflow, Operation, OptimizerState, Value

MOST_OPERATIONS = 100_000
MOST_ELEMENTS = 1 << 28  # of one value; a larger one is a whole data set
CHUNK = 1 << 20
HUGE = 1e30  # a number beyond this is a mask
PLAIN = (bool, int, float, str, torch.dtype)


class Seen(NamedTuple):
    value: int
    version: int


class Values(Observer):
    @classmethod
    def takes_part(cls, trace: Trace) -> bool:
        comparing = trace.plan["comparing"]
        return bool(comparing and comparing["traced"])

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.recorder = trace.recorder
        comparing, weights = trace.plan["comparing"], trace.recorder.by_value
        assert comparing and comparing["traced"] and weights
        self.iteration, self.optimizer = comparing["traced"]
        self.name_of_weight = weights.name
        self.flow = weights.found["dataflow"] = Dataflow(
            stacks=[], operations=[], values=[], is_scaled=False, optimizer=None
        )

        self.seen: torch_api.ByIdentity[Seen] = torch_api.ByIdentity()
        self.last_writes: dict[int, int] = {}  # the value that each gave, by address
        self.stacks: dict[int, int] = {}  # by the id of the frames
        self.modules: list[torch.nn.Module] = []  # those that are running, outermost first
        self.module_names: torch_api.ByIdentity[str] = torch_api.ByIdentity()
        self.gradient_addresses: set[int] = set()
        self.weight_addresses: set[int] = set()
        self.backwards = 0
        self.scale = 1.0  # of the last loss
        self.depth = 0  # in custom Functions

    @property
    def is_open(self) -> bool:
        """An iteration is counted at its first step, so the work for that step has the number before."""
        has_begun = bool(self.recorder.step_counts) and self.recorder.counter.iterations >= self.iteration - 1
        has_room = len(self.flow["operations"]) < MOST_OPERATIONS
        return has_begun and has_room and self.flow["optimizer"] is None and not torch_api.in_transform()

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.autograd.Function, "apply", self._apply)
        patches.wrap(torch_api.GRAD_SCALER, "scale", self._scale)
        torch_api.wrap_module_calls(patches, self._call_module)

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        """The scaled loss passes for the loss, and the gradients are divided by the scale."""
        scaled = scale(scaler, outputs)
        with torch_api.unobserved():
            self.scale = scaler.get_scale()
            self.flow["is_scaled"] |= self.scale != 1
            for loss, result in zip(tensors_in(outputs), tensors_in(scaled)):
                if seen := self.seen.get(loss):
                    self.seen[result] = Seen(seen.value, torch_api.version(result))
        return scaled

    def _call_module(self, call: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.modules.append(module)
        try:
            return call(module, *args, **kwargs)
        finally:
            self.modules.pop()

    def _module_name(self) -> str:
        if not self.modules:
            return ""
        module = self.modules[-1]
        if module not in self.module_names:
            for name, each in named_modules(running_variables(), self.recorder.state.modules().values()):
                self.module_names[each] = self.module_names.get(each) or name
            self.module_names[module] = self.module_names.get(module) or type(module).__name__
        return self.module_names[module]

    # Operations

    def run_operation(self, call: Call, run: Callable[[Call], Any]) -> Any:
        """The inputs are read first, since the operation may write to them."""
        if call.is_in_step or not self.is_open:
            return run(call)
        name = call.operation.name
        takes_only_shape = name.endswith("_like") or name.startswith("new_")
        operation = self._begin(name, call.operation.frames, [] if takes_only_shape else call.inputs)
        operation["arguments"] = _arguments(call)
        generators = _generators(call)
        before = [generator.get_state() for generator in generators]
        result = run(call)
        for generator, state in zip(generators, before):
            if not torch.equal(state, generator.get_state()):
                operation["drawn_from"] = zlib.crc32(bytes(state.tolist()))
        return result

    def on_operation(self, call: Call) -> None:
        if not self.is_open:
            return
        operation = self.flow["operations"][-1]
        # A collective writes without a new version.
        written = set(map(torch_api.address, call.inputs if call.operation.name == "all_reduce" else call.written))
        if written & self.gradient_addresses:
            operation["writes"] = "gradients"
        elif written & self.weight_addresses:
            operation["writes"] = "weights"

        is_view = call.operation.is_view and all(each.numel() == call.inputs[0].numel() for each in call.results)
        self._note_results(call.results, "view" if is_view else "result")
        for address in filter(None, map(torch_api.address, call.written)):
            self.last_writes[address] = len(self.flow["values"]) - 1

    def _apply(self, apply: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_open or torch_api.is_in_backward():
            return apply(function, *args, **kwargs)
        self.depth += 1
        try:
            result = apply(function, *args, **kwargs)
        finally:
            self.depth -= 1
        with torch_api.unobserved():
            operation = self._begin(f"{function.__name__}.apply", places.here(), tensors_in(list(args)))
            operation["inputs"] += [self.seen[each].value for each in tensors_in(result) if each in self.seen]
            operation["backward"] = places.resolve(places.definition(function.backward))
            self._note_results(tensors_in(result), "result")
        return result

    def before_backward(self, backward: BackwardCall) -> None:
        if self.is_open and backward.accumulates:
            with torch_api.unobserved():
                operation = self._begin("backward", places.here(), tensors_in(list(backward.roots)))
                if self.optimizer in self.recorder.owners_of(backward.graph.leaves) or self._may_be_nested(backward):
                    gradients = filter(_has_signal, map(gradient_of, self._weights()))
                    operation["adds"] = "afresh" if next(gradients, None) is None else "to earlier"
            self.backwards += 1

    def _may_be_nested(self, backward: BackwardCall) -> bool:
        """The graph does not show the weights inside a reentrant checkpoint."""
        return not self.recorder.owners_of(backward.graph.leaves)

    def after_backward(self, backward: BackwardCall) -> None:
        if self.is_open:
            gradients = map(gradient_of, self._weights())
            self.gradient_addresses = {torch_api.address(each) for each in gradients if each is not None}

    def on_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        if self.is_open and self.backwards and self.optimizer in self.recorder.owners_of(parameters):
            self._begin("zero_grad", places.here(), [])["writes"] = "gradients"

    def assign(self, attribute: str, tensor: torch.Tensor, value: Any) -> Any:
        if self.is_open and id(tensor) in self.recorder.owners:
            if attribute == "data":
                self._begin("data =", places.here(), [])["writes"] = "weights"
            elif attribute == "grad" and value is not None:
                self._begin("grad =", places.here(), [])["writes"] = "gradients"
        return value

    def _weights(self) -> list[torch.Tensor]:
        optimizer = self.recorder.optimizer(self.optimizer)
        return [] if optimizer is None else parameters_of(optimizer)

    def _begin(self, name: str, frames: places.Frames, inputs: list[torch.Tensor]) -> Operation:
        if not self.weight_addresses and self.recorder.counter.iterations:
            self.weight_addresses = set(map(torch_api.address, self._weights()))
        if id(frames) not in self.stacks:
            self.stacks[id(frames)] = len(self.flow["stacks"])
            self.flow["stacks"].append(places.resolve(frames))
        operation = Operation(
            name=name,
            arguments="",
            stack=self.stacks[id(frames)],
            module=self._module_name(),
            inputs=[],
            backwards=self.backwards,
            drawn_from=0,
            is_inner=self.depth > 0,
            backward=[],
            writes=None,
            adds=None,
        )
        self.flow["operations"].append(operation)
        for position, tensor in enumerate(inputs):
            operation["inputs"] += self._inputs_for(tensor, position)
        return operation

    # Values

    def _inputs_for(self, tensor: torch.Tensor, position: int) -> list[int]:
        seen = self.seen.get(tensor)
        is_weight = isinstance(tensor, torch.nn.Parameter) or id(tensor) in self.recorder.owners
        written = self.last_writes.get(torch_api.address(tensor), -1)
        if seen and written > seen.value and not is_weight:
            # Another view has written to it.
            return [seen.value, written]
        # A write to `.data` makes no new version.
        is_unchanged = seen and written <= seen.value and seen.version == torch_api.version(tensor)
        if seen and is_unchanged and is_weight == (self.flow["values"][seen.value]["kind"] == "weight"):
            return [seen.value]
        value = self._add(tensor, position, "weight" if is_weight else "input")
        value["name"] = self.name_of_weight(tensor) if is_weight else ""
        return [len(self.flow["values"]) - 1]

    def _note_results(self, results: list[torch.Tensor], kind: Any) -> None:
        for position, tensor in enumerate(results):
            value = self._add(tensor, position, kind)
            if kind == "result" and value["sums"] and tensor.grad_fn is not None:
                tensor.register_hook(_GradientHook(self, value, tensor.detach()))

    def _add(self, tensor: torch.Tensor, position: int, kind: Any) -> Value:
        value = Value(
            operation=len(self.flow["operations"]) - 1,
            position=position,
            kind=kind,
            name="",
            requires_grad=tensor.requires_grad,
            is_scalar=tensor.numel() == 1,
            sums=[] if kind == "view" else _sums_if_readable(tensor),
            live_sums=[],
            gradient=[],
        )
        self.seen[tensor] = Seen(len(self.flow["values"]), torch_api.version(tensor))
        self.flow["values"].append(value)
        return value

    # The step

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        is_due = self.recorder.counter.iterations == self.iteration and self.flow["optimizer"] is None
        if is_due and self.optimizer in self.recorder.owners_of(parameters):
            optimizer = self.recorder.optimizer(self.optimizer)
            defined = places.definition(type(optimizer).step)
            self.flow["optimizer"] = OptimizerState(
                kind=type(optimizer).__name__,
                stack=places.resolve(places.here()),
                defined=places.resolve(defined) if defined and places.is_users(defined[0][0].co_filename) else [],
                squares=_state(optimizer),
            )

    def after_step(self, parameters: list[torch.Tensor]) -> None:
        """For a step with a closure."""
        self.before_step(parameters)


class _GradientHook:
    def __init__(self, tracer: Values, value: Value, tensor: torch.Tensor) -> None:
        self.tracer = tracer
        self.value = value
        self.tensor = tensor
        self.version = torch_api.version(tensor)

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if gradient is None or torch_api.in_transform() or self.tracer.flow["optimizer"]:
            return
        with torch_api.aside():
            is_intact = torch_api.version(self.tensor) == self.version and _is_readable(self.tensor)
            if not is_intact or not _is_readable(gradient) or _local(gradient).shape != _local(self.tensor).shape:
                self.value["gradient"] = [float("nan")]
                return
            sums = _summed(_gradient_sums, self.tensor, gradient)
        # DistributedDataParallel averages over the ranks.
        _, ranks = torch_api.rank_and_ranks()
        squares, *products = sums[:4]
        factor = ranks * self.tracer.scale
        found = [squares / factor**2, *(each / factor for each in products)]
        earlier = self.value["gradient"] or [0.0] * len(found)
        self.value["gradient"] = [old + new for old, new in zip(earlier, found)]
        self.value["live_sums"] = sums[4:]


def features(x: torch.Tensor) -> list[torch.Tensor]:
    """Each is zero at zero. The last two wind through every scale, and so tell apart values with equal moments."""
    angle = 3 * (4 * x).asinh()
    return [x, x * x, x * x * x, angle.sin(), angle.cos() - 1]


def _sums(x: torch.Tensor) -> list[torch.Tensor]:
    return [(x != 0).sum().double(), *(feature.sum() for feature in features(x))]


def _gradient_sums(x: torch.Tensor, gradient: torch.Tensor) -> list[torch.Tensor]:
    is_live = (gradient != 0).double()
    found = features(x)
    products = [gradient.dot(each) for each in (gradient, x, found[3], found[4] + 1)]
    return [*products, is_live.dot((x != 0).double()), *map(is_live.dot, found)]


def _sums_if_readable(tensor: torch.Tensor) -> list[float]:
    try:
        return _summed(_sums, tensor) if _is_readable(tensor) else []
    except NotImplementedError:
        # No kernel takes it, as none does the bare tensors in which `torch.load` holds its storages.
        return []


def _summed(sums: Callable[..., list[torch.Tensor]], *tensors: torch.Tensor) -> list[float]:
    with torch_api.aside(), torch_api.autocasting({}):
        chunks = zip(*(_local(tensor).reshape(-1).split(CHUNK) for tensor in tensors))
        return functools.reduce(torch.add, (torch.stack(sums(*map(_widened, each))) for each in chunks)).tolist()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return torch_api.parts(tensor.detach())[0]


def _widened(chunk: torch.Tensor) -> torch.Tensor:
    if chunk.is_complex():
        chunk = chunk.real + chunk.imag
    # A negative label is padding. Apple's GPUs have no float64.
    wide = (chunk.cpu() if chunk.is_mps else chunk).double()
    return wide.where(wide.abs() < HUGE, 0.0) if chunk.is_floating_point() else wide.clamp(min=0)


def _has_signal(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and torch_api.has_values(gradient) and bool(_local(gradient).any())


def _is_readable(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and torch_api.has_values(tensor) and tensor.numel() <= MOST_ELEMENTS


def _arguments(call: Call) -> str:
    given = [("", each) for each in call.args] + [(f"{name}=", each) for name, each in call.kwargs.items()]
    return ", ".join(f"{name}{value!r}" for name, value in given if type(value) in PLAIN)


def _generators(call: Call) -> list[torch.Generator]:
    if call.kwargs.get("generator") is not None:
        return [call.kwargs["generator"]]
    if torch.cuda.is_initialized():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


def _state(optimizer: Any) -> dict[str, float]:
    squares: dict[str, float] = {}
    for state in optimizer.state.values():
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor) and value.dim() and _is_readable(value):
                squares[key] = squares.get(key, 0.0) + _summed(_sums, value)[2]
            elif isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and not value.dim()):
                squares[key] = max(squares.get(key, 0.0), float(value) ** 2)
    return squares
