"""Watches values leave the graph: into Python numbers, numpy, text and copies. Holds the sink reference."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.protocol import Fault, Place, Plan, Readout, Site
from ...probe.recording import holders
from ...probe.recording.graph import Graph
from ...probe.recording.sketch import sketch
from ...probe.tracing.fault_log import Faults
from ...probe.tracing.history import History, Operation, before, map_tensors, mark_behind, sites, tick
from ...probe.tracing.ledger import Ledger

READOUTS = ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__format__", "__repr__")
CUTS = ("item", "tolist", "numpy", "__array__", "__float__", "data", "detach", "tensor", "as_tensor", "new_tensor")
SINKS = {"numpy": "numpy", "__array__": "numpy", "__deepcopy__": "deepcopy"}
MOST_READOUTS = 20_000  # on one line
SHAKE = 1e-2
FINE_SHAKE = 1e-9  # in float64


class Exits:
    def __init__(self, plan: Plan, history: History, faults: Faults) -> None:
        self.aids, self.intended, self.history, self.faults = plan["aids"], plan["intended"], history, faults
        self.cuts: dict[places.Frames, str] = {}  # since the last backward
        self.unrecorded: dict[Place, None] = {}  # where weights were used under `no_grad`, since then
        self.counts: Counter[str] = Counter()  # of the readouts on each line
        self.last_backward = 0  # its clock
        self.current: list[Readout] = []  # of values that were computed from the weights since then
        self.sunk: list[tuple[Fault, list[torch.Tensor]]] = []  # with the leaves behind the value
        self.shaken = torch.Generator(device="cpu").manual_seed(0)

    def install(self) -> None:
        save = torch.save

        @functools.wraps(save)
        def watched(obj: Any, *args: Any, **kwargs: Any) -> Any:
            with torch_api.unobserved():
                map_tensors(functools.partial(self._read_out, places.here()), obj)
            return save(obj, *args, **kwargs)

        torch.save = watched

    def note(self, operation: Operation, inputs: list[torch.Tensor]) -> None:
        # A number that has left the graph may be wrapped again.
        is_rewrapped = operation.name in ("tensor", "as_tensor") and bool(self.cuts)
        is_cut = operation.name in CUTS and any(tensor.requires_grad for tensor in inputs)
        is_cut = is_cut or operation.name == "grad"  # unless it is told to create a graph
        if (is_cut or is_rewrapped) and torch.is_grad_enabled():
            self.cuts[places.in_project(operation.frames)] = operation.name
        elif not torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs) and "loose" in self.aids:
            self.unrecorded.update(dict.fromkeys(places.resolve(operation.frames)))
        if operation.name in READOUTS and inputs:
            self._read_out(operation.frames, inputs[0])

    def _read_out(self, frames: places.Frames, tensor: torch.Tensor) -> None:
        line = places.line_text(frames)
        if line and self.counts[line] < MOST_READOUTS and not torch_api.in_transform() and torch_api.has_values(tensor):
            self.counts[line] += 1
            weighted_at = self.history.storage(tensor).weighted_at
            readout = Readout(
                line=line,
                iteration=self.faults.recorder.horizon.iterations,
                value=sketch(tensor),
                may_be_outdated=weighted_at is not None,
            )
            self.faults.record["readouts"].append(readout)
            if weighted_at is not None and weighted_at > self.last_backward:
                self.current.append(readout)

    def after_backward(self, accumulates: bool) -> None:
        self.last_backward, self.current = tick(), []
        if accumulates:
            self.cuts.clear()
            self.unrecorded.clear()

    def refuses(self, operation: Operation, args: Any, kwargs: Any) -> bool:
        """Whether the call would raise, and an aid is there to carry it through."""
        if operation.name == "backward":
            has_no_graph = isinstance(args[0], torch.Tensor) and not args[0].requires_grad
            return "loose" in self.aids and has_no_graph and places.key(operation.frames) not in self.intended
        if "sink" not in self.aids or operation.name not in SINKS or kwargs.get("force"):
            return False
        if operation.name == "__deepcopy__":
            return not args[0].is_leaf
        return args[0].requires_grad and torch.is_grad_enabled()

    def finish(self, ledger: Ledger) -> None:
        for readout in self.current if not self.faults.record["stopped"] else ():
            # No backward follows, for which a patch could compute it again.
            readout["may_be_outdated"] = False
        untrained = self.faults.recorder.owners.keys() - ledger.trained()
        for fault, leaves in self.sunk:
            fault["facts"]["starves"] = any(id(leaf) in untrained for leaf in leaves)

    def carry(self, function: Callable[..., Any], args: Any, kwargs: Any, operation: Operation) -> Any:
        tensor = args[0]
        if operation.name == "backward":
            found = {"cuts": self._cut_sites(), "unrecorded": [Site(place=p, layout="other") for p in self.unrecorded]}
            self.faults.add("no-graph", operation.frames[:1], {"read": operation.frames}, found)
            return function(tensor.detach().requires_grad_(), *args[1:], **kwargs)
        self._report_sink(tensor, operation)
        value = tensor.detach()
        if "shake" in self.aids:
            size = FINE_SHAKE if "double" in self.aids else SHAKE
            value = value * (1 + size * torch.rand(value.shape, generator=self.shaken, device="cpu").to(value))
        return function(value, *args[1:], **kwargs)

    def _cut_sites(self) -> list[Site]:
        return [
            Site(place=place, layout=name) for frames, name in self.cuts.items() for place in places.resolve(frames)
        ]

    def _report_sink(self, tensor: torch.Tensor, operation: Operation) -> None:
        mark, kind = mark_behind(tensor), SINKS[operation.name]
        made = mark.operation.frames if mark else ()
        key = (places.in_project(operation.frames), made[:1] if kind == "deepcopy" else None)
        if (kind, key) in self.faults.known:
            return
        reads = sites(before(mark.reads if mark else self.history.storage(tensor).reads, operation.clock))
        frames = zip(places.user_frames(), places.resolve(operation.frames[:1]))
        held = [
            (p, route[-1][0], []) for frame, p in frames for route in holders.routes(frame) if route[-1][1] is tensor
        ]
        found = {"reads": reads, "stores": reads, "cuts": self._cut_sites()}
        stacks = {"made": made, "used": operation.frames}
        fault = self.faults.add(kind, key, stacks, found, holders=held, user=operation.name)
        self.sunk.append((fault, Graph([tensor]).leaves))
