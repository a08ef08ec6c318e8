"""Sees every torch operation of an observed run, keeps its history, and calls the observers' hooks."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import places, torch_api
from ..comparing.values import Values
from ..log.graph import Graph
from ..log.history import History, Operation, append, node_of, results_of, tensors_in
from ..log.ledger import Ledger
from ..mapping import charting
from ..observer import ARGUMENT_DEPTH, BackwardCall, Call, Observer, Trace
from ..patches import Patches
from ..protocol import Plan, Step
from ..recording.recorder import Recorder, RunBackward
from ..recording.state import parameters_of
from ..sampling import Sampler
from ..torch_facts import COMPUTED, QUERIES, SELF_UPDATING, UNINITIALISED
from .builders import Builders
from .copying import ApartFromNumpy, Copying
from .cutoffs import CutOffs, Lifting
from .dormant import Dormant
from .fault_log import FaultLog, ViolationLog
from .learning import Learning
from .loop import LoopEvents
from .precision import Precision, ThoroughWidening, Widening
from .printing import Measurements, Printing
from .readouts import Lineage, Readouts
from .stops import Stops
from .taps import Aliases, Taps

# The observers that belong to no family. The first may change a call's arguments, so they run before the families'.
FIRST_OBSERVERS = (Widening, Dormant, Builders, Copying, ApartFromNumpy, LoopEvents, Lifting, CutOffs, Learning)
LAST_OBSERVERS = (Aliases, Taps, Lineage, Readouts, Printing, Measurements, Stops, Precision, *charting.OBSERVERS)
# Those of a run that looks for no fault.
BARE_OBSERVERS = (Values, ThoroughWidening, LoopEvents)


class Tracker(TorchFunctionMode):
    is_repeatable = True  # whether the run is to give the same numbers each time

    def __init__(self, plan: Plan, recorder: Recorder, sampler: Sampler, families: Sequence[type[Observer]]) -> None:
        super().__init__()
        self.recorder = recorder
        self.threads = recorder.threads
        self.history = History()
        self.sampler = sampler
        faults = FaultLog(recorder, self.sampler.stir)
        self.ledger = Ledger(faults, recorder.name)
        self.is_stepping = False

        violations = ViolationLog(plan, recorder)
        interventions = set(plan["interventions"])
        self.trace = Trace(plan, interventions, recorder, self.history, faults, violations, self.ledger, sampler)
        self.kinds = BARE_OBSERVERS if "bare" in interventions else (*FIRST_OBSERVERS, *families, *LAST_OBSERVERS)
        self.observers = self.trace.observers
        self._enlist_observers()
        self.loop = self.trace.observer(LoopEvents)
        self.trace.log.followers.append(self.ledger.follow)
        self.before_first_graph: Callable[[], None] | None = None  # for the host, which takes it off again

    def replan(self, patches: Patches) -> None:
        """For a plan that has changed, before the first graph, in the interventions that act only on graphs."""
        trace = self.trace
        trace.interventions.clear()
        trace.interventions.update(trace.plan["interventions"])
        trace.violations.read_plan(trace.plan)
        earlier = list(self.observers)
        self._enlist_observers()
        for observer in self.observers:
            if observer in earlier:
                observer.replan()
            else:
                observer.install(patches)

    def _enlist_observers(self) -> None:
        earlier = {type(observer): observer for observer in self.observers}
        self.observers.clear()
        for kind in self.kinds:
            if kind.takes_part(self.trace):
                self.observers.append(earlier.get(kind) or kind(self.trace))

        # These hooks run for every operation, so only the observers that override them are called.
        self.on_call = self._overrides(Observer.on_call)
        self.intercepts = self._overrides(Observer.intercept)
        self.before_operation = self._overrides(Observer.before_operation)
        self.on_operation = self._overrides(Observer.on_operation)
        self.before_gradient_is_read = self._overrides(Observer.before_gradient_is_read)
        self.gradient_readers = self._overrides(Observer.read_gradient)
        self.assigners = self._overrides(Observer.assign)
        self.undo_checks = self._overrides(Observer.is_undoing_write)
        self.backward_wrappers = self._overrides(Observer.run_backward)
        self.run_operation: Callable[[Call], Any] = Call.run
        for wrapper in reversed(self._overrides(Observer.run_operation)):
            self.run_operation = functools.partial(wrapper, run=self.run_operation)

    def _overrides(self, hook: Callable[..., Any]) -> list[Callable[..., Any]]:
        methods = (getattr(observer, hook.__name__) for observer in self.observers)
        return [method for method in methods if method.__func__ is not hook]

    def install(self, patches: Patches) -> None:
        for observer in self.observers:
            observer.install(patches)
        self.recorder.listener = self
        self.threads.installers.append(self._install_in_thread)
        self.sampler.install(patches, self._install_awake, self._install_asleep)

    def _install_awake(self, patches: Patches) -> None:
        # `zero_grad` touches nothing where a cut left no gradient, so it cannot be seen among the operations.
        self._watch_zero_grad(patches, torch.optim.Optimizer, parameters_of)
        self._watch_zero_grad(patches, torch.nn.Module, torch_api.weights_in)
        for observer in self.observers:
            observer.install_awake(patches)
        patches.enter(self)

    def _install_in_thread(self, patches: Patches) -> None:
        for observer in self.observers:
            observer.install_in_thread(patches)
        patches.enter(self)

    def _install_asleep(self, patches: Patches) -> None:
        for observer in self.observers:
            observer.install_asleep(patches)

    def _watch_zero_grad(self, patches: Patches, kind: Any, held_by: Callable[[Any], Iterable[torch.Tensor]]) -> None:
        def watched(zero_grad: Any, owner: Any, /, *args: Any, **kwargs: Any) -> None:
            self.sampler.note_training()
            parameters = list(held_by(owner))
            with self.threads:
                for observer in self.observers:
                    observer.on_zero_grad(parameters)
            zero_grad(owner, *args, **kwargs)

        patches.wrap(kind, "zero_grad", watched)

    def finish(self) -> None:
        self.ledger.finish(self.recorder.record["stopped"])
        for observer in self.observers:
            observer.finish()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch_api.is_compiling():
            func = torch_api.dispatcher(func, sys._getframe(1))
        if self.threads.idle and self._stays_idle(args, kwargs):
            return func(*args, **kwargs)
        with self.threads:
            return self._see(func, args, kwargs)

    def _stays_idle(self, args: Any, kwargs: Any) -> bool:
        """A thread is followed from the first operation that autograd may record."""
        thread = threading.get_ident()
        if thread not in self.threads.idle:
            return False
        tensors = tensors_in([*args, *kwargs.values()], ARGUMENT_DEPTH)
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return True
        self.threads.idle.remove(thread)
        self.sampler.note_other_thread()
        return False

    def _see(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        # An attribute of a tensor comes as a method of its descriptor.
        if name == "__set__":
            return self._assign(func, *args)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            for hook in self.before_gradient_is_read if name == "grad" else ():
                hook()
            if name == "grad" and places.is_users(places.caller().f_code.co_filename):
                self.recorder.record["reads_gradients"] = True
                return self._read_gradient(func, args[0])
            if name not in COMPUTED:
                return func(*args, **kwargs)
        if name in QUERIES or (self.is_stepping and not torch.is_grad_enabled()):
            return func(*args, **kwargs)

        if name in SELF_UPDATING and kwargs.get(SELF_UPDATING[name]) is False:
            name = f"frozen_{name}"
        call = Call(Operation(name, places.here()), func, args, kwargs)
        if self.is_stepping:
            # A user's own optimizer may lack its `no_grad`.
            call.is_in_step = True
            return self.run_operation(call)
        return self._follow(call)

    def _follow(self, call: Call) -> Any:
        if self.before_first_graph and _is_tracked(call):
            self.before_first_graph()
        self.sampler.clock += 1
        for hook in self.on_call:
            hook(call)
        for hook in self.intercepts:
            if substitute := hook(call):
                self.sampler.stir()
                return substitute(call)
        name = call.operation.name
        if name in ("backward", "grad"):
            # The recorder meets these at the engine.
            self.recorder.record["reads_gradients"] |= name == "grad"
            return call.run()
        result = self._operate(call)
        if name in UNINITIALISED and self.is_repeatable and not torch_api.in_transform():
            # Whatever the memory held would differ between two runs. `empty_like` of a TensorDict gives no tensor.
            for tensor in filter(torch_api.has_values, tensors_in(result)):
                tensor.data.zero_()
        return result

    def _operate(self, call: Call) -> Any:
        versions = list(map(_version, call.inputs))
        call.is_tracked = _is_tracked(call)
        for hook in self.before_operation:
            hook(call)

        result = self.run_operation(call)

        # The version counter shows a write however it is spelled: `add_`, `+=`, `out=` or `inplace=True`.
        call.written = [tensor for tensor, old in zip(call.inputs, versions) if _version(tensor) != old]
        results = results_of(result, call.args if call.written else ())
        call.results = [tensor for tensor in results if not torch_api.is_lazy(tensor)]
        self._note_storages(call)
        for hook in self.on_operation:
            hook(call)
        self._mark_results(call)
        return result

    def _note_storages(self, call: Call) -> None:
        operation = call.operation
        given = {torch_api.address(tensor) for tensor in call.inputs}
        returned = {torch_api.address(tensor) for tensor in call.results}
        operation.is_view = not call.written and bool(returned) and returned <= given - {0}
        operation.is_scalar = len(call.results) == 1 and call.results[0].dim() == 0
        self.history.note_use(given, operation)
        for address in returned - given:
            self.history.renew(address)
        # Views of one storage share a version, and only the first of them was written to.
        targets = {torch_api.address(tensor): tensor for tensor in reversed(call.written)}
        for tensor in targets.values():
            self._note_write(tensor, operation)

    def _note_write(self, tensor: torch.Tensor, operation: Operation) -> None:
        answers = [is_undoing() for is_undoing in self.undo_checks]
        leaf = self.ledger.awaiting_update(tensor)
        if leaf is not None and not any(answers):
            operation = Operation("step", operation.frames, operation.clock)
            self._note_step_by_hand(leaf, operation)
        else:
            self.loop.on_write(tensor, operation)
        append(self.history.storage(torch_api.unwrapped(tensor)).writes, operation)

    def _mark_results(self, call: Call) -> None:
        operation = call.operation
        makes_leaf = bool(call.kwargs.get("requires_grad")) or operation.name == "requires_grad_"
        for index, result in enumerate(call.results):
            if makes_leaf:
                self.history.storage(result).made_leaf = operation.frames
            if not (result.requires_grad and torch.is_grad_enabled()):
                continue
            mark = self.history.mark(node_of(result), operation)
            if mark is not None and mark.operation is operation and mark.output is None:
                mark.output = index - result.output_nr

    def _read_gradient(self, read: Callable[..., Any], tensor: torch.Tensor) -> Any:
        gradient = read(tensor)
        for hook in self.gradient_readers:
            gradient = hook(tensor, gradient)
        return gradient

    def _assign(self, assign: Any, tensor: torch.Tensor, value: Any) -> None:
        if not self.is_stepping:
            attribute = assign.__self__.__name__
            self._note_assignment(attribute, tensor)
            for hook in self.assigners:
                value = hook(attribute, tensor, value)
        return assign(tensor, value)

    def _note_assignment(self, attribute: str, tensor: torch.Tensor) -> None:
        """Without an optimizer, `p.grad = None` clears a gradient, and `p.data = ...` is a step."""
        if attribute == "grad":
            self.loop.on_gradient_assigned(tensor)
            self.sampler.note_training()
        elif attribute == "data" and self.ledger.has_had_gradient(tensor):
            self._note_step_by_hand(tensor, Operation("step", places.here()))

    def _note_step_by_hand(self, leaf: torch.Tensor, step: Operation) -> None:
        self.loop.on_update(leaf)
        self.ledger.step([leaf], step, by_optimizer=False)
        self.sampler.note_training()

    def backward(self, run: RunBackward, roots: Any, retain: bool, graph: Graph, accumulates: bool) -> Any:
        self.threads.note_training()
        if not self.sampler.has_traced(graph):
            return run(roots, retain)
        backward = BackwardCall(roots, retain, graph, accumulates)
        for observer in self.observers:
            observer.before_backward(backward)
        for wrapper in reversed(self.backward_wrappers):
            run = functools.partial(_through, wrapper, backward, run)
        result = run(roots, retain)
        with torch_api.unobserved():
            for observer in self.observers:
                observer.after_backward(backward)
        return result

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        if self.sampler.is_asleep:
            return
        for observer in self.observers:
            observer.before_step(parameters)
        self.is_stepping = True

    def after_step(self, parameters: list[torch.Tensor], step: Step | None) -> None:
        self.is_stepping = False
        self.sampler.note_training()
        if self.sampler.is_asleep:
            return
        for observer in self.observers:
            observer.after_step(parameters)
        if step is None:
            return
        operation = Operation("step", places.here())
        self.ledger.note_reach(parameters, step)
        self.ledger.step(parameters, operation, by_optimizer=True)
        for parameter in parameters:
            append(self.history.storage(parameter).writes, operation)


def _is_tracked(call: Call) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.inputs)


def _version(tensor: torch.Tensor) -> int:
    """Inside `vmap`, a write shows only on the tensor that is wrapped."""
    return torch_api.version(torch_api.unwrapped(tensor))


def _through(wrapper: Callable[..., Any], backward: BackwardCall, run: RunBackward, roots: Any, retain: bool) -> Any:
    """Hands an observer the backward as the observers before it have left it."""
    return wrapper(replace(backward, roots=roots, retains_graph=retain), run)
