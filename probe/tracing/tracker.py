"""Sees every torch operation of an aided run, and hands it to the parts of the probe that follow it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...faults.compiled.watch import Eager
from ...faults.illegal_write.watch import LegalWrites
from ...faults.left_graph.watch import Exits
from ...faults.overwritten.watch import SELF_UPDATING, Snapshots
from ...faults.stale_graph import replay
from ...faults.stale_graph.watch import Backwards
from .. import places, torch_api
from ..protocol import Plan, Step
from ..recording.graph import Graph
from ..recording.recorder import Recorder, Run
from . import widening
from .aliases import Aliases
from .dormant import Dormant
from .fault_log import Faults
from .history import History, Operation, append, mark_behind, mark_of, tensors_in
from .ledger import Ledger
from .stops import Stops
from .taps import Taps

QUERIES = frozenset(
    ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "__len__", "__hash__")
)
HALF = {dtype: torch.finfo(dtype).eps for dtype in (torch.float16, torch.bfloat16)}
TF32 = 2.0**-10
# Attributes that compute something.
COMPUTED = frozenset(("data", "T", "mT", "H", "mH", "real", "imag"))
UNINITIALISED = frozenset(("empty", "empty_like", "new_empty"))
# An attribute that says where a module was built. Its copies inherit it.
BUILDER = "_safegrad_builder"


class Tracker(TorchFunctionMode):
    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        super().__init__()
        self.aids, self.recorder = frozenset(plan["aids"]), recorder
        self.history = History()
        self.faults = Faults(recorder)
        self.aliases = Aliases(self.history, self.faults) if "aliases" in self.aids else None
        self.stops = Stops() if "stops" in self.aids else None
        self.taps = Taps(self.history, self.aliases)
        self.eager = Eager(self.faults)
        self.ledger = Ledger(self.faults, recorder.name)
        self.snapshots = Snapshots(self.history, self.faults, plan["intended"])
        self.backwards = Backwards(plan, self.history, self.faults, self.ledger, self.snapshots)
        self.legal = LegalWrites(self.aids, self.history, self.faults, self.ledger)
        self.exits = Exits(plan, self.history, self.faults)
        self.dormant = Dormant(self.aids, self.faults)
        self.builders: dict[int, places.Frames] = {}
        self.stepping: Operation | None = None

    def install(self) -> None:
        for part in (self.taps, self.eager, self.ledger, self.snapshots, self.legal, self.exits):
            part.install()
        self.recorder.listener = self
        torch_api.watch_modules(self._note_module)
        torch_api.watch_buffer_broadcast(self._note_broadcast)
        if "double" in self.aids:
            widening.install()
        self.__enter__()

    def finish(self) -> None:
        record = self.recorder.record
        self.ledger.finish(record["stopped"])
        for part in (self.backwards, self.snapshots, self.eager):
            part.finish()
        self.legal.finish(self.recorder.owners)
        self.exits.finish(self.ledger)
        self.taps.finish(record)
        if self.stops:
            self.stops.finish(record)
        if "cuda" in record["devices"] and torch_api.may_use_tf32() and "double" not in self.aids:
            record["coarsest"] = max(record["coarsest"], TF32)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__set__":
            self._note_assignment(func.__self__.__name__, args[0])
            return func(*args, **kwargs)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name == "grad" and places.is_users(sys._getframe(1).f_code.co_filename):
                self.recorder.record["reads_gradients"] = True
                self.ledger.note_inspection(args[0])
            if name not in COMPUTED:
                return func(*args, **kwargs)
        if name in QUERIES:
            return func(*args, **kwargs)
        if self.stepping is not None:
            # A user's own optimizer may lack its `no_grad`.
            if "legal" in self.aids and torch.is_grad_enabled():
                return self.legal.call(func, args, kwargs, Operation(name, places.here()))
            return func(*args, **kwargs)
        if "double" in self.aids:
            func, args, kwargs = widening.widen(func, args, kwargs)
        is_frozen = name in SELF_UPDATING and kwargs.get(SELF_UPDATING[name]) is False
        operation = Operation(f"frozen_{name}" if is_frozen else name, places.here())
        args, kwargs = self.backwards.cuts.shed(operation, (args, kwargs))
        inputs = [t for t in tensors_in([*args, *kwargs.values()], 3) if not torch_api.is_lazy(t)]
        self.exits.note(operation, inputs)
        if self.stops:
            self.stops.before(operation, inputs)
        if self.exits.refuses(operation, args, kwargs):
            return self.exits.carry(func, args, kwargs, operation)
        if name in ("backward", "grad"):
            self.recorder.record["reads_gradients"] |= name == "grad"
            return func(*args, **kwargs)
        result = self._run(func, args, kwargs, operation, inputs)
        if name in UNINITIALISED and torch_api.has_values(result) and not torch_api.in_transform():
            # Whatever the memory held would differ between two runs.
            result.data.zero_()
        return result

    def _run(
        self, func: Callable[..., Any], args: Any, kwargs: Any, operation: Operation, inputs: list[torch.Tensor]
    ) -> Any:
        versions = [torch_api.version(tensor) for tensor in inputs]
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if is_tracked:
            args = self.dormant.factors(operation, args)
        if is_tracked and self.eager.active:
            self._note_compiled_inputs(inputs, operation)
        if is_tracked and "replay" in self.aids:
            operation.recipe = replay.recipe(func, args, kwargs)
        if kwargs.get("inplace") or operation.name.endswith("_"):
            operation.module = self._inplace_module()
        self.snapshots.operation, self.snapshots.packed = operation, []
        try:
            result = self.legal.call(func, args, kwargs, operation)
        finally:
            packed, self.snapshots.operation, self.snapshots.packed = self.snapshots.packed, None, []
        written = [tensor for tensor, version in zip(inputs, versions) if torch_api.version(tensor) != version]
        results = replay.results_of(result, args if written else ())
        sources = {torch_api.address(tensor) for tensor in inputs}
        addresses = {torch_api.address(tensor): torch_api.version(tensor) for tensor in results}
        operation.is_view = not written and bool(addresses) and addresses.keys() <= sources - {0}
        operation.is_scalar = len(results) == 1 and results[0].dim() == 0
        for address in addresses.keys() - sources:
            self.history.renew(address)
        for saved in packed:
            saved.is_output = not operation.is_view and addresses.get(torch_api.address(saved.live)) == saved.version
        for tensor in {torch_api.address(tensor): tensor for tensor in reversed(written)}.values():
            self._note_write(tensor, operation)
        if not written and not operation.is_view and any(result.requires_grad for result in results):
            self.snapshots.settle()
        if is_tracked and self.recorder.record["compiled"] and any(result.requires_grad for result in results):
            self.eager.note_operation(operation.frames, inputs)
        if "replay" in self.aids and not operation.is_view:
            self.history.pass_on_weights(operation, inputs, results)
        if self.stops:
            self.stops.after(operation, inputs, results)
        self.legal.note(operation, inputs, results, written[:1])
        self._mark_results(results, operation, makes_leaf=bool(kwargs.get("requires_grad")))
        return result

    def _mark_results(self, results: list[torch.Tensor], operation: Operation, makes_leaf: bool) -> None:
        for index, result in enumerate(results):
            if result.dtype in HALF:
                self.recorder.record["coarsest"] = max(self.recorder.record["coarsest"], HALF[result.dtype])
            if makes_leaf or operation.name == "requires_grad_":
                self.history.storage(result).made_leaf = operation.frames
            if result.requires_grad and torch.is_grad_enabled():
                mark = self.history.mark(result.grad_fn, operation)
                if mark is not None and mark.operation is operation and mark.output is None:
                    mark.output = index - result.output_nr
        if operation.recipe is not None:
            operation.recipe.shapes.extend(result.shape for result in results)

    def _note_write(self, tensor: torch.Tensor, operation: Operation) -> None:
        unsettled = len(self.snapshots.unsettled)
        self.snapshots.note_write()
        restores = len(self.snapshots.unsettled) < unsettled
        leaf = self.ledger.awaiting_update(tensor)
        if leaf is not None and not restores:
            operation = Operation("step", operation.frames, operation.clock)
            self.ledger.step([leaf], operation, by_optimizer=False)
        elif operation.name in ("zero_", "fill_"):
            self.ledger.discard_gradient(tensor)
        append(self.history.storage(tensor).writes, operation)

    def _note_assignment(self, attribute: str, tensor: torch.Tensor) -> None:
        if attribute == "grad" and self.stepping is None:
            self.ledger.discard([tensor])
        elif attribute == "data" and self.stepping is None and self.ledger.has_had_gradient(tensor):
            self.ledger.step([tensor], Operation("step", places.here()), by_optimizer=False)

    def _note_compiled_inputs(self, inputs: list[torch.Tensor], use: Operation) -> None:
        """Compiled code is one node, so its backward runs into every input's graph, needed by the loss or not."""
        previous = self.backwards.previous
        for tensor in inputs if previous and "retain" in self.aids else []:
            mark = mark_behind(tensor)
            if previous and mark and mark.operation.clock < previous.clock:
                causes = [m.freed for m in map(mark_of, Graph([tensor]).nodes) if m and m.freed]
                if causes:
                    fault = self.backwards.report_edge("compiled-spent", mark, causes[-1], use, causes[-1])
                    fault["facts"]["carried"] = True

    def _note_module(self, module: torch.nn.Module) -> None:
        frames = places.here()
        self.builders[id(frames)] = frames
        vars(module)[BUILDER] = id(frames)

    def _builder(self, module: torch.nn.Module) -> places.Frames:
        return self.builders.get(vars(module).get(BUILDER, 0), ())

    def _inplace_module(self) -> places.Frames:
        frame = sys._getframe(1)
        while frame is not None and not places.is_users(frame.f_code.co_filename):
            if frame.f_code.co_name == "forward" and getattr(frame.f_locals.get("self"), "inplace", False):
                return self._builder(frame.f_locals["self"])
            frame = frame.f_back
        return ()

    def _note_broadcast(self, wrapper: Any) -> None:
        write = Operation("broadcast", places.here(), module=self._builder(wrapper))
        with torch_api.unobserved():
            for buffer in wrapper.module.buffers():
                append(self.history.storage(buffer).writes, write)

    def backward(self, run: Run, roots: Any, retain: bool, graph: Graph, accumulates: bool) -> Any:
        self.eager.note_training_call("backward")
        previous = self.backwards.previous
        if previous is not None and self.recorder.record["compiled"] and "retain" in self.aids:
            self._note_second_backward(roots, previous)
        result = self.backwards.run(run, roots, retain, graph, accumulates)
        with torch_api.unobserved():
            self.legal.after_backward()
            self.recorder.ignored = {id(leaf) for leaf in self.legal.scratch_leaves}
            if self.aliases:
                self.aliases.after_backward()
        self.exits.after_backward(accumulates)
        return result

    def _note_second_backward(self, roots: Any, previous: Operation) -> None:
        """Two results of one compiled call share its node, though their eager graphs may have nothing in common."""
        with torch_api.unobserved():
            mark = mark_of(getattr(roots[0], "grad_fn", None))
        if mark is not None and mark.operation.clock < previous.clock and not self.backwards.retained:
            backward = Operation("backward", places.here())
            self.backwards.report_edge("compiled-spent", mark, previous, backward, backward)["facts"]["freed"] = True

    def before_step(self) -> None:
        self.snapshots.settle()
        self.stepping = Operation("step", places.here())

    def after_step(self, parameters: list[torch.Tensor], step: Step | None) -> None:
        self.eager.note_training_call("step")
        operation, self.stepping = Operation("step", places.here()), None
        if step is None:
            return
        self.ledger.note_reach(parameters, step)
        self.ledger.step(parameters, operation, by_optimizer=True)
        for parameter in parameters:
            append(self.history.storage(parameter).writes, operation)
