"""Follows each backward's gradients until a step consumes them or the program discards them.

An objection to a reading counts only if the gradient in question is consumed, which is known later than the backward.
Sets of leaves are bit masks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from .. import places, torch_api
from ..protocol import Reach, Step
from .fault_log import FaultLog
from .history import Mark, Operation

MOST_PENDING = 256


@dataclass(eq=False)
class Contribution:
    """The gradients of one backward."""

    backward: Operation
    leaves: int
    faulty: bool = False
    # Leaves, and what to call with the name of the first of them that is consumed.
    objections: list[tuple[int, Callable[[str], None]]] = field(default_factory=list)
    loss: Mark | None = None  # if it started from one scalar
    repeats: list[Contribution] = field(default_factory=list)  # earlier ones whose loss is a part of this one's
    is_inspected: bool = False  # whether the program read the gradient that it left on an input
    consumed: int = 0
    idle_step: Operation | None = None  # a step that followed it, and had no gradient to take
    first_step: Operation | None = None


class Ledger:
    def __init__(self, faults: FaultLog, name: Callable[[torch.Tensor], str]) -> None:
        self.faults, self.name = faults, name
        self.leaves: list[torch.Tensor] = []
        self.indices: dict[int, int] = {}
        self.by_address: dict[int, torch.Tensor] = {}
        self.pending: dict[int, list[Contribution]] = {}
        self.contributions: list[Contribution] = []
        self.returned: set[int] = set()  # leaves whose gradients `autograd.grad` has returned since their last step
        self.last_steps: dict[int, Operation] = {}
        self.behind_faults = 0  # leaves that a new fault has reached, and that no optimizer has stepped since

    def bit(self, leaf: torch.Tensor) -> int:
        if id(leaf) not in self.indices:
            self.indices[id(leaf)] = len(self.leaves)
            self.leaves.append(leaf)
            self.by_address[torch_api.address(leaf)] = leaf
        return 1 << self.indices[id(leaf)]

    def has_had_gradient(self, leaf: torch.Tensor) -> bool:
        return id(leaf) in self.indices

    def is_trained(self, leaf: torch.Tensor) -> bool:
        return self.indices.get(id(leaf)) in self.last_steps

    def trained(self) -> set[int]:
        return {id(self.leaves[index]) for index in self.last_steps}

    def was_returned(self, leaf: torch.Tensor) -> bool:
        return self.indices.get(id(leaf)) in self.returned

    def steps(self) -> list[tuple[Operation, int]]:
        """Each step that is the last for some leaves, with those leaves. The earliest comes first."""
        masks: dict[Operation, int] = {}
        for index, step in self.last_steps.items():
            masks[step] = masks.get(step, 0) | 1 << index
        return sorted(masks.items(), key=lambda item: item[0].clock)

    def add(self, contribution: Contribution) -> None:
        self.contributions.append(contribution)
        for index in _indices(contribution.leaves):
            pending = self.pending.setdefault(index, [])
            pending.append(contribution)
            # A leaf that nothing steps or clears, such as a teacher's, would collect every backward of a long run.
            del pending[:-MOST_PENDING]

    def hand_over(self, contribution: Contribution) -> None:
        """What the program does with the results of `autograd.grad` is not followed, so they count as consumed."""
        self.consume(contribution, contribution.leaves)
        self.returned.update(_indices(contribution.leaves))

    def waiting(self) -> set[Contribution]:
        return {contribution for contributions in self.pending.values() for contribution in contributions}

    def discard(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in leaves:
            self.pending.pop(self.indices.get(id(leaf), -1), None)

    def discard_gradient(self, grad: torch.Tensor) -> None:
        self.discard([self.leaves[index] for index in self.pending if self.leaves[index].grad is grad])

    def note_inspection(self, leaf: torch.Tensor) -> None:
        if not isinstance(leaf, torch.nn.Parameter):
            for contribution in self.pending.get(self.indices.get(id(leaf), -1), [])[-1:]:
                contribution.is_inspected = True

    def awaiting_update(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The leaf with gradients in hand that shares this tensor's storage: a write to it is a step by hand."""
        leaf = self.by_address.get(torch_api.address(tensor))
        index = self.indices.get(id(leaf))
        return leaf if index in self.pending or index in self.returned else None

    def note_reach(self, parameters: list[torch.Tensor], step: Step) -> None:
        bits = [self.bit(parameter) if parameter.grad is not None else 0 for parameter in parameters]
        reached = [index for index, bit in enumerate(bits) if bit & self.behind_faults]
        if reached:
            self.faults.record["reaches"].append(
                Reach(optimizer=step["optimizer"], step=step["step"], parameters=reached)
            )
            self.behind_faults &= ~sum(set(bits))

    def name_of_first(self, leaves: int) -> str:
        return self.name(self.leaves[next(_indices(leaves))])

    def step(self, leaves: list[torch.Tensor], step: Operation, by_optimizer: bool) -> None:
        if by_optimizer and self.contributions and all(leaf.grad is None for leaf in leaves):
            self.contributions[-1].idle_step = step
        for leaf in leaves:
            index = self.bit(leaf).bit_length() - 1
            contributions = self.pending.pop(index, [])
            if (contributions or leaf.grad is not None) if by_optimizer else (contributions or index in self.returned):
                self.last_steps[index] = step
            self.returned.discard(index)
            self._check_for_repeat(contributions)
            for contribution in contributions:
                contribution.first_step = contribution.first_step or step
                self.consume(contribution, 1 << index)
            if by_optimizer:
                self._check_for_leak(leaf, contributions, step)
                self._check_for_inspection(contributions)

    def consume(self, contribution: Contribution, leaves: int) -> None:
        contribution.consumed |= leaves
        for entry in [entry for entry in contribution.objections if entry[0] & leaves]:
            contribution.objections.remove(entry)
            doubted, raise_objection = entry
            raise_objection(self.name_of_first(doubted & leaves))

    def _check_for_leak(self, leaf: torch.Tensor, contributions: list[Contribution], step: Operation) -> None:
        foreign = [contribution.backward for contribution in contributions if contribution.first_step is not step]
        if foreign and len(foreign) < len(contributions) and any(contribution.faulty for contribution in contributions):
            source = places.describe(foreign[0].frames)
            reason = f"the backward at {source} belongs to another optimizer, yet its gradient leaks into "
            self.faults.misaccount(f"{reason}`{self.name(leaf)}`", "restrict", foreign[0].frames)

    def _check_for_inspection(self, contributions: list[Contribution]) -> None:
        inspected = [contribution.backward for contribution in contributions if contribution.is_inspected]
        if (
            inspected
            and len(inspected) < len(contributions)
            and any(contribution.faulty for contribution in contributions)
        ):
            source = places.describe(inspected[0].frames)
            reason = f"the backward at {source} may be meant only for its input's gradient, yet it trains the weights"
            self.faults.doubt(reason, "restrict")

    def _check_for_repeat(self, contributions: list[Contribution]) -> None:
        for contribution in contributions:
            for earlier in (earlier.backward for earlier in contribution.repeats if earlier in contributions):
                first, second = places.describe(earlier.frames), places.describe(contribution.backward.frames)
                reason = f"the loss of the backward at {first} would be counted again by that at {second}"
                self.faults.misaccount(reason, "once", earlier.frames)

    def finish(self, stopped: bool) -> None:
        """Gradients that no step consumed are what the program was after, unless it was stopped before the step."""
        used = {contribution.backward.frames for contribution in self.contributions if contribution.first_step}
        unused = {contribution.backward.frames for contribution in self.contributions} - used
        self.faults.record["unused"] = sorted(set(map(places.key, unused)) - set(map(places.key, used)))
        for contribution in self.contributions:
            if contribution.faulty and contribution.idle_step and not contribution.consumed:
                step, backward = (
                    places.describe(each.frames) for each in (contribution.idle_step, contribution.backward)
                )
                self.faults.misaccount(
                    f"the step at {step} gets no gradient, so the backward at {backward} may have the wrong loss"
                )
            if not contribution.consumed and not (stopped and self.last_steps):
                self.consume(contribution, contribution.leaves)


def _indices(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
