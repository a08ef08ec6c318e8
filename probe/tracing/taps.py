"""Receives the reports of instrumented code, and files each read under its storage and its graph node."""

from __future__ import annotations

import builtins
import linecache
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch

from .. import places, torch_api
from ..log.history import Operation, Read, append, extent, mark_of, node_of, tick
from ..observer import BackwardCall, Observer, Trace
from ..patches import Patches
from ..protocol import Place, Sample
from ..recording import holders
from .bytecode_readers import watch_readers
from .instrument import RAN, REACH, TAP

# A container that is larger, or nested deeper, is not looked into.
MOST_MEMBERS = 64
MOST_NESTED = 3
CONTAINERS = (list, tuple, dict, deque)


class Taps(Observer):
    is_for_judge = True

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.sampler = trace.sampler
        self.aliases = trace.observer(Aliases) if Aliases.needs in self.interventions else None
        self.outside_constructors: set[Place] = set()
        self.in_constructors: set[Place] = set()
        self.statement_listeners: list[Callable[[FrameType, Place], None]] = []  # called before each one runs

    def install(self, patches: Patches) -> None:
        patches.replace(builtins, TAP, self.tap)
        patches.replace(builtins, RAN, self.note_ran)
        patches.replace(builtins, REACH, self.reach)
        if self.trace.plan["files"]:
            watch_readers()

    def reach(self, statement: str, place: Place) -> None:
        self.sampler.reach(statement)
        self.note_ran(place)
        for listener in self.statement_listeners:
            with torch_api.unobserved():
                listener(sys._getframe(1), place)

    def note_ran(self, place: Place) -> None:
        if place in self.outside_constructors:
            return
        if places.is_in_constructor():
            self.in_constructors.add(place)
        else:
            self.outside_constructors.add(place)

    def finish(self) -> None:
        record = self.faults.record
        record["ran"] = [*(self.outside_constructors | self.in_constructors), *_uninstrumented_modules()]
        record["constructing"] = list(self.in_constructors - self.outside_constructors)

    def tap(self, value: Any, place: Place) -> Any:
        """Runs for every expression. `isinstance` would read `__class__`, which can run the program's code."""
        if self.sampler.is_asleep:
            return value
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            with torch_api.unobserved():
                if not torch_api.is_lazy(value):
                    read = Read(tick(), place, "tensor", extent(value))
                    append(self.history.storage(value).reads, read)
                    self._file_under_node(value, read)
                    if self.aliases:
                        self.aliases.read(place, [value])
        elif issubclass(kind, CONTAINERS):
            found: list[torch.Tensor] = []
            layout = _layout(value, found, MOST_NESTED)
            with torch_api.unobserved():
                for tensor in found:
                    self._file_under_node(tensor, Read(tick(), place, layout))
                if self.aliases:
                    self.aliases.read(place, found)
        return value

    def _file_under_node(self, tensor: torch.Tensor, read: Read) -> None:
        node = node_of(tensor)
        if node is None:
            return
        mark = mark_of(node)
        if mark is None:
            # Custom Functions make their nodes unseen, and so does a thread that is not followed.
            if self.trace.recorder.nested_leaves is None:
                self.trace.recorder.threads.note_training()
            mark = self.history.mark(node, Operation("apply", places.here(), read.clock))
        if mark is not None:
            append(mark.reads, read)


def _uninstrumented_modules() -> Iterator[Place]:
    """Line 0 of each, since nothing more is known. safegrad may have failed to parse it, and has to know if it ran."""
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        # Any other way to its attributes would load a lazy module.
        filename = object.__getattribute__(module, "__dict__").get("__file__")
        if type(filename) is str and "-packages" not in filename and places.is_users(filename):
            path = os.path.realpath(filename)
            if path not in places.project_files:
                yield path, 0, 0, 0, 0


def _layout(value: Any, found: list[torch.Tensor], depth: int) -> Any:
    """How a value holds tensors, as `RecordedSite.layout` says it. The tensors are added to `found`."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        found.append(value)
        return "tensor"
    for container in CONTAINERS:
        # A subclass may give `len` and `iter` another meaning, or none.
        if depth and issubclass(kind, container) and container.__len__(value) <= MOST_MEMBERS:
            members = dict.values(value) if container is dict else container.__iter__(value)
            name = container.__name__ if kind is container else "subclass"
            return [name, [_layout(member, found, depth - 1) for member in members]]
    return "other"


class Aliases(Observer):
    """Samples the tensors that the program's expressions and variables name, to show what aliases see of a write.

    A patch that cuts an alias changes nothing else until the alias is used, which may be long after a run is stopped.
    """

    needs = "sample-aliases"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.sampled: set[tuple[Place, int]] = set()
        self.held: dict[str, torch.Tensor] = {}  # at the last step

    def read(self, place: Place, tensors: list[torch.Tensor]) -> None:
        """Takes an expression's first value in each iteration."""
        moment = self.faults.moment()
        if (place, moment) in self.sampled:
            return
        self.sampled.add((place, moment))

        path, number, column, end_number, end_column = place
        line = linecache.getline(path, number)
        end = end_column if end_number == number else None
        # Columns count bytes.
        expression = line.encode()[column:end].decode(errors="replace")
        label = f"`{expression.strip()}` in `{line.strip()}`"
        for index, tensor in enumerate(tensors):
            self._sample(f"{label}\n{moment} {column} {index}", tensor)

    def after_backward(self, backward: BackwardCall) -> None:
        """Takes the tensors that outlive an iteration, such as a moving average in a dictionary."""
        earlier = self.held
        self.held = {}
        for frame in places.user_frames():
            self.held.update(route[-1] for route in holders.routes(frame))

        for expression, tensor in self.held.items():
            is_lasting = earlier.get(expression) is tensor
            self._sample(f"`{expression}`\n{self.faults.moment()}", tensor, is_lasting)

    def _sample(self, name: str, tensor: torch.Tensor, writes_count: bool = True) -> None:
        if torch_api.in_transform() or not torch_api.has_values(tensor):
            return
        is_written = writes_count and bool(self.history.storage(tensor).writes)
        sample = Sample(value=self.trace.recorder.sketches.of(tensor), is_written=is_written)
        self.faults.record["samples"].setdefault(name, sample)
