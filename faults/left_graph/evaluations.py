"""Notices a backward through what an evaluation has computed.

    model.eval()
    validate(model)     # fills a cache, without dropout
    model.train()
    model(x).backward()  # reads the cache

Finite differences find nothing wrong with that, so a patch that only gives the evaluation a graph would pass.
"""

from __future__ import annotations

from typing import Any

import torch

from ...probe import torch_api
from ...probe.log.history import mark_of, tick
from ...probe.observer import BackwardCall, Observer, Trace
from ...probe.patches import Patches


class Evaluations(Observer):
    is_for_judge = True

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.began: int | None = None  # the clock at which the one under way did
        self.last = range(0)  # the clocks of the last one that has ended

    def install(self, patches: Patches) -> None:
        torch_api.call_before(patches, torch.nn.Module, "train", self._switch)

    def _switch(self, module: Any, mode: bool = True) -> None:
        if mode == torch_api.is_training(module):
            return
        if not mode:
            self.began = self.began or tick()
        elif self.began:
            self.last = range(self.began, tick())
            self.began = None

    def before_backward(self, backward: BackwardCall) -> None:
        marks = filter(None, map(mark_of, backward.graph.nodes))
        if self.last and any(mark.operation.clock in self.last for mark in marks):
            self.faults.record["trains_on_evaluation"] = True
        self.last = range(0)
