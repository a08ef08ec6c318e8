"""Follows a result that has the batch axis twice, from the operation that made it to the loss.

    error = guess - target          # [n, 1] and [n] give [n, n]
    error.square().mean()

A loss that is meant to be over pairs soon shows it: it masks them, or reduces them along one axis, or its two batches
differ in size. Then it is followed no further.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...probe import places, torch_api
from ...probe.log.events import When
from ...probe.log.history import Operation, map_tensors, mark_behind, tensors_in
from ...probe.log.ledger import indices_in
from ...probe.log.taints import Taints
from ...probe.observer import BackwardCall, Call, Intervener, Observer, Trace
from ...probe.torch_facts import CUTS, DISTANCES, SUMS, canonical
from ...probe.tracing.fault_log import Suspicion
from ...probe.vocabulary import Fact, Role
from .rule import PAIRED

MAY_BE_PAIRS = Suspicion("open", "the loss may be meant to cover every pair of samples")
MOST_PLACES = 256
POINTWISE = frozenset((*SUMS, *DISTANCES, "mul", "div", "kl_div", "minimum", "maximum", "min", "max"))
ADDING_AXES = frozenset(("unsqueeze", "getitem", "view", "reshape"))


class Mismatch(NamedTuple):
    """Two operands whose first axes have become two axes of the result."""

    position: int  # of the one with more axes
    higher: torch.Tensor
    lower: torch.Tensor

    @property
    def missing(self) -> int:
        return self.higher.dim() - self.lower.dim()


def mismatch_in(call: Call) -> Mismatch | None:
    if len(call.inputs) != 2 or canonical(call.operation.name) not in POINTWISE:
        return None
    position = int(call.inputs[1].dim() > call.inputs[0].dim())
    found = Mismatch(position, call.inputs[position], call.inputs[1 - position])
    if not (found.missing and found.lower.dim()) or found.higher.is_nested:
        return None
    batch, *between = found.higher.shape[: found.missing + 1]
    return found if batch > 1 and found.lower.shape[0] > 1 and set(between) == {1} else None


@dataclass(eq=False)
class Pairing:
    frames: places.Frames
    bit: int
    size: int  # of its last batch
    made: places.Frames  # the operand with more axes
    facts: dict[Fact, Any]
    is_meant: bool = False
    in_a_loss_at: When | None = None


class Pairs(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.taints = Taints()
        self.pairings: dict[places.Frames, Pairing] = {}
        self.widened: torch_api.ByIdentity[Operation] = torch_api.ByIdentity()  # by what each got a further axis

    def on_operation(self, call: Call) -> None:
        if not call.inputs or not call.results:
            return
        if canonical(call.operation.name) in ADDING_AXES and call.results[0].dim() > call.inputs[0].dim():
            self.widened[call.results[0]] = call.operation
        mask = self.taints.of(call.inputs)
        if mask:
            mask = sum(each.bit for each in self._among(mask) if self._passes_on(call, each))
        if found := mismatch_in(call):
            mask |= self._note(call, found)
        if mask or call.written:
            self.taints.give(call.results, mask)

    def _among(self, mask: int) -> list[Pairing]:
        pairings = list(self.pairings.values())
        return [pairings[index] for index in indices_in(mask)]

    def _note(self, call: Call, found: Mismatch) -> int:
        frames = call.operation.frames
        if frames not in self.pairings:
            if len(self.pairings) >= MOST_PLACES or torch_api.in_transform():
                return 0
            mark = mark_behind(found.higher)
            made = self.widened.get(found.higher) or (mark and mark.operation)
            shapes = [list(each.shape) for each in call.inputs]
            detail = "the shapes are {} and {}".format(*shapes)
            facts: dict[Fact, Any] = {"shapes": shapes, "positions": [found.position], "detail": detail}
            self.pairings[frames] = Pairing(frames, 1 << len(self.pairings), 0, made.frames if made else (), facts)
        pairing = self.pairings[frames]
        pairing.size = found.higher.shape[0]
        pairing.is_meant |= self._is_meant(call, found)
        return 0 if pairing.is_meant else pairing.bit

    def _is_meant(self, call: Call, found: Mismatch) -> bool:
        if found.higher.shape[0] != found.lower.shape[0]:
            return True
        if canonical(call.operation.name) in DISTANCES:
            return False
        widening = self.widened.get(found.higher)
        is_on_the_spot = widening is not None and places.key(widening.frames) == places.key(call.operation.frames)
        return is_on_the_spot or torch_api.base_of(found.higher) is torch_api.base_of(found.lower)

    def _passes_on(self, call: Call, pairing: Pairing) -> bool:
        """Through what works element by element, and what reduces all of it."""
        paired = [each for each in call.inputs if self.taints.of([each]) & pairing.bit]
        if all(each.dim() == 0 for each in paired):
            return call.operation.name not in CUTS

        def has_pairs(tensor: torch.Tensor) -> bool:
            is_flattened = tensor.dim() == 1 and tensor.numel() == paired[0].numel() >= pairing.size**2
            return is_flattened or _has_twice(tensor, pairing.size)

        others = [each for each in call.inputs if not self.taints.of([each])]
        if any(has_pairs(each) and paired[0].shape == each.shape for each in others):
            return False
        name = canonical(call.operation.name)
        if call.results[0].dim() == 0:
            return name in ("mean", "sum", "norm", *DISTANCES)
        is_along_an_axis = "dim" in call.kwargs or name.endswith(("softmax", "matmul", "mm", "triu", "tril", "linear"))
        is_along_an_axis &= name not in ("squeeze", "mean", "sum")
        return has_pairs(call.results[0]) and not is_along_an_axis

    def before_backward(self, backward: BackwardCall) -> None:
        for pairing in self._among(self.taints.of(tensors_in(backward.roots))) if backward.accumulates else ():
            pairing.in_a_loss_at = pairing.in_a_loss_at or self.violations.now()

    def review(self, is_last: bool) -> None:
        self.finish()

    def finish(self) -> None:
        for each in self.pairings.values():
            if each.in_a_loss_at and not each.is_meant:
                stacks: dict[Role, places.Frames] = {"made": each.made, "used": each.frames}
                intervention = (PAIRED, places.exact_key(each.frames[:1]))
                self.violations.add(PAIRED, intervention, stacks, None, each.facts, MAY_BE_PAIRS, each.in_a_loss_at)


def _has_twice(tensor: torch.Tensor, size: int) -> bool:
    return not tensor.is_nested and list(tensor.shape).count(size) > 1


class Aligning(Intervener):
    """Gives the operand with fewer axes the missing ones, after its first. The result may need that in turn."""

    names = (PAIRED,)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.keys = {key for [key] in self.planned(PAIRED)}
        self.aligned = Taints()
        self.call: Call | None = None  # the last that was changed

    def on_call(self, call: Call) -> None:
        found = mismatch_in(call)
        if found is None or found.higher.shape[0] != found.lower.shape[0]:
            return
        if places.exact_key(call.operation.frames[:1]) in self.keys or self.aligned.of(call.inputs):
            widened = found.lower[(slice(None), *[None] * found.missing)]
            arguments = map_tensors(lambda each: widened if each is found.lower else each, (call.args, call.kwargs))
            call.set_arguments(*arguments)
            self.call = call
            self.keep_awake()

    def on_operation(self, call: Call) -> None:
        if call is self.call or self.aligned.of(call.inputs):
            self.aligned.give([result for result in call.results if result.dim()], 1)
