"""A stint is a few steps of real training, under a session of their own. Nothing of it outlasts it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from ... import places, torch_api
from ...protocol import Fault, live_plan
from ...recording import holders
from ...session import Session
from .detours import Detours
from .shield import Shield
from .tracker import LiveTracker

# A stint also ends after so many backward passes for each of its steps, since a loop may never step.
MOST_BACKWARDS_IN_A_STEP = 32


class Stint:
    def __init__(self, steps: int, shield: Shield, check_budget: Callable[[], None]) -> None:
        """`check_budget` is called before each operation, and may stop the stint."""
        self.steps = steps
        self.thread = threading.get_ident()
        self.patches = Detours(shield, self.sees_this_call)
        self.swaps = Detours(shield, lambda: True)
        self.session = Session(live_plan(), lambda: None, tracker=LiveTracker, patches=self.patches)
        self.recorder = self.session.recorder
        self.record = self.session.record
        tracker: Any = self.session.tracker
        self.tracker: LiveTracker = tracker
        self.tracker.patches = self.patches
        self.tracker.check_budget = check_budget
        self.tracker.sleep.patches = Detours(shield, self.sees_this_call)
        self.first_iteration = 0
        self.backwards = 0

    def start(self, iteration: int, step_counts: list[tuple[Any, int]]) -> None:
        """It goes on counting from the training so far. `step_counts` has each optimizer with its own."""
        self.first_iteration = self.record["iterations"] = iteration
        torch_api.allow_swaps(self.swaps)
        self.session.start()
        self.session.adopt(optimizer for optimizer, _ in step_counts)
        self.session.adopt(holders.trainables(places.user_frames()))
        for optimizer, count in step_counts:
            self.recorder.step_counts[self.recorder.optimizers[optimizer]] = count

    def sees_this_call(self) -> bool:
        """Whatever records or counts operations would get the probe's too."""
        # On a GPU, a backward runs on a thread of autograd's.
        is_followed = threading.get_ident() == self.thread or (self.is_in_backward and torch_api.is_in_backward())
        return is_followed and torch_api.is_eager()

    @property
    def is_in_backward(self) -> bool:
        return self.recorder.nested_leaves is not None

    @property
    def age(self) -> int:
        """In iterations."""
        return self.record["iterations"] - self.first_iteration

    @property
    def has_had_its_backwards(self) -> bool:
        return self.backwards >= MOST_BACKWARDS_IN_A_STEP * self.steps

    @property
    def operations(self) -> int:
        return self.tracker.sleep.clock

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.session.adopt([optimizer])
        self.recorder.before_step(optimizer, args, kwargs)

    def stop(self) -> None:
        """At any moment, and on any thread."""
        try:
            self.patches.undo()
        finally:
            self.swaps.undo()

    def review(self, is_last: bool) -> None:
        """Lets the observers report what takes several steps to see."""
        for observer in self.tracker.observers:
            observer.review(is_last)

    def silent_faults(self) -> Iterator[Fault]:
        yield from (fault for fault in self.record["faults"] if fault["facts"].get("silent"))
        yield from (violation for violation in self.record["violations"] if violation["certainty"] != "noted")
