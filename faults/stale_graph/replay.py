"""The replay reference: the operations behind a loss are redone wherever a step has changed their weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...probe import torch_api
from ...probe.places import Frames, describe
from ...probe.torch_api import Node
from ...probe.tracing.fault_log import FaultLog
from ...probe.tracing.history import Operation, map_tensors, results_of
from .staleness import Staleness


class Unrepeatable(Exception):
    def __init__(self, frames: Frames) -> None:
        super().__init__(f"the operation at {describe(frames)} cannot be redone")


@dataclass(frozen=True)
class Operand:
    """A tensor as an operation received it."""

    value: torch.Tensor
    node: Node | None
    output: int


@dataclass(frozen=True)
class Recipe:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    shapes: list[torch.Size]  # of its results; filled in once it has run


def recipe(function: Callable[..., Any], args: Any, kwargs: Any) -> Recipe:
    return Recipe(function, map_tensors(_operand, args), map_tensors(_operand, kwargs), [])


def _operand(tensor: torch.Tensor) -> Operand:
    # Parameters and their views must show the current weights. Everything else must keep its present value.
    base = torch_api.base_of(tensor)
    is_weight = base.is_leaf and base.requires_grad
    return Operand(tensor if is_weight else tensor.clone(), tensor.grad_fn, tensor.output_nr)


def _are_equal(operands: list[torch.Tensor]) -> bool:
    return len(operands) == 2 and operands[0].dtype == operands[1].dtype and torch.equal(*operands)


class Replay:
    def __init__(self, found: Staleness, faults: FaultLog) -> None:
        self.found, self.faults = found, faults
        self.results: dict[Operation, list[torch.Tensor]] = {}

    def roots(self, roots: Any) -> tuple[torch.Tensor, ...]:
        marks = [mark for node, mark in self.found.marks.items() if self.found.old[node]]
        with torch_api.unobserved(), torch.enable_grad():
            for operation in sorted({mark.operation for mark in marks}, key=lambda operation: operation.clock):
                self._redo(operation)
            current = tuple(self._current(Operand(root, root.grad_fn, root.output_nr)) for root in roots)
            for root, value in zip(roots, current):
                # A line search or a scheduler goes on to read the loss.
                root.data = value.data
        return current

    def _redo(self, operation: Operation) -> None:
        steps: Recipe | None = operation.recipe
        if steps is None:
            raise Unrepeatable(operation.frames)
        args, kwargs = (map_tensors(self._current, part, Operand) for part in (steps.args, steps.kwargs))
        before = [operand.value for operand in steps.args if isinstance(operand, Operand)]
        if _are_equal([value for value in args if isinstance(value, torch.Tensor)]) and not _are_equal(before):
            why = "would then compare a value with itself, so the old one may be meant as a constant"
            self.faults.doubt(f"the operation at {describe(operation.frames)} {why}", "cut")
        results = results_of(steps.function(*args, **kwargs), args)
        if [result.shape for result in results] != steps.shapes:
            raise Unrepeatable(operation.frames)
        self.results[operation] = results

    def _current(self, operand: Operand) -> torch.Tensor:
        value = operand.value
        if self.found.old.get(operand.node):
            mark = self.found.marks[operand.node]
            if mark.output is None or mark.operation not in self.results:
                raise Unrepeatable(mark.operation.frames)
            value = self.results[mark.operation][mark.output + operand.output]
        # The operation may write to its operand.
        return value if value.is_leaf and value.requires_grad else value.clone()
