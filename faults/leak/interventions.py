"""The `release` reading: what holds the graphs gets detached values, as soon as a statement has stored to it.

No gradient changes. A program that prints how much is alive prints what a right patch makes it print.
"""

from __future__ import annotations

import ast
from types import FrameType

import torch

from ...probe.log.history import map_tensors, node_of
from ...probe.observer import Intervener, Trace
from ...probe.patches import Patches
from ...probe.protocol import Place
from ...probe.tracing.slots import Slot, slots_in, statement_at
from ...probe.tracing.taps import Taps
from .rule import LEAK


class Releasing(Intervener):
    names = (LEAK,)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.holders = {holder.rpartition(".")[2] for holder, _ in self.planned(LEAK)}
        self.running: list[tuple[FrameType, ast.stmt]] = []  # the statements that name one, outermost first

    def install(self, patches: Patches) -> None:
        self.trace.observer(Taps).statement_listeners.append(self._before_statement)

    def _before_statement(self, frame: FrameType, place: Place) -> None:
        while self.running and not _is_called_by(frame, self.running[-1][0]):
            for slot in self._holders_in(*self.running.pop()):
                _release(slot)
        statement = statement_at(frame.f_code.co_filename, place)
        if statement is not None and self._holders_in(frame, statement):
            self.keep_awake()
            self.running.append((frame, statement))

    def _holders_in(self, frame: FrameType, statement: ast.stmt) -> list[Slot]:
        return [slot for slot in slots_in(frame, statement) if slot.key in self.holders]


def _is_called_by(frame: FrameType, caller: FrameType) -> bool:
    outer = frame.f_back
    while outer is not None and outer is not caller:
        outer = outer.f_back
    return outer is caller


def _release(slot: Slot) -> None:
    released = map_tensors(_detached, slot.value)
    if type(slot.value) is list:
        slot.value[:] = released
    elif type(slot.value) is dict:
        slot.value.update(released)
    elif released is not slot.value:
        slot.assign(released)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if node_of(tensor) is None else tensor.detach()
