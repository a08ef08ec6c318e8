"""Counts a run's iterations, and says which of them to record, and when it has had enough.

An iteration is one turn of the training loop: it ends when an optimizer is about to step for the second time, or a new
one steps after a backward. So optimizers that take turns share an iteration, and a second phase of training goes on
counting. Where no optimizer steps, backward passes are counted instead.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Hashable

from ..protocol import DEFAULT_STEPS, STEPS_PAST_FAULT, Plan, Record

MOST_ACCUMULATED = 64  # backward passes to a step, before the optimizers are taken to be idle
RANK_MARGIN = 2  # iterations; ranks that exchange gradients are never further apart
FIRST_ITERATIONS = 64  # are all recorded
SAMPLES_PER_DOUBLING = 4


def is_recorded(iteration: int, window: int) -> bool:
    """Before its window, a run records a sample, which keeps it quick and small.

    That misses little, since whatever a step does wrong stays in the weights.
    """
    if iteration <= FIRST_ITERATIONS or iteration >= window:
        return True
    last_power_of_two = 1 << (iteration.bit_length() - 1)
    return iteration % (last_power_of_two // SAMPLES_PER_DOUBLING) == 0


class IterationCounter:
    def __init__(self, plan: Plan, record: Record, at_horizon: Callable[[], None]) -> None:
        self.plan = plan
        self.record = record
        self.at_horizon = at_horizon
        self.started: float | None = None  # the time of the first backward
        self.stepped: set[Hashable] = set()  # in this iteration; empty before a new one
        self.has_optimizer = False
        self.has_new_optimizer = False  # since the last step
        self.has_stepped = False
        self.idle_backwards = 0  # since the last optimizer step
        self.uncounted = 0  # backward passes for updates by hand that began no iteration
        self.due_since: int | None = None  # the iteration at which the plan's steps and seconds were both had

    @property
    def iterations(self) -> int:
        return self.record["iterations"]

    @property
    def moment(self) -> int:
        """Grows with each update of the weights, by an optimizer or by hand."""
        return self.iterations + self.uncounted + 1

    def note_optimizer(self) -> None:
        self.has_optimizer = True
        self.has_new_optimizer = True

    def before_step(self, optimizer: int, own_steps: int) -> None:
        # Pyro builds an optimizer for each weight, just before it first steps that one.
        if self.has_new_optimizer and self.idle_backwards:
            self.stepped.clear()
        self.has_new_optimizer = False
        self.has_stepped = True
        self.idle_backwards = 0
        self._advance(optimizer, own_steps)

    def before_backward(self, accumulates: bool, is_by_hand: bool) -> None:
        """`is_by_hand` says that no optimizer holds any of its leaves."""
        if self.started is None:
            self.started = time.monotonic()
        self.idle_backwards += 1
        optimizers_are_idle = not self.has_optimizer or self.idle_backwards > MOST_ACCUMULATED
        if is_by_hand and optimizers_are_idle:
            self._advance("backward" if accumulates else "grad", self.iterations)
        elif not self.has_stepped and self.idle_backwards % MOST_ACCUMULATED == 0:
            self._advance("backward", self.iterations)
        elif is_by_hand and accumulates:
            self.uncounted += 1

    def _advance(self, stepper: Hashable, own_steps: int) -> None:
        if not self.stepped or stepper in self.stepped:
            if self._is_due(own_steps):
                self.at_horizon()
            self.record["iterations"] += 1
            self.stepped.clear()
        self.stepped.add(stepper)

    def _is_due(self, own_steps: int) -> bool:
        if not self.plan["seconds"] and self.iterations >= self.plan["steps"]:
            return True
        has_had_enough = self._has_had_enough(own_steps)
        if self.record["process"] == "main":
            return has_had_enough
        return self._is_due_on_every_rank(has_had_enough)

    def _has_had_enough(self, own_steps: int) -> bool:
        loud = (fault for fault in self.record["faults"] if not fault["facts"].get("silent"))
        last_fault = max((fault["iteration"] for fault in loud), default=0)
        if self.iterations < last_fault + STEPS_PAST_FAULT:
            return False
        if self.plan["is_tentative"] and self.record["doubts"]:
            return self.iterations >= DEFAULT_STEPS
        elapsed = 0.0 if self.started is None else time.monotonic() - self.started
        if self.iterations < self.plan["steps"] or elapsed < self.plan["seconds"]:
            return False

        # A phase that has just begun gets its own steps, unless every optimizer is that short-lived.
        self.due_since = self.due_since or self.iterations
        wanted = min(self.plan["steps"], DEFAULT_STEPS)
        return own_steps >= wanted or self.iterations >= self.due_since + wanted

    def _is_due_on_every_rank(self, has_had_enough: bool) -> bool:
        """Ranks have to stop together, and their clocks differ. The first that has had enough names the iteration."""
        agreement = os.path.join(self.plan["folder"], "last-iteration")
        if has_had_enough:
            # Making a link is atomic, and so is reading where it leads.
            with contextlib.suppress(FileExistsError):
                os.symlink(str(self.iterations + RANK_MARGIN), agreement)
        return os.path.islink(agreement) and self.iterations >= int(os.readlink(agreement))
