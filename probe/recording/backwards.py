"""Records each backward, with the gradients that it leaves or returns.

A step records the gradients that it consumes, so those of a backward are sketched only if no step comes first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..protocol import Backward, Record, Tensor
from .sketch import Sketches

MOST_WAITING = 1024

# A leaf, and its gradient.
Gradient = tuple[torch.Tensor, Any]


class BackwardLog:
    def __init__(self, record: Record, sketches: Sketches, name: Callable[[torch.Tensor], str]) -> None:
        self.record = record
        self.sketches = sketches
        self.name = name
        self.waiting: list[tuple[Backward, set[int]]] = []  # for a step, each with the ids of its leaves
        self.unsketched: list[tuple[str, torch.Tensor, Any]] = []  # the last one's leaves, with names and gradients
        self.left_by_hand: dict[int, Tensor] = {}  # the leaves of the last backward that no optimizer was to consume

    def continues(self, leaves: list[torch.Tensor]) -> bool:
        """Whether the leaves that the last backward reached too have been left alone since, with their gradients."""
        shared = [leaf for leaf in leaves if id(leaf) in self.left_by_hand]
        now = [self.sketches.describe("", leaf, leaf.grad) for leaf in shared]
        self.sketches.settle()
        for leaf, described in zip(shared, now):
            earlier = self.left_by_hand[id(leaf)]
            if leaf.grad is None or (described["grad"], described["value"]) != (earlier["grad"], earlier["value"]):
                return False
        return bool(shared)

    def sketch_unconsumed(self) -> None:
        """Called before anything but a step would change the gradients."""
        if self.unsketched:
            last, _ = self.waiting[-1]
            last["leaves"] = [self.sketches.describe(*leaf) for leaf in self.unsketched]
            self.unsketched = []

    def note_step(self, parameters: list[torch.Tensor]) -> None:
        if not self.waiting:
            return
        stepped = set(map(id, parameters))
        for backward, leaves in self.waiting:
            if leaves & stepped:
                backward["consumed"] = True
                backward["leaves"] = []
        last, _ = self.waiting[-1]
        if last["consumed"]:
            self.unsketched = []
        # One that has waited this long is not an optimizer's, and a long run must not look at it at every step.
        waiting = [(backward, leaves) for backward, leaves in self.waiting if not backward["consumed"]]
        self.waiting = waiting[-MOST_WAITING:]

    def pass_over(self) -> None:
        self.record["is_sampled"] = True
        self.left_by_hand = {}

    def add_returning(self, event: Backward, gradients: list[Gradient]) -> None:
        """For `autograd.grad`."""
        self.record["backwards"].append(event)
        event["leaves"] = [self.sketches.describe("a result of autograd.grad", leaf, grad) for leaf, grad in gradients]

    def add_accumulating(
        self, event: Backward, gradients: list[Gradient], expects_step: bool, is_by_hand: bool
    ) -> None:
        self.record["backwards"].append(event)
        self.waiting.append((event, {id(leaf) for leaf, _ in gradients}))
        self.unsketched = [(self.name(leaf), leaf, grad) for leaf, grad in gradients]
        if not expects_step:
            self.sketch_unconsumed()
        identities = (id(leaf) for leaf, _ in gradients)
        self.left_by_hand = dict(zip(identities, event["leaves"])) if is_by_hand else {}
