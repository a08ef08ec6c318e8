"""Follows each backward's gradients until a step consumes them or the program discards them.

A doubt to a reading counts only if the gradient in question is consumed, which is known later than the backward.
Sets of leaves are bit masks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import torch

from .. import places, torch_api
from ..protocol import Reach, Step
from ..recording.state import gradient_of
from ..tracing.fault_log import FaultLog
from .events import Backward, Clear, Event, Read, Write
from .graph import Graph, is_leaf, leaf_of
from .history import Mark, Operation

MOST_PENDING = 256  # contributions to one leaf
UNKNOWN = -1


@dataclass(eq=False)
class Contribution:
    """The gradients of one backward."""

    backward: Operation
    leaves: int
    faulty: bool = False  # whether it met a spent or a stale graph
    # Leaves, and what to call with the name of the first of them that is consumed.
    doubts: list[tuple[int, Callable[[str], None]]] = field(default_factory=list)
    loss: Mark | None = None  # if it started from one scalar
    repeats: list[Contribution] = field(default_factory=list)  # earlier ones whose loss is a part of this one's
    joins_models: bool = False  # whether the stale graphs that it reached include two without a common weight
    is_inspected: bool = False  # whether the program read the gradient that it left on an input
    consumed: int = 0  # those of its leaves
    idle_step: Operation | None = None  # a step that followed it, and had no gradient to take
    first_step: Operation | None = None  # the one that it is taken to be meant for
    optimizer: int | None = None  # of that step
    is_first_pass: bool = False  # whether no earlier backward ran any of its graph
    outdated_by: frozenset[Operation] = frozenset()  # the steps that came between its forward and it


# Gets a leaf, the contributions to it that a step consumes, that step, and the leaf's step before it.
StepListener = Callable[[torch.Tensor, "list[Contribution]", Operation, "Operation | None"], None]


class Ledger:
    def __init__(self, faults: FaultLog, name: Callable[[torch.Tensor], str]) -> None:
        self.faults = faults
        self.name = name
        self.hold = faults.recorder.hold
        self.leaves: list[torch_api.Reference] = []  # a leaf goes by its index in this list
        self.indices: dict[int, int] = {}  # by id
        self.by_address: dict[int, int] = {}

        self.running = Contribution(Operation("unseen", ()), 0)  # that of the backward under way, or of the last
        self.filled = 0  # the leaves that a backward has reached since their last `zero_grad`
        self.pending: dict[int, list[Contribution]] = {}  # what each leaf's `.grad` holds that no step has had
        self.contributions: list[Contribution] = []
        self.returned: set[int] = set()  # leaves whose gradients `autograd.grad` has returned since their last step
        self.last_steps: dict[int, Operation] = {}
        self.inspected: set[int] = set()  # the ids of the leaves whose `.grad` the program has read
        self.behind_faults = 0  # leaves that a new fault has reached, and that no optimizer has stepped since
        self.step_listeners: list[StepListener] = []

    def bit(self, leaf: torch.Tensor) -> int:
        """The mask of this leaf alone. A new leaf is entered."""
        if not self.has_had_gradient(leaf):
            self.indices[id(leaf)] = self.by_address[torch_api.address(leaf)] = len(self.leaves)
            self.leaves.append(self.hold(leaf))
        return 1 << self.indices[id(leaf)]

    def mask(self, leaves: Iterable[torch.Tensor]) -> int:
        """Of those that are entered."""
        mask = 0
        for index in map(self._index, leaves):
            if index != UNKNOWN:
                mask |= 1 << index
        return mask

    def _index(self, leaf: torch.Tensor) -> int:
        """UNKNOWN for one that is not entered. In real training, its id may have been another's."""
        index = self.indices.get(id(leaf))
        return index if index is not None and self.leaves[index]() is leaf else UNKNOWN

    def has_had_gradient(self, leaf: torch.Tensor) -> bool:
        return self._index(leaf) != UNKNOWN

    def is_trained(self, leaf: torch.Tensor) -> bool:
        return self._index(leaf) in self.last_steps

    def has_optimizer(self, leaves: int) -> bool:
        """Whether any of them has one."""
        return any(id(self.leaves[index]()) in self.faults.recorder.owners for index in indices_in(leaves))

    def trained(self) -> set[int]:
        return {id(self.leaves[index]()) for index in self.last_steps}

    def was_returned(self, leaf: torch.Tensor) -> bool:
        return self._index(leaf) in self.returned

    def steps(self) -> list[tuple[Operation, int]]:
        """Each step that is the last for some leaves, with those leaves. The earliest comes first."""
        masks: dict[Operation, int] = {}
        for index, step in self.last_steps.items():
            masks[step] = masks.get(step, 0) | 1 << index
        return sorted(masks.items(), key=lambda item: item[0].clock)

    def begin(self, backward: Operation, graph: Graph) -> None:
        """Observers add what they know to `running`. It is booked when the log gets the backward's event."""
        leaves = 0
        for node in filter(is_leaf, graph.nodes):
            leaves |= self.bit(leaf_of(node))
        self.running = Contribution(backward, leaves)

    def _add(self, contribution: Contribution) -> None:
        self.contributions.append(contribution)
        for index in indices_in(contribution.leaves):
            pending = self.pending.setdefault(index, [])
            pending.append(contribution)
            # A leaf that nothing steps or clears, such as a teacher's, would collect every backward of a long run.
            del pending[:-MOST_PENDING]

    def hand_over(self) -> None:
        """What the program does with the results of `autograd.grad` is not followed, so they count as consumed."""
        self.consume(self.running, self.running.leaves)
        self.returned.update(indices_in(self.running.leaves))

    def waiting(self) -> set[Contribution]:
        return set(chain.from_iterable(self.pending.values()))

    def has_discarded(self, contribution: Contribution, leaves: int) -> bool:
        """Whether a step has consumed some of its gradients, and none can now consume those for these leaves."""
        is_waiting = any(contribution in self.pending.get(index, ()) for index in indices_in(leaves))
        return bool(contribution.consumed) and not contribution.consumed & leaves and not is_waiting

    def follow(self, event: Event) -> None:
        """Keeps up with the log. A gradient that a hook or a wrapper has replaced unseen is taken to be passed on."""
        if isinstance(event, Backward):
            self.filled |= event.weights
            self._add(self.running)
        elif isinstance(event, Clear):
            self.filled &= ~event.weights
            self._drop(event.weights)
        elif isinstance(event, Write) and event.effect != "changes" and not event.is_inferred:
            self._drop(event.weights)
        elif isinstance(event, Read):
            for index in indices_in(event.weights):
                self._note_inspection(index)

    def _drop(self, leaves: int) -> None:
        for index in indices_in(leaves):
            self.pending.pop(index, None)

    def _note_inspection(self, index: int) -> None:
        """Only the reading of an input's `.grad` says what the last backward was for."""
        leaf = self.leaves[index]()
        self.inspected.add(id(leaf))
        if index in self.pending and not isinstance(leaf, torch.nn.Parameter):
            self.pending[index][-1].is_inspected = True

    def awaiting_update(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The leaf with gradients in hand that shares this tensor's storage: a write to it is a step by hand."""
        index = self.by_address.get(torch_api.address(tensor), UNKNOWN)
        return self.leaves[index]() if index in self.pending or index in self.returned else None

    def note_reach(self, parameters: list[torch.Tensor], step: Step) -> None:
        """Records which of a step's parameters lie behind a new fault."""
        with_gradient = 0
        reached = []
        for position, parameter in enumerate(parameters):
            if gradient_of(parameter) is None:
                continue
            bit = self.bit(parameter)
            with_gradient |= bit
            if bit & self.behind_faults:
                reached.append(position)
        if reached:
            reach = Reach(optimizer=step["optimizer"], step=step["step"], parameters=reached)
            self.faults.record["reaches"].append(reach)
            self.behind_faults &= ~with_gradient

    def name_of_first(self, leaves: int) -> str:
        leaf = self.leaves[next(indices_in(leaves))]()
        return "a tensor that is gone" if leaf is None else self.name(leaf)

    def step(self, leaves: list[torch.Tensor], step: Operation, by_optimizer: bool) -> None:
        if by_optimizer and self.contributions and all(gradient_of(leaf) is None for leaf in leaves):
            self.contributions[-1].idle_step = step
        for leaf in leaves:
            self._step_leaf(leaf, step, by_optimizer)

    def _step_leaf(self, leaf: torch.Tensor, step: Operation, by_optimizer: bool) -> None:
        index = self.bit(leaf).bit_length() - 1
        contributions = self.pending.pop(index, [])
        last_step = self.last_steps.get(index)
        if contributions or self._has_other_gradient(index, by_optimizer):
            self.last_steps[index] = step
        is_a_gradient_step = by_optimizer or self._may_be_stepped_by_hand(leaf)
        self.returned.discard(index)
        if not is_a_gradient_step:
            return

        for contribution in contributions:
            if contribution.first_step is None:
                contribution.first_step = step
                contribution.optimizer = self.faults.recorder.owners.get(id(leaf))
            self.consume(contribution, 1 << index)
        for listener in self.step_listeners:
            listener(leaf, contributions, step, last_step)

    def _may_be_stepped_by_hand(self, leaf: torch.Tensor) -> bool:
        """`teacher.lerp_(student, 0.01)` outdates the teacher's graphs as a step does, and uses no gradient."""
        return id(leaf) in self.inspected or id(leaf) in self.faults.recorder.owners or self.was_returned(leaf)

    def _has_other_gradient(self, index: int, by_optimizer: bool) -> bool:
        """Whether a step has a gradient for a leaf to which no backward is pending."""
        if by_optimizer:
            return gradient_of(self.leaves[index]()) is not None
        return index in self.returned

    def consume(self, contribution: Contribution, leaves: int) -> None:
        contribution.consumed |= leaves
        for doubt in list(contribution.doubts):
            doubted, raise_doubt = doubt
            if doubted & leaves:
                contribution.doubts.remove(doubt)
                raise_doubt(self.name_of_first(doubted & leaves))

    def finish(self, stopped: bool) -> None:
        """Gradients that no step consumed are what the program was after, unless it was stopped before the step."""
        self.faults.record["unused"] = self._unused_backwards()
        step_may_follow = stopped and bool(self.last_steps)
        for contribution in self.contributions:
            if not contribution.consumed and not step_may_follow:
                self.consume(contribution, contribution.leaves)

    def _unused_backwards(self) -> list[str]:
        """Two call paths can have one key, which is then used if either is."""
        used = {each.backward.frames for each in self.contributions if each.first_step}
        unused = {each.backward.frames for each in self.contributions} - used
        return sorted(set(map(places.key, unused)) - set(map(places.key, used)))


def indices_in(mask: int) -> Iterator[int]:
    """The positions of the bits that are set, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
