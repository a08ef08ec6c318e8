"""Tells whether a loop's data can be a stream, along which state would carry over from step to step.

for x in DataLoader(sequences, shuffle=True): ...   # no: the order is random
x = text[rng.integers(len(text), size=8)]           # nor here, whoever draws the numbers
for epoch in range(200): x = conv(x, edges)         # no: each step has the same data
"""

from __future__ import annotations

import random
import re
from collections.abc import Hashable
from typing import Any

import torch

from ...probe import torch_api
from ...probe.log.history import History, Storage, extent
from ...probe.observer import Call
from ...probe.patches import Patches
from ...probe.places import Frames

MOST_INPUTS = 4096  # of one step
# Any other argument, such as a list or an array, may bring new data.
PLAIN = (int, float, bool, str, slice, type(None), type(...), torch.dtype, torch.device)
SHAPES = (tuple, list, torch.Size)
DRAWING = re.compile("rand|normal_?$|bernoulli|multinomial|dropout|uniform|exponential|poisson|gumbel|empty")


class Stream:
    def __init__(self, history: History) -> None:
        self.history = history
        self.is_shuffled = False
        # By the place that takes parts of the data, and that data: where its first and its latest part began.
        self.positions: dict[tuple[Frames, Storage], tuple[int, int]] = {}
        # The values without a graph that have entered one: since the last backward, and before it.
        self.inputs: set[Hashable] = set()
        self.earlier_inputs: set[Hashable] = set()
        # What this step has computed from data alone, such as a graph's degrees. It is as new as that data is.
        self.derivations: dict[Storage, int] = {}
        self.steps = 0
        self.has_new_data = False

    def install(self, patches: Patches) -> None:
        """No operation shows the order in which a list of tensors is read."""
        patches.wrap(random, "shuffle", self._shuffle)

    def _shuffle(self, shuffle: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.is_shuffled = True
        return shuffle(*args, **kwargs)

    def note(self, call: Call) -> None:
        if call.is_tracked:
            self._note_inputs(call)
            return
        self._note_derivation(call)
        if call.operation.name == "randperm":
            self.is_shuffled = True
        elif call.operation.name in ("__getitem__", "index_select") and not self.is_shuffled:
            self._note_order(call)

    def _note_order(self, call: Call) -> None:
        """A stream is read onwards, or from its start again."""
        if not call.operation.is_view:
            self.is_shuffled = any(map(_is_unsorted, _indices(call.args[1:])))
            return
        key = (call.operation.frames, self.history.storage(call.inputs[0]))
        position, _ = extent(call.results[0])
        first, latest = self.positions.get(key, (position, position))
        self.positions[key] = first, position
        self.is_shuffled = position < latest and position != first

    def _note_inputs(self, call: Call) -> None:
        for tensor in call.inputs if len(self.inputs) < MOST_INPUTS else ():
            if not tensor.requires_grad:
                self.inputs.add(self._identity(tensor))

    def _identity(self, tensor: Any) -> Hashable:
        storage = self.history.storage(tensor)
        return self.derivations.get(storage) or (storage, len(storage.writes)), extent(tensor)

    def _note_derivation(self, call: Call) -> None:
        operation = call.operation
        if operation.is_view or len(self.derivations) > MOST_INPUTS:
            return
        others = [each for each in (*call.args, *call.kwargs.values()) if not isinstance(each, torch.Tensor)]
        is_plain = all(
            type(each) in PLAIN or (type(each) in SHAPES and set(map(type, each)) <= {int}) for each in others
        )
        recipe = hash((id(operation.frames), repr(others) if is_plain else None, *map(self._identity, call.inputs)))
        is_repeatable = is_plain and not DRAWING.search(operation.name)
        for result in call.written or call.results:
            self.derivations[self.history.storage(result)] = recipe if is_repeatable else operation.clock

    def begin(self) -> None:
        """At the first backward that meets state, which is its second step. An earlier phase had data of its own."""
        self.steps = 1
        self.has_new_data = False

    def note_backward(self) -> None:
        self.steps += 1
        # The first two steps differ anyway, since only the first starts from a value without a graph.
        self.has_new_data |= self.steps > 2 and not self.inputs <= self.earlier_inputs
        self.earlier_inputs, self.inputs = self.inputs, set()
        self.derivations.clear()

    @property
    def doubt(self) -> str | None:
        if self.is_shuffled:
            return "the batches are drawn at random"
        return "each step has the same data" if self.steps > 2 and not self.has_new_data else None


def _indices(args: Any) -> list[Any]:
    return [index for arg in args for index in (arg if type(arg) is tuple else (arg,))]


def _is_unsorted(index: Any) -> bool:
    """Of an index that lists positions: a tensor, an array or a list. A row of positions counts as its first."""
    if torch_api.in_transform():
        return False
    with torch_api.aside():
        positions = index.tolist() if hasattr(index, "tolist") else index
    if type(positions) is not list:
        return False
    starts = [each[0] if type(each) is list and each else each for each in positions]
    return all(type(start) is int for start in starts) and starts != sorted(starts)
