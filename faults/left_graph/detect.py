"""Watches values leave the graph: into Python numbers, numpy and copies. Holds the sink reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.log.graph import Graph
from ...probe.log.history import Operation, before, mark_behind, sites
from ...probe.observer import BackwardCall, Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.protocol import Fault, Place, RecordedSite
from ...probe.recording import holders
from ...probe.torch_facts import CUTS
from ...probe.vocabulary import Fact, Role, SiteRole
from .evaluations import Evaluations
from .interventions import ConstantLosses
from .rule import DEEPCOPY, GRAD_MODE_OFF, NO_GRAPH, NUMPY, SKIP, ZERO
from .switched_off import SwitchedOff

# The calls that refuse a tensor with a graph.
SINKS = {"numpy": NUMPY, "__array__": NUMPY, "__deepcopy__": DEEPCOPY}
# How far, relatively, a value is disturbed on its way into a sink.
DISTURBANCE = 1e-2
FLOAT64_DISTURBANCE = 1e-6  # the least that outlasts a cast to float32


class Exits(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.cuts: dict[places.Frames, str] = {}  # since the last backward
        self.unrecorded: dict[Place, None] = {}  # where weights were used under `no_grad`, since then
        self.sunk: list[tuple[Fault, list[torch_api.Reference]]] = []  # with the leaves behind the value
        # A generator of its own leaves the program's random stream alone.
        self.generator = torch.Generator(device="cpu").manual_seed(0)
        self.derivative_without_mode: places.Frames = ()  # the last one, if grad mode was off
        self.switched_off = SwitchedOff(trace)

    def install(self, patches: Patches) -> None:
        if "pass-constant-loss" in self.interventions:
            self.switched_off.mode.install(patches)
            torch_api.scale_without_gradients(patches)
        if self.trace.is_live:
            self.switched_off.mode.install(patches)
            torch_api.call_before(patches, torch.nn.Module, "train", self._forget_evaluation)

    def _forget_evaluation(self, module: Any, mode: bool = True) -> None:
        """Its `no_grad` is nearly always meant, and no second run can ask."""
        if mode and not torch_api.is_training(module):
            self.unrecorded.clear()

    def run_operation(self, call: Call, run: Callable[[Call], Any]) -> Any:
        if "pass-constant-loss" in self.interventions:
            return self.switched_off.operate(call, run)
        return run(call)

    def on_call(self, call: Call) -> None:
        operation = call.operation
        if torch.is_grad_enabled():
            if self._is_cut(call):
                self.cuts[places.in_project(operation.frames)] = operation.name
        elif ("pass-constant-loss" in self.interventions or self.trace.is_live) and _has_graph(call):
            self.unrecorded.update(dict.fromkeys(places.resolve(operation.frames)))
        if operation.name in ("backward", "grad"):
            self.derivative_without_mode = () if torch.is_grad_enabled() else operation.frames[:1]

    def _is_cut(self, call: Call) -> bool:
        name = call.operation.name
        if name == "grad":  # unless it is told to create a graph
            return True
        # A number that has left the graph may be wrapped again.
        is_rewrapped = name in ("tensor", "as_tensor") and bool(self.cuts)
        return is_rewrapped or (name in CUTS and _has_graph(call))

    def intercept(self, call: Call) -> Callable[[Call], Any] | None:
        name = call.operation.name
        if name in ("backward", "grad") and "pass-constant-loss" in self.interventions:
            return self._for_derivative(call)
        if name in SINKS and "sink" in self.interventions and _is_refused(call):
            return self._sink
        if name in SINKS and self.trace.is_live and _is_refused(call):
            self._report_sink(call.args[0], call.operation)
        return None

    def _for_derivative(self, call: Call) -> Callable[[Call], Any] | None:
        if places.key(call.operation.frames) in self.trace.plan["intended"]:
            return None
        if substitute := self.switched_off.substitute(call, self._unrecorded_sites()):
            return substitute
        loss = call.args[0]
        is_constant = isinstance(loss, torch.Tensor) and not loss.requires_grad
        if call.operation.name == "backward" and is_constant:
            return self._pass_over
        return None

    def _unrecorded_sites(self) -> list[RecordedSite]:
        return [RecordedSite(place=place, layout="other") for place in self.unrecorded]

    def _pass_over(self, backward: Call) -> Any:
        """Runs the backward on a leaf of the same value, so that the loss is recorded and no weight gets a gradient."""
        frames = backward.operation.frames
        found: dict[SiteRole, list[RecordedSite]] = {"cuts": self._cut_sites(), "unrecorded": self._unrecorded_sites()}
        stacks: dict[Role, places.Frames] = {"switched": self.switched_off.mode.left_off_at, "read": frames}
        self.faults.add(NO_GRAPH, frames[:1], stacks, found)
        for reading in (SKIP, ZERO):
            self.faults.suggest(reading, reading, places.exact_key(frames))

        loss, *others = backward.args
        return backward.function(loss.detach().requires_grad_(), *others, **backward.kwargs)

    def _sink(self, call: Call) -> Any:
        tensor, *others = call.args
        self._report_sink(tensor, call.operation)
        value = tensor.detach()
        if "disturb-sinks" in self.interventions:
            size = FLOAT64_DISTURBANCE if "float64" in self.interventions else DISTURBANCE
            noise = torch.rand(value.shape, generator=self.generator, device="cpu").to(value)
            value = value * (1 + size * noise)
        return call.function(value, *others, **call.kwargs)

    def after_backward(self, backward: BackwardCall) -> None:
        if backward.accumulates:
            self.cuts.clear()
            self.unrecorded.clear()

    def review(self, is_last: bool) -> None:
        for failure in self.faults.record["failures"]:
            if failure["kind"] != NO_GRAPH:
                continue
            switch = self.switched_off.mode.left_off_at
            found: dict[SiteRole, list[RecordedSite]] = {
                "cuts": self._cut_sites(),
                "unrecorded": self._unrecorded_sites(),
            }
            found["needing"] = self._needing_sites()
            kind = GRAD_MODE_OFF if switch or self.derivative_without_mode else NO_GRAPH
            fault = self.faults.add(kind, None, {"switched": switch}, found)
            fault["stacks"]["read"] = failure["stack"]

    def _needing_sites(self) -> list[RecordedSite]:
        """The derivative, with the unrecorded operations above it in its function."""
        found = []
        for (code, _, line), place in zip(self.derivative_without_mode, places.resolve(self.derivative_without_mode)):
            above = [each for each in self.unrecorded if each[0] == place[0] and code.co_firstlineno <= each[1] <= line]
            found += [RecordedSite(place=each, layout="other") for each in (place, *above)]
        return found

    def finish(self) -> None:
        untrained = self.trace.recorder.owners.keys() - self.ledger.trained()
        for fault, leaves in self.sunk:
            fault["facts"]["starves"] = any(id(leaf()) in untrained for leaf in leaves)

    def _cut_sites(self) -> list[RecordedSite]:
        found = []
        for frames, name in self.cuts.items():
            found += [RecordedSite(place=place, layout=name) for place in places.resolve(frames)]
        return found

    def _report_sink(self, tensor: torch.Tensor, operation: Operation) -> None:
        mark = mark_behind(tensor)
        kind = SINKS[operation.name]
        made = mark.operation.frames if mark else ()
        # One `deepcopy` may meet many tensors, and each is a fault of its own.
        key = (places.in_project(operation.frames), made[:1] if kind == DEEPCOPY else None)
        if (kind, key) in self.faults.known:
            return

        all_reads = mark.reads if mark else self.history.storage(tensor).reads
        reads = sites(before(all_reads, operation.clock))
        facts: dict[Fact, Any] = {"holders": _holders(tensor, operation), "user": operation.name}
        found: dict[SiteRole, list[RecordedSite]] = {"reads": reads, "stores": reads, "cuts": self._cut_sites()}
        stacks: dict[Role, places.Frames] = {"made": made, "used": operation.frames}
        fault = self.faults.add(kind, key, stacks, found, facts)
        self.sunk.append((fault, list(map(self.trace.recorder.hold, Graph([tensor]).leaves))))


def _holders(tensor: torch.Tensor, sink: Operation) -> list[tuple[Place, str, list[str]]]:
    """How the innermost of the user's frames could name the tensor, in the form of `Mark.holders`."""
    found = []
    for frame, place in zip(places.user_frames(), places.resolve(sink.frames[:1])):
        for route in holders.routes(frame):
            expression, held = route[-1]
            if held is tensor:
                found.append((place, expression, []))
    return found


def _has_graph(call: Call) -> bool:
    return any(tensor.requires_grad for tensor in call.inputs)


def _is_refused(sink: Call) -> bool:
    tensor = sink.args[0]
    if sink.kwargs.get("force"):
        return False
    if sink.operation.name == "__deepcopy__":
        return not tensor.is_leaf
    return tensor.requires_grad and torch.is_grad_enabled()


OBSERVERS = (ConstantLosses, Exits, Evaluations)
