"""Runs a training loop's calls in the order of one reading, whatever order the program makes them in.

Each intervention names an optimizer by its number.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.log.events import Backward, Clear, Event, Step, Update, Write
from ...probe.observer import BackwardCall, Call, Intervener, Trace
from ...probe.patches import Patches
from ...probe.recording.state import parameters_of
from ...probe.torch_facts import CLIPPERS
from ...probe.tracing.calling_off import around_steps
from ...probe.tracing.loop import LoopEvents, listed, wrap_clipping
from ...probe.vocabulary import MOVED
from .rule import (
    ACCUMULATE,
    CLEAR_LATE,
    CLIP_FIRST,
    DISCARDED,
    EARLY_STEP,
    IDLE_CLIP,
    NO_OPTIMIZER,
    OTHER_OPTIMIZER,
    SCALED_CLIP,
    STEP_EACH,
    UNCLEARED,
)
from .turns import Turns

# As torch has them.
ORIGINALS: dict[str, Callable[..., Any]] = {name: getattr(torch.nn.utils, name) for name in CLIPPERS}


CLEARINGS = (UNCLEARED, DISCARDED, CLEAR_LATE)
STEPS = (EARLY_STEP, STEP_EACH, ACCUMULATE, OTHER_OPTIMIZER)
CLIPPINGS = (IDLE_CLIP, SCALED_CLIP, CLIP_FIRST)


def lines_of(frames: places.Frames) -> list[int]:
    """Names a call in the unpatched program. Its text would not, for `opt.step()` may stand twice in one function."""
    return [line for _, _, line in frames]


class Reordering(Intervener):
    names = (*CLEARINGS, *STEPS, *CLIPPINGS)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.recorder = trace.recorder
        self.loop = trace.observer(LoopEvents)
        self.turns = Turns()
        trace.log.followers.append(self._follow)
        planned = self.planned

        # The clearing moves.
        self.too_early = {(number, line) for number, line in planned(DISCARDED)}
        self.cleared_here = {number for number, *_ in (*planned(UNCLEARED), *self.too_early)}
        self.own_backwards: dict[int, places.Frames | None] = {}  # of those optimizers, once they have stepped
        self.updated = 0  # the leaves that the program has stepped by hand since their last backward
        self.cleared_late = [(number, lines) for number, lines, *_ in planned(CLEAR_LATE)]
        self.too_early |= {(number, line) for number, _, *cleared in planned(CLEAR_LATE) for line in cleared}

        # The step moves, or is another optimizer's.
        self.early = {number: int(backwards) for number, backwards in planned(EARLY_STEP)}
        self.after_each = planned(STEP_EACH)
        self.stepped_after: dict[int, Backward] = {}  # the last backward that got a step of its own
        self.skips_update = False  # whether the scaler's next `update` belongs to a step that is called off
        self.rhythms = {number: (period, remainder) for number, period, remainder in planned(ACCUMULATE)}
        self.redirected = planned(OTHER_OPTIMIZER)
        self.postponed: dict[int, Callable[[], None]] = {}  # the steps that wait for their backward passes
        self.stepped_late = 0  # the weights that have had such a step since their last backward or clearing
        self.calls: Counter[int] = Counter()  # of `step`, by the program
        self.is_in_step = False

        # The clipping moves.
        self.idle_clips = planned(IDLE_CLIP)
        self.first_clips = planned(CLIP_FIRST)
        self.clipped: set[str] = set()  # the lines of those that have run since the last backward
        self.scaled_clips = {(number, line) for number, line in planned(SCALED_CLIP)}
        self.norms: dict[str, Any] = {}  # what a clipping that came too early has returned, by its line
        self.unscaled_early: set[int] = set()  # the ids of optimizers

    def install(self, patches: Patches) -> None:
        around_steps(patches, self._step)
        wrap_clipping(patches, self._clip)
        patches.wrap(torch_api.GRAD_SCALER, "unscale_", self._unscale)
        patches.wrap(torch_api.GRAD_SCALER, "step", self._step_scaled)
        patches.wrap(torch_api.GRAD_SCALER, "update", self._update_scale)

    def install_awake(self, patches: Patches) -> None:
        if self.too_early:
            patches.wrap(torch.optim.Optimizer, "zero_grad", functools.partial(self._zero_grad, parameters_of))
            patches.wrap(torch.nn.Module, "zero_grad", functools.partial(self._zero_grad, torch_api.weights_in))

    def _follow(self, event: Event) -> None:
        if isinstance(event, Step) and event.optimizer in self.cleared_here:
            turn = self.turns.open[event.optimizer]
            # Only a first step that takes nobody else's gradients shows which backward is its own.
            for backward in turn.held[-1:]:
                self.own_backwards.setdefault(event.optimizer, None if turn.served else backward.place)
        elif isinstance(event, Update) and NO_OPTIMIZER in self.cleared_here:
            self.updated |= event.weights
        elif isinstance(event, Write) and event.effect == "changes" and event.weights & self.stepped_late:
            self.faults.doubt("the program changes the gradients after the backward, which a step there misses", MOVED)
        elif isinstance(event, (Backward, Clear)):
            self.stepped_late &= ~event.weights
        self.turns.add(event)

    # Clearing

    def _zero_grad(
        self, held_by: Callable[[Any], Iterable[torch.Tensor]], zero_grad: Any, owner: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        """Calls off one that would throw away what no step has had."""
        line = places.name_of_line(places.here())
        for number in self.recorder.owners_of(held_by(owner)):
            if (number, line) in self.too_early and not self.turns.consumed.issuperset(self.turns.open[number].held):
                return
        zero_grad(owner, *args, **kwargs)

    def before_backward(self, backward: BackwardCall) -> None:
        if not backward.accumulates:
            return
        self.clipped.clear()
        for number in self.recorder.owners_of(backward.graph.leaves):
            if self._begins_a_turn(number):
                self._clear(parameters_of(self.recorder.optimizer(number)))
        if updated := [leaf for leaf in backward.graph.leaves if self.ledger.mask([leaf]) & self.updated]:
            self.updated &= ~self.ledger.mask(updated)
            self._clear(updated)

    def _begins_a_turn(self, number: int) -> bool:
        """What another optimizer's backward has left since the step does not count, if its own backward is known."""
        held = self.turns.open[number].held
        if (number, lines_of(places.here())) in self.cleared_late:
            return not held or held[-1].place != places.here()
        if number not in self.own_backwards:
            return number in self.cleared_here and not held and self._inherits_spent_gradients(number)
        own = self.own_backwards[number]
        return all(own is not None and each.place != own and each in self.turns.consumed for each in held)

    def _inherits_spent_gradients(self, number: int) -> bool:
        """As an optimizer does that is built anew for each round or task, over the same weights."""
        return bool(self.turns.spent & self.ledger.mask(parameters_of(self.recorder.optimizer(number))))

    def _clear(self, weights: list[torch.Tensor]) -> None:
        self.loop.on_zero_grad(weights)
        with torch_api.unobserved():
            for weight in weights:
                weight.grad = None

    # Steps

    def _step(self, optimizer: Any, run: Callable[[], Any]) -> Any:
        number = self.recorder.optimizers.get(optimizer)
        if self.is_in_step or number is None:
            return run()
        self.calls[number] += 1
        if self._is_called_off(number):
            return None
        if number in self.early:
            rates = [group["lr"] for group in optimizer.param_groups]
            self.postponed[number] = functools.partial(self._step_late, optimizer, rates, run)
            return None
        for written, lines, meant in self.redirected:
            if written == number and lines == lines_of(places.here()):
                optimizer = self.recorder.optimizer(meant)
                run = optimizer.step
        return self._take_step(optimizer, run)

    def _is_called_off(self, number: int) -> bool:
        if number in self.rhythms:
            period, remainder = self.rhythms[number]
            return self.calls[number] % period != remainder
        return self._has_had_its_step(number)

    def _has_had_its_step(self, number: int | None) -> bool:
        """Under `step-each`. A step that GradScaler has skipped counts too."""
        if number is None or all(moved != number for moved, *_ in self.after_each):
            return False
        held = self.turns.open[number].held
        return not held or held[-1] is self.stepped_after.get(number)

    def _take_step(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        self._clip_in_time(optimizer)
        self.is_in_step = True
        try:
            return step()
        finally:
            self.is_in_step = False

    def _step_late(self, optimizer: Any, rates: list[Any], step: Callable[[], Any]) -> None:
        """At the rates of the moment at which it was asked for. A scheduler may have moved on."""
        present = [group["lr"] for group in optimizer.param_groups]
        _set_rates(optimizer, rates)
        self._take_step(optimizer, step)
        _set_rates(optimizer, present)
        self.stepped_late |= self.ledger.mask(parameters_of(optimizer))

    def on_operation(self, call: Call) -> None:
        """An average or a projection that follows the step as it is written would have to move with it."""
        if not self.postponed or call.is_tracked:
            return
        weights = [weight for number in self.postponed for weight in parameters_of(self.recorder.optimizer(number))]
        if not set(map(torch_api.address, weights)).isdisjoint(map(torch_api.address, call.inputs)):
            at = places.describe(call.operation.frames)
            self.faults.doubt(f"{at} uses the weights, and may be meant to follow the step", MOVED)

    def intercept(self, call: Call) -> Callable[[Call], Any] | None:
        if call.operation.name == "backward" and (self.postponed or self.after_each or self.first_clips):
            return self._backward_and_step
        return None

    def _backward_and_step(self, backward: Call) -> None:
        backward.run()
        for number in list(self.postponed):
            if len(self.turns.open[number].held) >= self.early[number]:
                self.postponed.pop(number)()
                self.note_effect(EARLY_STEP)
        for count, number, line, *_ in self.first_clips:
            if len(self.turns.open[number].held) == count:
                self._clip_as_planned(line)
        self._step_if_due()

    def _step_if_due(self) -> None:
        scaler = None
        for number, lines, is_scaled in self.after_each:
            if lines != lines_of(places.here()) or self._has_had_its_step(number):
                continue
            backward = self.turns.open[number].held[-1]
            optimizer = self.recorder.optimizer(number)
            if is_scaled:
                scaler = self.loop.scaler()
                scaler.step(optimizer)
            else:
                optimizer.step()
            self.stepped_after[number] = backward
        if scaler is not None:
            scaler.update()

    def _step_scaled(self, step: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.skips_update = self._has_had_its_step(self.recorder.optimizers.get(optimizer))
        return None if self.skips_update else step(scaler, optimizer, *args, **kwargs)

    def _update_scale(self, update: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self.skips_update:
            update(scaler, *args, **kwargs)
        self.skips_update = False

    # Clipping

    def _clip(self, name: str, clip: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        weights = listed(parameters)
        line = places.name_of_line(places.here())
        for number in self.recorder.owners_of(weights):
            optimizer = self.recorder.optimizer(number)
            if (number, line) in self.scaled_clips and self.loop.are_scaled(optimizer):
                self.unscaled_early.discard(id(optimizer))
                self.loop.scaler().unscale_(optimizer)
                self.unscaled_early.add(id(optimizer))
        self.norms[line] = norm = clip(weights, *args, **kwargs)
        self._step_if_due()
        return norm

    def _unscale(self, unscale: Any, scaler: Any, optimizer: Any) -> None:
        """torch refuses to unscale twice."""
        if self._has_had_its_step(self.recorder.optimizers.get(optimizer)):
            return
        if id(optimizer) not in self.unscaled_early or self.loop.are_scaled(optimizer):
            unscale(scaler, optimizer)

    def _clip_in_time(self, optimizer: Any) -> None:
        for number, line, *_ in self.idle_clips:
            if number == self.recorder.optimizers[optimizer]:
                self._clip_as_planned(line)

    def _clip_as_planned(self, line: str) -> None:
        """Once for each backward. One call may take the norm of several optimizers' weights."""
        if line in self.clipped:
            return
        self.clipped.add(line)
        parts = [part for part in (*self.idle_clips, *(each[1:] for each in self.first_clips)) if part[1] == line]
        weights = []
        for number, _, _, positions, _, _ in parts:
            # A program may build a new optimizer for each round.
            if optimizer := self.recorder.optimizer(number):
                own = parameters_of(optimizer)
                weights += [own[position] for position in positions]
        _, _, function, _, arguments, keywords = parts[0]
        with self.loop.torch_writing():
            norm = ORIGINALS[function](list(dict.fromkeys(weights)), *arguments, **keywords)
        if isinstance(returned := self.norms.pop(line, None), torch.Tensor):
            returned.copy_(norm)


def _set_rates(optimizer: Any, rates: list[Any]) -> None:
    for group, rate in zip(optimizer.param_groups, rates):
        group["lr"] = rate
