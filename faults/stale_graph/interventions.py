"""The readings of an old graph that change what the program does, and not only where its gradients flow.

Each names a call by `places.exact_key`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.log.history import mark_behind, tick
from ...probe.observer import BackwardCall, Call, Intervener, Trace
from ...probe.patches import Patches
from ...probe.places import line_of
from ...probe.protocol import Place
from ...probe.recording.state import parameters_of
from ...probe.tracing.calling_off import around_steps
from ...probe.tracing.slots import Slot, slots_in, statement_at
from ...probe.tracing.taps import Taps
from .rule import DEFER, DROP, ONE_STEP, RESET, RESTRICT

CONTAINERS = (list, tuple, dict, deque)
MOST_NESTED = 3


class Resetting(Intervener):
    """`reset`: where a step first reads old state, that has the value again which it had when it was last fresh."""

    names = (RESET,)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.backwards = {backward for backward, _ in self.planned(RESET)}  # these end a step
        self.lines = {line for _, line in self.planned(RESET)}  # these read the state
        self.ended_at = 0  # a clock
        # Both by the statement and the slot.
        self.fresh_values: dict[Hashable, Any] = {}
        self.visited: set[Hashable] = set()  # in this step
        # By id: the lists that this step has named, each with its length at that moment.
        self.lists: dict[int, tuple[list[Any], int]] = {}
        self.grown: list[tuple[list[Any], int, int]] = []  # those of the last step, and their lengths at its end

    def install(self, patches: Patches) -> None:
        self.trace.observer(Taps).statement_listeners.append(self._before_statement)

    def _before_statement(self, frame: FrameType, place: Place) -> None:
        filename = frame.f_code.co_filename
        statement = statement_at(filename, place)
        if statement is None:
            return
        last_line = statement.lineno if hasattr(statement, "body") else place[3]
        reads_state = any(line_of(filename, line).strip() in self.lines for line in range(place[1], last_line + 1))
        slots = list(slots_in(frame, statement))
        # In `totals["loss"] += loss` the state is that entry. The others may be no state at all.
        namespaces = {id(slot.owner) for slot in slots if type(slot.owner) is dict}
        for slot in slots:
            if reads_state and id(slot.value) not in namespaces and (place, slot.identity) not in self.visited:
                self.visited.add((place, slot.identity))
                self._visit((place, slot.identity), slot)
            if type(slot.value) is list:
                self.lists.setdefault(id(slot.value), (slot.value, len(slot.value)))

    def _visit(self, key: Hashable, slot: Slot) -> None:
        self.keep_awake()
        if not self._is_old(slot.value, MOST_NESTED):
            # What is first read after a backward, as a history of losses is, does not start a step.
            if not self.ended_at or key in self.fresh_values:
                self.fresh_values[key] = _copy(slot.value, MOST_NESTED)
            return
        if key not in self.fresh_values:
            return
        value = _copy(self.fresh_values[key], MOST_NESTED)
        if type(slot.value) is type(value) is list:
            self._empty_its_companions(slot.value)
            slot.value[:] = value
        else:
            slot.assign(value)
        self.note_effect(RESET)

    def _is_old(self, value: Any, depth: int) -> bool:
        if issubclass(type(value), torch.Tensor):
            mark = mark_behind(value)
            return mark is not None and mark.operation.clock < self.ended_at
        if not depth or type(value) not in CONTAINERS:
            return False
        return any(self._is_old(member, depth - 1) for member in (value.values() if type(value) is dict else value))

    def _empty_its_companions(self, state: list[Any]) -> None:
        """The rewards that are collected beside the log-probabilities have no graph, and belong to the same step."""
        spans = [(start, end) for grown, start, end in self.grown if grown is state and start < end]
        companions = [each for each in self.grown if each[1:] in spans]
        self.grown = [each for each in self.grown if each[1:] not in spans]
        for companion, start, end in companions:
            del companion[start:end]
            self.lists[id(companion)] = (companion, start)

    def after_backward(self, backward: BackwardCall) -> None:
        if places.exact_key(places.here()) in self.backwards:
            self.ended_at = tick()
            self.grown = [(each, start, len(each)) for each, start in self.lists.values()]
            self.lists = {}
            self.visited = set()


def _copy(value: Any, depth: int) -> Any:
    """The program may write to it. What has a graph is a learned first value, and has to follow its weights."""
    if issubclass(type(value), torch.Tensor):
        return value if value.requires_grad else value.clone()
    if not depth or type(value) not in CONTAINERS:
        return value
    if type(value) is dict:
        return {key: _copy(member, depth - 1) for key, member in value.items()}
    members = [_copy(member, depth - 1) for member in value]
    return deque(members, value.maxlen) if type(value) is deque else type(value)(members)


class Restricting(Intervener):
    """`restrict`: a backward gets `inputs`, the weights of its own optimizer."""

    names = (RESTRICT,)

    def on_call(self, call: Call) -> None:
        if call.operation.name != "backward":
            return
        for key, number in self.planned(RESTRICT):
            if key == places.exact_key(call.operation.frames) and number is not None:
                weights = parameters_of(self.trace.recorder.optimizer(number))
                inputs = [weight for weight in weights if weight.requires_grad]
                call.set_arguments(call.args, {**call.kwargs, "inputs": inputs})
                self.note_effect(RESTRICT)


class Dropping(Intervener):
    """`first-backward` and `last-backward`: of two backward passes through one loss, only one runs.

    Where both are one call in a loop, each waits, and the last runs once its gradients are wanted.
    """

    names = (DROP, DEFER)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.waiting: Call | None = None

    def install(self, patches: Patches) -> None:
        around_steps(patches, self._step)

    def intercept(self, call: Call) -> Callable[[Call], Any] | None:
        if call.operation.name != "backward":
            return None
        key = [places.exact_key(call.operation.frames)]
        if key in self.planned(DEFER):
            return self._defer
        return self._drop if key in self.planned(DROP) else None

    def _drop(self, backward: Call) -> None:
        self.note_effect(DROP)

    def _defer(self, backward: Call) -> None:
        self.note_effect(DEFER)
        self.waiting = backward

    def before_gradient_is_read(self) -> None:
        waiting, self.waiting = self.waiting, None
        if waiting is not None:
            with torch_api.unobserved():
                waiting.run()

    def _step(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        self.before_gradient_is_read()
        return step()


class OneStep(Intervener):
    """`sum`: the step between two backward passes is called off, and its gradients are added to the second's."""

    names = (ONE_STEP,)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.held: list[tuple[torch.Tensor, torch.Tensor]] = []  # each weight with its gradient

    def install(self, patches: Patches) -> None:
        around_steps(patches, self._step)

    def _step(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        if [places.exact_key(places.here())] not in self.planned(ONE_STEP):
            return step()
        self.note_effect(ONE_STEP)
        with torch_api.unobserved():
            self.held = [
                (weight, weight.grad.clone()) for weight in parameters_of(optimizer) if weight.grad is not None
            ]
        return None

    def before_backward(self, backward: BackwardCall) -> None:
        """The program may have cleared them since."""
        with torch_api.unobserved():
            for weight, gradient in self.held:
                weight.grad = gradient
        self.held = []
