"""Watches real training. Every step gets a glance, and the schedule has a few traced."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ....faults.registry import FAMILY_OF_KIND
from ... import places, torch_api
from ...blame import place_in_probe
from ...failures import summary
from ...protocol import Fault, Incident
from ...vocabulary import NOT_FINITE
from . import incidents
from .crashes import Crashes
from .detours import Detours
from .post_mortem import Backward
from .schedule import FIRST_STEPS, Schedule
from .shield import Shield
from .steps import Steps
from .stint import Stint


class LiveWatch:
    """It follows the thread that starts it. `on_silent` is called once for each silent fault, and may raise."""

    current: LiveWatch | None = None

    def __init__(self, on_silent: Callable[[Incident], None], traces_all: bool = False) -> None:
        self.on_silent = on_silent
        self.shield = Shield(self._break, lambda: self.schedule.start_over())
        self.schedule = Schedule(self.shield, self._progress, self._note, traces_all)
        self.patches = Detours(self.shield, lambda: self.is_on)
        self.hooks = Detours(self.shield, self._is_followed)  # around each backward and step
        self.phases = Detours(self.shield, self._is_followed)  # these serve only the schedule
        self.is_on = False
        self.is_broken = False
        self.has_met_capture = False

        self.steps: torch_api.ByIdentity[Steps] = torch_api.ByIdentity()  # by optimizer
        self.backwards = 0
        self.last_node = 0
        self.last_backward = Backward()
        self.crashes = Crashes(self.schedule, self.steps)

        self.warned: set[Hashable] = set()
        self.unsaid: list[Fault] = []

    def start(self) -> None:
        self.thread = threading.get_ident()
        self.is_on = True
        self.patches.replace(LiveWatch, "current", self)
        self.shield.safely(self._install)
        self.shield.charged(self.schedule.begin, FIRST_STEPS)

    def _install(self) -> None:
        self._install_hooks()
        # A new model, a new optimizer and a validation each bring lines that have not run yet.
        for kind, name in ((torch.optim.Optimizer, "__init__"), (torch.nn.Module, "train")):
            torch_api.call_after(self.phases, kind, name, self._note_new_phase)
        # Only then can the hooks be exempted from compilation.
        torch_api.when_compiler_loads(self.patches, self._install_hooks)
        torch_api.before_compiled_code(self.patches, self._meet_compiler)
        reference = weakref.ref(self)
        os.register_at_fork(after_in_child=lambda: _in_fork(reference()))

    def _install_hooks(self) -> None:
        self.hooks.undo()
        self.hooks = Detours(self.shield, self._is_followed)
        torch_api.intercept_backward(self.hooks, self._backward)
        torch_api.watch_steps(self.hooks, self._before_step, self._after_step)

    def stop(self) -> None:
        """Reports what is left to report, and leaves torch as it was."""
        try:
            self.shield.safely(self.schedule.end)
        finally:
            self.is_on = False
            self._stop_tracing()
            self.hooks.undo()
            self.patches.undo()
        self.shield.safely(self._read_devices)
        self._warn()

    def expect_new_run(self) -> None:
        """Traces the next steps, with a budget of their own, as for a notebook's cell."""
        if self.stint is None and self._is_followed():
            self.shield.charged(self.schedule.begin_afresh)

    def review(self) -> None:
        """Reports what the steps so far show."""
        self.shield.safely(self.schedule.end)
        self.shield.safely(self._read_devices)
        self._warn()

    def crash(self, error: BaseException) -> Incident | None:
        """What is known of an exception that has ended the training. None unless it is autograd's or the compiler's."""
        return self._explained(self.shield.safely(self.crashes.explain, error, self._step))

    def swallowed_crash(self) -> Incident | None:
        """Likewise for the last backward, if it failed and the program caught the exception."""
        return self._explained(self.shield.safely(self.crashes.explain_last_backward))

    def _explained(self, incident: Incident | None) -> Incident | None:
        if incident:
            self.warned.update(map(incidents.identity, incident["faults"]))
        return incident

    @property
    def stint(self) -> Stint | None:
        return self.schedule.stint

    @property
    def _step(self) -> int:
        """The one under way."""
        return max((steps.count for steps in self.steps.values()), default=self.backwards) + 1

    def _progress(self) -> tuple[int, list[tuple[Any, int]]]:
        return self._step - 1, [(optimizer, steps.count) for optimizer, steps in self.steps.items()]

    def _stop_tracing(self) -> None:
        self.schedule.close()
        self.phases.undo()

    def _break(self, error: Exception) -> None:
        if self.is_broken:
            return
        self.is_broken = True
        self._stop_tracing()
        where = place_in_probe(error) or "probe"
        problem = f"{type(error).__name__}: {summary(str(error))}"
        consequence = "watches no further; training goes on"
        print(f"safegrad itself failed in {where}, and {consequence}. {problem}", file=sys.stderr)

    def _meet_compiler(self) -> None:
        """Dynamo would trace the probe with the program, and compile other graphs than without it."""
        if self.schedule.can_trace:
            self.shield.safely(self.schedule.end)
            self._stop_tracing()

    def _note_capture(self) -> None:
        """The replay of a CUDA graph runs no Python, so that silence from then on would mean nothing."""
        if torch_api.is_capturing():
            self.has_met_capture = True
            backward = f"the backward at {places.describe(places.here())}"
            print(f"safegrad: a CUDA graph captures {backward}, and its replays are not watched", file=sys.stderr)

    # Warnings

    def _note(self, fault: Fault) -> None:
        if incidents.identity(fault) not in self.warned:
            self.warned.add(incidents.identity(fault))
            self.unsaid.append(fault)

    def _warn(self) -> None:
        while self.unsaid:
            faults = [self.unsaid.pop(0)]
            self.on_silent(
                Incident(faults=faults, failure=None, is_compiled=False, compiled_stack=[], post_mortem=None)
            )

    def _read_devices(self) -> None:
        for steps in self.steps.values():
            self._note_not_finite(steps.read())

    def _note_not_finite(self, step: int | None) -> None:
        if step is None:
            return
        detail = "that step was not traced, so the operation is not known"
        stack = places.resolve(places.here())
        fault = Fault(
            kind=NOT_FINITE, step=step, iteration=step, stacks={"step": stack}, sites={}, facts={"detail": detail}
        )
        self._note(fault)

    # What torch calls

    def _is_followed(self) -> bool:
        return self.is_on and not self.is_broken and threading.get_ident() == self.thread

    def _tracing(self) -> Stint | None:
        """The stint, if it can see the backward or step that is about to run. It must not miss one."""
        if self.stint and not torch_api.is_eager():
            self.shield.safely(self.schedule.start_over)
        return self.stint

    def _between_steps(self, own_steps: int) -> None:
        if not (self.stint or self.schedule.wanted or self.unsaid) or not _is_between_steps(own_steps):
            return
        if self.stint:
            self.shield.charged(self.schedule.between_steps)
        else:
            self.shield.safely(self.schedule.begin_if_due)
        self._warn()

    def _note_new_phase(self, owner: Any) -> None:
        # Each layer of a model is told by its parent.
        caller = places.caller().f_code
        if caller.co_name == "train" and not places.is_users(caller.co_filename):
            return
        self.schedule.note_path(places.here())
        if issubclass(type(owner), torch.optim.Optimizer):
            self.schedule.note_optimizer()
        if self.schedule.wanted and _is_between_steps(0):
            self.schedule.begin_if_due()

    def _backward(self, run: Any, roots: Any, retain: bool, inputs: Any, accumulates: bool) -> Any:
        is_nested = torch_api.is_in_backward()
        # A reentrant backward may come on one of autograd's threads.
        is_traced_inside = is_nested and self.stint is not None and self.stint.is_in_backward
        if not (is_traced_inside or self._is_followed()):
            return run(roots, retain)
        previous = self.last_backward
        if accumulates and not self.has_met_capture:
            self.shield.safely(self._note_capture)
        if not is_nested and torch_api.numbers_nodes():
            self.shield.safely(self._note_backward, roots, accumulates or not retain)

        try:
            result = self._run_backward(run, roots, retain, inputs, accumulates)
        except RuntimeError as error:
            self.shield.safely(self.crashes.note_failed_backward, error, roots, previous, self._step)
            raise
        self.crashes.last_backward = None
        if is_nested:
            return result
        self.backwards += accumulates
        if self.stint:
            self.stint.backwards += 1
        # Where the weights are updated by hand, or only inputs get gradients, no step will come.
        if not self.steps.entries or (self.stint and self.stint.has_had_its_backwards):
            self._between_steps(0)
        return result

    def _note_backward(self, roots: Any, ends_a_pass: bool) -> None:
        # How many nodes the forward pass has made tells most paths apart.
        number = torch_api.next_node_number()
        self.schedule.note_path(number - self.last_node)
        self.last_node = number
        # The compiler runs backwards of its own, on tensors without values.
        is_compilers = any(isinstance(root, torch.Tensor) and torch_api.is_traced(root) for root in roots)
        if ends_a_pass and not is_compilers:
            self.last_backward = Backward(places.call_path(), number)

    def _run_backward(self, run: Any, roots: Any, retain: bool, inputs: Any, accumulates: bool) -> Any:
        stint = self._tracing()
        if stint is None:
            return run(roots, retain)

        def traced(run: Any, roots: Any, retain: bool) -> None:
            stint.recorder.backward_in_turn(run, roots, retain, inputs, accumulates)

        return self.shield.call(traced, run, (roots, retain), {})

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Only a step that is traced gets other arguments."""
        if not self._is_followed():
            return None
        arguments = torch_api.after_closure(args, kwargs, self._trace_step) if self._tracing() else None
        if arguments is None:
            self._trace_step(optimizer, args, kwargs)
        self.shield.safely(self._glance, optimizer)
        return arguments

    def _trace_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if stint := self._tracing():
            self.shield.charged(stint.before_step, optimizer, args, kwargs)

    def _glance(self, optimizer: Any) -> None:
        steps = self.steps.get(optimizer)
        if steps is None:
            steps = self.steps[optimizer] = Steps()
        steps.frames = places.call_path()
        self.schedule.note_path((id(steps), steps.routine(optimizer)))

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._is_followed():
            return
        if self.stint:
            self.shield.charged(self.stint.recorder.after_step, optimizer, args, kwargs)
        self.shield.safely(self._note_step, optimizer)
        self._between_steps(1)

    def _note_step(self, optimizer: Any) -> None:
        """The gradients are looked at afterwards, since a closure computes them during the step."""
        steps = self.steps.get(optimizer)
        if steps is not None:
            looks = self.stint is None and FAMILY_OF_KIND[NOT_FINITE] not in self.warned
            self._note_not_finite(steps.note_step(optimizer, looks))


def _is_between_steps(own_steps: int) -> bool:
    """`own_steps` is 1 in the hook of a step, which may lie inside another step."""
    return not torch_api.is_in_backward() and torch_api.step_depth() <= own_steps


def _in_fork(watch: LiveWatch | None) -> None:
    """A worker that loads data should not be traced. One that trains will be, as a new path."""
    if watch is None or LiveWatch.current is not watch:
        return
    watch.thread = threading.get_ident()
    watch.unsaid = []
    watch.shield.safely(watch.schedule.forget)
