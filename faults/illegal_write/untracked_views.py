"""Reads a view that was made under `no_grad` as a detached one, which can be written to."""

from __future__ import annotations

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...probe import places, torch_api
from ...probe.log.history import Operation, map_tensors
from ...probe.observer import Call
from ...probe.torch_facts import DETACHING
from ...probe.tracing.fault_log import FaultLog
from ...probe.vocabulary import Role
from .rule import UNTRACKED_VIEW

# These take values out of a tensor, and no gradient.


class UntrackedViews:
    def __init__(self, faults: FaultLog) -> None:
        self.faults = faults
        self.made = WeakIdKeyDictionary()  # the operation that made each view under `no_grad`
        self.roots = WeakIdKeyDictionary()  # for a later view of such a view, that view
        self.detached = WeakIdKeyDictionary()  # what stands in for each one that was written to
        self.writes = WeakIdKeyDictionary()  # to each of their bases, since the last backward

    def note_views(self, call: Call) -> None:
        source = call.inputs[0]
        root = self._root_of(source)
        for result in call.results:
            if result is source:
                continue
            if not torch.is_grad_enabled():
                self.made[result] = call.operation
            elif root in self.made and root not in self.detached:
                self.roots[result] = root

    def admit(self, write: Operation, view: torch.Tensor) -> None:
        root = self._root_of(view)
        stacks: dict[Role, places.Frames] = {"written": write.frames, "module": write.module}
        if root in self.made:
            stacks["made"] = self.made[root].frames
        self.faults.add(UNTRACKED_VIEW, write.frames[:1], stacks)
        self.detached[root] = root.detach()
        self.writes[torch_api.base_of(view)] = write

    def applied_to(self, call: Call) -> Call:
        if torch.is_grad_enabled() and call.operation.name not in DETACHING:
            for tensor in call.inputs:
                self._check_use(tensor)
        args, kwargs = map_tensors(self._stand_in, (call.args, call.kwargs))
        return Call(call.operation, call.function, args, kwargs)

    def _root_of(self, tensor: torch.Tensor) -> torch.Tensor:
        root = self.roots.get(tensor)
        return tensor if root is None else root

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        root = self._root_of(tensor)
        detached = self.detached.get(root)
        if detached is None:
            return tensor
        if root is tensor:
            return detached
        return detached.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _check_use(self, tensor: torch.Tensor) -> None:
        """The base sees the written values, and nothing says whether it is to pass on their gradient."""
        write = self.writes.get(torch_api.base_of(tensor))
        root = self._root_of(tensor)
        if write is not None and root not in self.made and root not in self.detached:
            view = f"the view written at {places.describe(write.frames)}"
            self.faults.give_up(f"{view} was made under `no_grad`, and its base is used afterwards")
