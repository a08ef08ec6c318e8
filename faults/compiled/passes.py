"""The program's compiled regions, and the backward passes that they refuse: a retained one, and a second derivative."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...probe import places
from ...probe.log.graph import Graph
from ...probe.log.history import mark_of, node_of, tensors_in
from ...probe.observer import BackwardCall
from ...probe.places import Frames
from ...probe.protocol import Fault, Place, RecordedSite
from ...probe.tracing.fault_log import FaultLog, extend
from ...probe.vocabulary import Role
from .rule import COMPILED_RETAINED, COMPILED_TWICE

# Keys of a node's metadata.
ENTRY = "safegrad_entry"  # the call of compiled code that made the node
DERIVATIVE = "safegrad_derivative"  # the backward whose result the node is


@dataclass(eq=False)
class Region:
    """A function or module that the program asked to have compiled."""

    compiler: str  # "compile", "fullgraph", "aot_function" or "aot_module"
    made: Frames
    definition: Place | None
    backend: str
    form: str  # see `form_of`
    modules: list[RecordedSite] = field(default_factory=list)  # the calls in it of modules that have weights


class Entry(NamedTuple):
    """One call of a region."""

    region: Region
    called: Frames


def form_of(target: Callable[..., Any]) -> str:
    """One of "module", "function", and "in-place" for a module that has compiled itself."""
    if isinstance(target, torch.nn.Module):
        return "module"
    owner = getattr(target, "__self__", None)
    # `Module.compile` compiles the bound method `_call_impl`.
    if isinstance(owner, torch.nn.Module) and target.__name__.startswith("_call"):
        return "in-place"
    return "function"


def definition_of(target: Callable[..., Any]) -> Place | None:
    """The line at which the compiled function, or the compiled module's `forward`, begins."""
    function = target
    if form_of(target) != "function":
        module: Any = getattr(target, "__self__", target)
        function = module.forward
    function = getattr(function, "__wrapped__", function)
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    return places.innermost(((code, -1, code.co_firstlineno),))


@dataclass(frozen=True, eq=False)
class Derivative:
    """A backward that created a graph, and what it ran through."""

    frames: Frames
    entries: list[Entry]
    paths: frozenset[int]  # the ids of the operations' call paths


class Passes:
    def __init__(self, faults: FaultLog) -> None:
        self.faults = faults
        self.has_derivatives = False
        self.twice_paths: set[int] = set()  # as `Derivative.paths`, of those that were differentiated again
        self.twice: dict[Region, tuple[Fault, set[Place]]] = {}  # with the calls in question
        self.callers: dict[Region, dict[int, Frames]] = {}  # the calls that recorded a graph, by id

    def note_results(self, entry: Entry, results: list[torch.Tensor]) -> None:
        # This backend leaves autograd as it is.
        if entry.region.backend == "eager":
            return
        self.callers.setdefault(entry.region, {})[id(entry.called)] = entry.called
        _tag(results, ENTRY, entry)

    def before_backward(self, backward: BackwardCall) -> None:
        if self.has_derivatives:
            for derivative in _tags(backward.graph, DERIVATIVE):
                self._report_twice(derivative)
        if backward.retains_graph:
            for region, _ in _tags(backward.graph, ENTRY):
                stacks: dict[Role, Frames] = {"compiled": region.made, "read": places.here()}
                self.faults.add(COMPILED_RETAINED, region.made[:1], stacks)

    def note_gradients(self, backward: BackwardCall, result: Any) -> None:
        graph = backward.graph
        gradients = result
        if backward.accumulates:
            gradients = [leaf.grad for leaf in graph.leaves]
        with_graph = [gradient for gradient in tensors_in(gradients) if node_of(gradient)]
        if not with_graph:
            return

        marks = filter(None, map(mark_of, graph.nodes))
        paths = frozenset(id(mark.operation.frames) for mark in marks)
        _tag(with_graph, DERIVATIVE, Derivative(places.here(), _tags(graph, ENTRY), paths))
        self.has_derivatives = True

    def _report_twice(self, derivative: Derivative) -> None:
        self.twice_paths |= derivative.paths
        for region, called in derivative.entries:
            stacks: dict[Role, Frames] = {
                "compiled": region.made,
                "made": called,
                "backward": derivative.frames,
                "read": places.here(),
            }
            fault = self.faults.add(COMPILED_TWICE, region.made[:1], stacks)
            _, calls = self.twice.setdefault(region, (fault, set()))
            calls.update(places.resolve(called[:1]))

    def finish(self) -> None:
        """Names the calls that may leave compiled code. If none would stay, that is no cure."""
        for region, (fault, calls) in self.twice.items():
            # `create_graph` retains the graph too, and one cure serves both.
            retained = self.faults.known.pop((COMPILED_RETAINED, region.made[:1]), None)
            if retained:
                self.faults.record["faults"].remove(retained)
            callers = set(map(places.innermost, self.callers[region].values()))
            if callers - calls:
                sites = [RecordedSite(place=place, layout=region.form) for place in sorted(calls)]
                extend(fault, "calls", sites)


def _tag(tensors: Iterable[torch.Tensor], key: str, value: Any) -> None:
    for node in map(node_of, tensors):
        if node is not None:
            node.metadata.setdefault(key, value)


def _tags(graph: Graph, key: str) -> list[Any]:
    found = (node.metadata.get(key) for node in graph.nodes)
    return list({id(value): value for value in found if value is not None}.values())
