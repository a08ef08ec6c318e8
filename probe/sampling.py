"""Says which part of a run is traced. The tracker and the observers ask its one `Sampler`, whoever the host is.

Real training has a `hosts.live.stint.Stint`, which traces a few steps and may miss a fault. safegrad's own runs may
miss none, so `Sleep` leaves out only what cannot matter, and has the run repeated if that turns out to be wrong.
"""

from __future__ import annotations

import builtins
import threading
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from . import torch_api
from .log.graph import Graph, is_leaf
from .log.history import nodes_alive
from .patches import Patches
from .protocol import Plan
from .recording.recorder import Recorder
from .tracing.instrument import ROUTINE, TURN
from .vocabulary import Intervention

# A loop is traced for both this many turns and this many statements and operations, before it counts as routine.
FEWEST_TURNS = 4
FEWEST_EVENTS = 600
# The iterations at the start of the window, whose graphs may have been begun asleep.
WAKING_ITERATIONS = 2
# These act on operations that no fault marks out, so they have to see every one.
WAKEFUL: frozenset[Intervention] = frozenset(
    (
        "float64",
        "weigh-zero-terms",
        "count-stops",
        "disturb-sinks",
        "own-memory",
        "copy-function-views",
        "inference-as-no-grad",
        "enable-grad",
    )
)

Install = Callable[[Patches], None]


class Sampler:
    """This one traces everything."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.clock = 0  # counts the statements and operations that were traced
        self.is_asleep = False
        self.is_before_window = False  # whether steps may still go untraced, on the way to a late fault

    def install(self, patches: Patches, awake: Install, asleep: Install) -> None:
        """`awake` and `asleep` make the changes that hold in that state alone."""
        awake(patches)

    def has_traced(self, graph: Graph) -> bool:
        """Whether a backward through it can be observed."""
        return True

    def reach(self, statement: str) -> None:
        """Called by instrumented code, before each statement that is not routine."""

    def note_training(self) -> None:
        """A backward, or a step by an optimizer or by hand."""

    def note_other_thread(self) -> None:
        """One that has begun to train."""

    def stir(self) -> None:
        """Something has happened that has to be traced each time."""


@dataclass
class Stretch:
    """Turns of one loop, one after another, that were all routine. Times are counts of statements and operations."""

    start: int
    last_turn: int
    alive: int  # graph nodes, at the last turn
    turns: int = 0


class Sleep(Sampler):
    """Lets a routine loop run at plain speed, until the program leaves the statements that the loop repeats.

    A loop is routine if its turns leave no graph behind, as in acting, evaluation and data preparation. So is a loop
    that trains, but only before the plan's window. If a backward then needs what was done asleep, the run has
    *overslept*: it ends, and safegrad repeats it awake.
    """

    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.window = plan["window"]
        is_wakeful = not WAKEFUL.isdisjoint(plan["interventions"])
        self.is_allowed = plan["may_sleep"] and not is_wakeful and torch_api.numbers_nodes()
        self.is_before_window = self.window > 0

        # Statements and loops go by the keys that `instrument` gives them.
        self.last_reached: dict[str, int] = {}
        self.last_training = -1
        self.stretches: dict[str, Stretch] = {}
        self.routine: set[str] = set()  # the statements that run untraced; empty while awake

        # Where each sleep began and ended, by the numbers that autograd gives its nodes.
        self.bounds: list[int] = []
        self.patches = Patches()  # those of the present state
        self.hooks = torch_api.OpenHooks()
        self.modes = 0  # how many of the program's own were on when the sleep began

    def install(self, patches: Patches, awake: Install, asleep: Install) -> None:
        self.install_awake = awake
        self.install_asleep = asleep
        patches.replace(builtins, ROUTINE, self.routine)
        patches.replace(builtins, TURN, self.turn)
        self.hooks.install(patches)
        awake(self.patches)
        patches.on_undo(self.patches.undo)

    def reach(self, statement: str) -> None:
        self.clock += 1
        self.last_reached[statement] = self.clock
        if self.is_asleep and self._can_wake():
            self._wake()

    def turn(self, loop: str) -> None:
        if self.is_asleep or not self.is_allowed:
            return
        alive = nodes_alive()
        stretch = self.stretches.get(loop)
        if stretch is None or not self._continues(stretch, loop, alive):
            self.stretches[loop] = Stretch(self.clock, self.clock, alive)
            return

        stretch.turns += 1
        stretch.last_turn = self.clock
        stretch.alive = alive
        is_routine = stretch.turns >= FEWEST_TURNS and self.clock - stretch.start >= FEWEST_EVENTS
        if is_routine and self.can_sleep():
            self._fall_asleep(stretch)

    def _continues(self, stretch: Stretch, loop: str, alive: int) -> bool:
        was_entered_again = self.last_reached.get(loop, 0) > stretch.start
        if was_entered_again:
            return False
        if self.last_training >= stretch.last_turn:
            return self.is_before_window
        return alive <= stretch.alive

    def note_other_thread(self) -> None:
        """Each thread numbers its own nodes, so nothing tells any more which were made asleep."""
        self.is_allowed = False
        if self.recorder.record["slept"]:
            self._end_overslept()

    def _end_overslept(self) -> None:
        self.recorder.record["overslept"] = True
        self.recorder.at_horizon()

    def stir(self) -> None:
        self.stretches.clear()

    def note_training(self) -> None:
        self.last_training = self.clock
        if self.is_before_window and self.recorder.iteration >= self.window:
            self.is_before_window = False
            self.stir()
            # No statement is routine now, so the next one wakes the probe.
            self.routine.clear()

    def has_traced(self, graph: Graph) -> bool:
        """A backward that has to be observed, and cannot be, ends the run."""
        self.note_training()
        if not self.is_asleep and not self._has_untraced_node(graph):
            return True
        if not self.window or self.recorder.iteration >= self.window + WAKING_ITERATIONS:
            self._end_overslept()
        # An unobserved backward may spend any node that there is.
        self.bounds = [0] if self.is_asleep else [0, torch_api.next_node_number()]
        return False

    def _has_untraced_node(self, graph: Graph) -> bool:
        if not self.bounds:
            return False
        numbers = (torch_api.node_number(node) for node in graph.nodes if not is_leaf(node))
        return any(bisect_right(self.bounds, number) % 2 for number in numbers)

    def _is_free(self) -> bool:
        """Modes and hooks belong to a thread, and a backward or a transform puts back those that it found."""
        in_backward = self.recorder.nested_leaves is not None
        return threading.get_ident() == self.thread and not in_backward and not torch_api.in_transform()

    def can_sleep(self) -> bool:
        """Modes and hooks are stacks, so the probe's have to be on top."""
        return self._is_free() and torch_api.top_mode() is self.recorder.listener and self.hooks.count == 1

    def _can_wake(self) -> bool:
        return self._is_free() and torch_api.mode_count() == self.modes and self.hooks.count == 0

    def _fall_asleep(self, stretch: Stretch) -> None:
        self.patches.undo()
        self.install_asleep(self.patches)
        self.is_asleep = True
        self.modes = torch_api.mode_count()
        self.routine.update(key for key, clock in self.last_reached.items() if clock > stretch.start)
        self.bounds.append(torch_api.next_node_number())
        self.recorder.record["slept"] = True

    def _wake(self) -> None:
        self.routine.clear()
        self.is_asleep = False
        self.patches.undo()
        self.install_awake(self.patches)
        number = torch_api.next_node_number()
        if number == self.bounds[-1]:
            self.bounds.pop()
        else:
            self.bounds.append(number)
