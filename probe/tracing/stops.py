"""Counts the ways by which a loss is cut off from the weights.

A *stop*, such as `detach` or `no_grad`, leaves a tensor, and is how a program says that a target is a constant. An
*exit*, such as `.item()`, leaves torch. Finite differences see through both.
"""

from __future__ import annotations

from collections import Counter
from itertools import combinations

import torch

from .. import places, torch_api
from ..observer import Call, Observer, Trace
from ..torch_facts import DETACHING, REWRAPPING, TO_PYTHON

LEAVING = (*TO_PYTHON, *REWRAPPING)
# The call path, and for `no_grad` the id of the weight that was used under it.
Stop = tuple[places.Frames, int]
NO_WEIGHT = 0
MEETING = -1  # of two values that were computed apart under `no_grad`, as a teacher's and its student's


class Stops(Observer):
    needs = "count-stops"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        # For a tensor, the stops that it was computed through.
        self.behind: torch_api.ByIdentity[set[Stop]] = torch_api.ByIdentity()
        self.in_losses: set[Stop] = set()
        self.exits: set[places.Frames] = set()

    def on_call(self, call: Call) -> None:
        operation = call.operation
        inputs = call.inputs
        has_graph = any(tensor.requires_grad for tensor in inputs)
        is_exit = operation.name in LEAVING and torch.is_grad_enabled()
        if operation.name == "backward" or (is_exit and has_graph):
            self.in_losses |= self._behind(inputs)
        if is_exit and (has_graph or self._behind(inputs)):
            self.exits.add(operation.frames)

    def on_operation(self, call: Call) -> None:
        operation = call.operation
        if call.written and not torch.is_grad_enabled():
            return
        stops = self._behind(call.inputs)
        if self._are_apart(call.inputs):
            stops.add((operation.frames, MEETING))
        for tensor in call.inputs:
            if not tensor.requires_grad:
                continue
            if operation.name in DETACHING:
                stops.add((operation.frames, NO_WEIGHT))
            elif not torch.is_grad_enabled():
                stops.add((operation.frames, id(tensor)))
        if stops:
            for result in call.results:
                self.behind[result] = stops

    def _are_apart(self, tensors: list[torch.Tensor]) -> bool:
        unrecorded = ({stop for stop in self._behind([tensor]) if stop[1] != NO_WEIGHT} for tensor in tensors)
        return any(first.isdisjoint(second) for first, second in combinations(filter(None, unrecorded), 2))

    def _behind(self, tensors: list[torch.Tensor]) -> set[Stop]:
        return set().union(*(self.behind.get(tensor) or () for tensor in tensors))

    def finish(self) -> None:
        record = self.faults.record
        # One forward pass under `no_grad` is one stop, however many weights it uses.
        uses = Counter(weight for _, weight in self.in_losses)
        detaches = uses.pop(NO_WEIGHT, 0)
        if uses[MEETING]:
            uses[MEETING] += 1
        record["stops"] = detaches + max(uses.values(), default=0)
        record["exits"] = Counter(map(places.line_text, self.exits))
