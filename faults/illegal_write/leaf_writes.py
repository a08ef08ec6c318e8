"""Chooses the reading of a write to a leaf that requires grad, and notes what speaks against it."""

from __future__ import annotations

from collections.abc import Collection

import torch

from ...probe import places, torch_api
from ...probe.log.graph import Graph
from ...probe.log.history import Operation
from ...probe.log.ledger import Ledger
from ...probe.tracing.fault_log import FaultLog
from ...probe.tracing.slots import names_in_this_statement

# These keep weights within bounds, which is an update wherever it stands in the loop.
PROJECTIONS = ("clamp_", "clamp_min_", "clamp_max_", "clip_")


class LeafWrites:
    def __init__(self, faults: FaultLog, ledger: Ledger) -> None:
        self.faults = faults
        self.ledger = ledger
        # Leaves that were written before their first gradient or in a forward, by the place and the leaf's id.
        self.initialised: dict[tuple[places.Frames, int], tuple[torch.Tensor, Operation]] = {}
        # Weights that were written from another model's, as a target network's are.
        self.copied: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor, Operation]] = {}
        # Weights that were written right after `autograd.grad`.
        self.descended: dict[int, Operation] = {}

    def reading(self, leaf: torch.Tensor, others: list[torch.Tensor], write: Operation) -> str:
        """Whether the write is an "update" outside autograd, or computes on a "copy" or a "scratch" tensor."""
        sources = _leaves_behind(others, leaf)
        is_parameter = isinstance(leaf, torch.nn.Parameter)
        in_forward = torch_api.module_depth() > 0
        if is_parameter and _is_from_a_twin(leaf, sources) and not in_forward:
            self.copied[id(leaf), id(sources[0])] = (leaf, sources[0], write)
            return "update"

        self._doubt_two_names(leaf, write)
        if self.ledger.was_returned(leaf):
            self.descended[id(leaf)] = write
        if self.ledger.has_had_gradient(leaf) and not in_forward:
            self._doubt_update(leaf, write, carries_gradient=bool(sources))
            return "update"
        # A copy that is overwritten whole would leave the parameter unused.
        if sources and is_parameter and write.name == "copy_":
            self._doubt(write, "sets a parameter from a value that has a graph, which `no_grad` would lose")
            return "update"
        if sources:
            return "copy" if is_parameter else "scratch"
        if in_forward and not is_parameter:
            return "copy"

        if in_forward:
            self._doubt(write, "changes a parameter in a forward: it may be an update or part of the loss")
        self.initialised[write.frames[:1], id(leaf)] = (leaf, write)
        return "update"

    def _doubt_two_names(self, leaf: torch.Tensor, write: Operation) -> None:
        names = names_in_this_statement(leaf)
        if len(names) > 1:
            same = f"`{names[0]}` and `{names[1]}` are one tensor"
            self.faults.doubt(f"in {_described(write)}, {same}, so a copy may be missing", "copy")

    def _doubt_update(self, leaf: torch.Tensor, write: Operation, carries_gradient: bool) -> None:
        ran_before_first_gradient = (write.frames[:1], id(leaf)) in self.initialised
        if carries_gradient:
            self._doubt(write, "updates a leaf with a value that has a graph, which `no_grad` would lose")
        elif ran_before_first_gradient and write.name not in PROJECTIONS:
            self._doubt(write, "comes before each forward: it may be an update or part of the loss")

    def _doubt(self, write: Operation, reason: str) -> None:
        self.faults.doubt(f"{_described(write)} {reason}", "copy")

    def finish(self, owned: Collection[int]) -> None:
        """`owned` has the ids of the parameters that optimizers hold."""
        is_trained = self.ledger.is_trained

        def is_constant(weight: torch.Tensor) -> bool:
            return id(weight) not in owned and not is_trained(weight)

        for leaf, source, write in self.copied.values():
            follows_the_source = is_trained(source) and is_constant(leaf)
            source_is_constant = bool(owned) and is_constant(source)
            if not follows_the_source and not source_is_constant:
                self._doubt(write, "may be meant to pass gradients to the weights it reads")

        for leaf, write in self.initialised.values():
            if not isinstance(leaf, torch.nn.Parameter) and not is_trained(leaf):
                self._doubt(write, "may set up the input, or be a part of what is differentiated")

        for identity, write in self.descended.items():
            if identity in owned:
                trained = f"an optimizer trains what {places.describe(write.frames)} writes to"
                self.faults.doubt(f"{trained}, so that may be an inner step on a copy", "copy")


def _described(write: Operation) -> str:
    return f"the write at {places.describe(write.frames)}"


def _leaves_behind(tensors: list[torch.Tensor], but: torch.Tensor) -> list[torch.Tensor]:
    graph = Graph([tensor for tensor in tensors if tensor.requires_grad])
    return [leaf for leaf in graph.leaves if leaf is not but]


def _is_from_a_twin(leaf: torch.Tensor, sources: list[torch.Tensor]) -> bool:
    if len(sources) != 1:
        return False
    return type(sources[0]) is torch.nn.Parameter and sources[0].dim() == leaf.dim()
