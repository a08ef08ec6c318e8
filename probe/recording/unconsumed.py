"""Follows each backward until a step consumes its gradients. A step records them, so the backward then need not."""

from __future__ import annotations

import torch

from ..protocol import Backward
from .sketch import Sketches

MOST_WAITING = 1024

# A leaf's name, the leaf, and its gradient.
Leaf = tuple[str, torch.Tensor, "torch.Tensor | None"]


class Unconsumed:
    def __init__(self, sketches: Sketches) -> None:
        self.sketches = sketches
        self.waiting: list[tuple[Backward, set[int]]] = []  # each with the ids of its leaves
        self.unsketched: list[Leaf] = []  # of the last one

    def add(self, backward: Backward, leaves: list[Leaf]) -> None:
        """Its leaves are not sketched yet, for a step nearly always comes first."""
        self.waiting.append((backward, {id(leaf) for _, leaf, _ in leaves}))
        self.unsketched = leaves

    def sketch_last(self) -> None:
        """Called before anything but a step would change the gradients."""
        if self.unsketched:
            last, _ = self.waiting[-1]
            last["leaves"] = [self.sketches.describe(*leaf) for leaf in self.unsketched]
            self.unsketched = []

    def consume(self, parameters: list[torch.Tensor]) -> None:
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
