"""The replay reference: the operations behind a loss are redone wherever a step has changed their weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...probe import torch_api
from ...probe.log.history import History, Operation, map_tensors, results_of
from ...probe.log.staleness import Staleness
from ...probe.observer import Call
from ...probe.places import Frames, describe
from ...probe.torch_api import Node
from ...probe.tracing.fault_log import FaultLog
from ...probe.vocabulary import MOVED


class Unrepeatable(Exception):
    def __init__(self, frames: Frames) -> None:
        super().__init__(f"the operation at {describe(frames)} cannot be redone")


@dataclass(frozen=True)
class Operand:
    """A tensor as an operation received it."""

    value: torch.Tensor
    node: Node | None
    output: int  # which of the node's results it is


@dataclass(frozen=True)
class Recipe:
    """How to redo an operation. Its tensors are `Operand`s."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    autocast: dict[str, torch.dtype]
    shapes: list[torch.Size]  # of its results; filled in once it has run
    derived: set[int]  # the clocks of its operands that have no graph and yet come from weights, as an `argmin` does


def recipe(call: Call, history: History) -> Recipe:
    args, kwargs = map_tensors(_operand, (call.args, call.kwargs))
    origins = (history.storage(tensor).computed_at for tensor in call.inputs if not tensor.requires_grad)
    return Recipe(call.function, args, kwargs, torch_api.autocast_types(), [], set(filter(None, origins)))


def _operand(tensor: torch.Tensor) -> Operand:
    # Parameters and their views must show the current weights. Everything else must keep its present value.
    base = torch_api.base_of(tensor)
    is_weight = base.is_leaf and base.requires_grad
    return Operand(tensor if is_weight else tensor.clone(), tensor.grad_fn, tensor.output_nr)


def _operands(recorded: Recipe) -> list[Operand]:
    operands: list[Operand] = []
    map_tensors(operands.append, (recorded.args, recorded.kwargs), Operand)
    return operands


def _are_equal(operands: list[torch.Tensor]) -> bool:
    if len(operands) != 2 or any(map(torch_api.is_sparse, operands)):
        return False
    first, second = (torch_api.parts(operand)[0] for operand in operands)
    return (first.dtype, first.device) == (second.dtype, second.device) and torch.equal(first, second)


class Replay:
    def __init__(self, found: Staleness, faults: FaultLog, history: History) -> None:
        self.history = history
        self.found = found
        self.faults = faults
        self.results: dict[Operation, list[torch.Tensor]] = {}

    def roots(self, roots: Any) -> tuple[torch.Tensor, ...]:
        """The roots as they are at the current weights."""
        found = self.found
        outdated = {mark.operation for node, mark in found.marks.items() if found.old[node]}
        for mark in found.marks.values():
            self.history.redone.setdefault(mark.operation.clock, False)
        for operation in outdated:
            self.history.redone[operation.clock] = True

        with torch_api.unobserved(), torch.enable_grad():
            for operation in sorted(outdated, key=lambda operation: operation.clock):
                self._redo(operation)
            operands = (Operand(root, root.grad_fn, root.output_nr) for root in roots)
            current = tuple(map(self._current, operands))
            for root, value in zip(roots, current):
                # A line search or a scheduler goes on to read the loss.
                root.data = value.data
        return current

    def _redo(self, operation: Operation) -> None:
        recorded: Recipe | None = operation.recipe
        if recorded is None:
            raise Unrepeatable(operation.frames)
        if not all(torch_api.has_values(operand.value) for operand in _operands(recorded)):
            # Sharding has freed a gathered weight.
            raise Unrepeatable(operation.frames)
        args = map_tensors(self._current, recorded.args, Operand)
        kwargs = map_tensors(self._current, recorded.kwargs, Operand)
        self._doubt_self_comparison(operation, recorded.args, args)
        if recorded.derived:
            why = "takes a value that came from the old weights and has no graph, which may be meant to be new too"
            self.faults.doubt(f"the operation at {describe(operation.frames)} {why}", MOVED)

        with torch_api.autocasting(recorded.autocast):
            results = results_of(recorded.function(*args, **kwargs), args)
        if [result.shape for result in results] != recorded.shapes:
            raise Unrepeatable(operation.frames)
        self.results[operation] = results

    def _doubt_self_comparison(self, operation: Operation, old_args: Any, new_args: Any) -> None:
        old = [operand.value for operand in old_args if isinstance(operand, Operand)]
        new = [value for value in new_args if isinstance(value, torch.Tensor)]
        if _are_equal(new) and not _are_equal(old):
            why = "would then compare a value with itself, so the old one may be meant as a constant"
            self.faults.doubt(f"the operation at {describe(operation.frames)} {why}", "cut")

    def _current(self, operand: Operand) -> torch.Tensor:
        value = operand.value
        if self.found.old.get(operand.node):
            mark = self.found.marks[operand.node]
            if mark.output is None or mark.operation not in self.results:
                raise Unrepeatable(mark.operation.frames)
            value = self.results[mark.operation][mark.output + operand.output]
        # The operation may write to its operand.
        return value if value.is_leaf and value.requires_grad else value.clone()
