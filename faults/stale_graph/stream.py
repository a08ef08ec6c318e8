"""Tells whether a loop's data can be a stream, along which state would carry over from step to step.

for x in DataLoader(sequences, shuffle=True): ...   # no: the order is random
x = text[torch.randint(len(text), (8,))]            # nor here
for epoch in range(200): x = conv(x, edges)         # no: each step has the same data
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from ...probe.log.history import History, Storage, extent, tensors_in
from ...probe.observer import Call

INDEXING = ("__getitem__", "__index__", "index_select")
MOST_DRAWS = 8
MOST_INPUTS = 4096  # of one step


class Stream:
    def __init__(self, history: History) -> None:
        self.history = history
        self.is_shuffled = False
        self.draws: deque[Storage] = deque(maxlen=MOST_DRAWS)  # the latest random integers
        # The values without a graph that have entered one: since the last backward, and before it.
        self.inputs: set[tuple[Storage, tuple[int, int], int]] = set()
        self.earlier_inputs: set[tuple[Storage, tuple[int, int], int]] = set()
        self.steps = 0
        self.steps_with_new_data = 0

    def note(self, call: Call) -> None:
        name = call.operation.name
        if call.is_tracked:
            self._note_inputs(call)
        elif name == "randperm":
            self.is_shuffled = True
        elif name == "randint":
            self.draws += map(self.history.storage, call.results)
        elif name in INDEXING and self.draws:
            indices = call.inputs if name == "__index__" else [*call.inputs[1:], *_starts_of_slices(call.args[1:])]
            self.is_shuffled |= any(self.history.storage(index) in self.draws for index in indices)

    def _note_inputs(self, call: Call) -> None:
        for tensor in call.inputs if len(self.inputs) < MOST_INPUTS else ():
            if not tensor.requires_grad:
                storage = self.history.storage(tensor)
                self.inputs.add((storage, extent(tensor), len(storage.writes)))

    def note_backward(self) -> None:
        self.steps += 1
        # The first two steps differ anyway, since only the first starts from a value without a graph.
        self.steps_with_new_data += self.steps > 2 and not self.inputs <= self.earlier_inputs
        self.earlier_inputs, self.inputs = self.inputs, set()

    @property
    def doubt(self) -> str | None:
        if self.is_shuffled:
            return "the batches are drawn at random"
        return "each step has the same data" if self.steps > 2 and not self.steps_with_new_data else None


def _starts_of_slices(args: Any) -> list[torch.Tensor]:
    indices = [index for arg in args for index in (arg if type(arg) is tuple else (arg,))]
    return tensors_in([index.start for index in indices if type(index) is slice])
