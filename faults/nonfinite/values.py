"""Gives a number to each element that an operation of the forward pass makes NaN.

That is its limit where it has one. Otherwise it is a filler, and a run with another shows whether training minds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...probe.observer import Call
from ...probe.patches import Patches
from ...probe.torch_facts import is_in_place
from .operations import DOMAINS, SOFTMAXES, WITH_EDGES, canonical
from .origins import Origins, Suspect, broadcasts, is_checked
from .rule import UNDEFINED

ROUNDING = 1e-4  # how far past the end of its domain rounding may push a value


class Values:
    def __init__(self, origins: Origins, has_other_filler: bool) -> None:
        self.origins = origins
        self.has_other_filler = has_other_filler

    def run(self, call: Call, suspect: Suspect, run: Callable[[Call], Any]) -> Any:
        name = canonical(call.operation.name)
        if name == "attention":
            return self._attention(call, suspect, run)
        result = run(call)
        if name not in WITH_EDGES or is_in_place(call.operation.name) or not is_checked(result):
            return result
        elements = result.detach().isnan()
        if not elements.any():
            return result
        if name in SOFTMAXES and call.args:
            return self._softmax(suspect, result, call.args[0], lambda scores: _again(call, scores))
        return self._elementwise(name, call, suspect, result, elements)

    def _softmax(self, suspect: Suspect, result: Any, scores: Any, softmax: Callable[[Any], Any]) -> Any:
        """A row that is masked whole attends to all alike, as under a finite mask. The other filler is zero."""
        empty = result.detach().isnan() & scores.isneginf()
        if not empty.any():
            return result
        self.origins.blame(UNDEFINED, suspect, empty, matters=True)
        level = scores.clone()
        # Out of autograd's sight, since a finite mask that is added lets gradients through to these scores.
        level.data.masked_fill_(empty, 0)
        uniform = softmax(level)
        return uniform.masked_fill(empty, 0) if self.has_other_filler else uniform

    def _attention(self, call: Call, suspect: Suspect, run: Callable[[Call], Any]) -> Any:
        """No mode sees inside `multi_head_attention_forward`."""
        softmax = torch.nn.functional.softmax

        def mended(scores: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            result = softmax(scores, *args, **kwargs)
            return self._softmax(suspect, result, scores, lambda level: softmax(level, *args, **kwargs))

        patches = Patches()
        patches.replace(torch.nn.functional, "softmax", mended)
        try:
            return run(call)
        finally:
            patches.undo()

    def _elementwise(self, name: str, call: Call, suspect: Suspect, result: Any, elements: torch.Tensor) -> Any:
        operands = [tensor.detach() for tensor in call.inputs]
        if not all(broadcasts(operand, result) for operand in operands):
            return result
        has_zero = torch.zeros_like(elements)
        is_passed_on = torch.zeros_like(elements)
        for operand in operands:
            has_zero |= operand == 0
            is_passed_on |= operand.isnan()
        is_limit = has_zero if name in ("mul", "div", "xlogy", "kl_div") else torch.zeros_like(elements)
        elements = elements & (~is_passed_on | (is_limit if name == "mul" else False))
        if not elements.any():
            return result

        filler = torch.full_like(result, float(self.has_other_filler)).masked_fill(is_limit, 0)
        if name in DOMAINS and call.args and call.args[0] is call.inputs[0]:
            inside = operands[0].clamp(*DOMAINS[name])
            is_limit = (inside - operands[0]).abs() <= ROUNDING * max(
                1.0, inside.nan_to_num(0, 0, 0).abs().max().item()
            )
            filler = torch.where(is_limit, _again(call, inside).detach(), filler)
        self.origins.blame(UNDEFINED, suspect, elements, matters=bool((elements & ~is_limit).any()))
        return torch.where(elements, filler, result)


def _again(call: Call, first: torch.Tensor) -> Any:
    return call.function(first, *call.args[1:], **call.kwargs)
