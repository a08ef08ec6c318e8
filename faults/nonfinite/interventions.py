"""Runs a forward pass as if its operations had given finite numbers. `gradients` does that for the backward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...probe import places
from ...probe.log.history import map_tensors
from ...probe.observer import Call
from ...probe.patches import Patches
from ...probe.protocol import RecordedSite
from ...probe.torch_api import ByIdentity
from ...probe.torch_facts import (
    DOMAINS,
    LOGARITHMS,
    SKIPPING_NAN,
    SOFTMAXES,
    STATISTICS,
    WITH_EDGES,
    canonical,
    is_in_place,
)
from ...probe.tracing.fault_log import ViolationLog
from ...probe.vocabulary import Fact, Role
from .origins import Origins, Suspect, broadcasts, is_checked, is_finite
from .rule import OVERFLOW, UNDEFINED, WIDEN

ROUNDING = 1e-4  # how far past the end of its domain rounding may push a value
SATURATING = frozenset(("exp", "expm1", "sigmoid", "softmax", "tanh", "sinh", "cosh", "prod", "cumprod", "det"))
RESCALING = frozenset((*LOGARITHMS, "div", "reciprocal", "rsqrt"))
CARRYING = frozenset(
    (
        *("add", "sub", "rsub", "mul", "neg", "pow", "square", "sqrt", "abs", "sum", "mean", "cumsum", "clamp"),
        *("getitem", "gather", "diag", "diagonal", "masked_fill", "masked_select", "where", "cat", "stack"),
        *("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "expand_as", "t", "T", "transpose"),
        *("clone", "contiguous", "matmul", "mm", "bmm"),
    )
)
MOST_SOURCES = 4


class Values:
    """Gives a number to each element that an operation makes NaN.

    That is its limit where it has one. Otherwise it is a filler, and a run with another shows whether training minds.
    """

    def __init__(self, origins: Origins, has_other_filler: bool) -> None:
        self.origins = origins
        self.has_other_filler = has_other_filler

    def run(self, call: Call, suspect: Suspect, run: Callable[[Call], Any]) -> Any:
        name = canonical(call.operation.name)
        if name == "attention":
            return self._attention(call, suspect, run)
        result = run(call)
        is_statistic = name in SKIPPING_NAN or (name in STATISTICS and not suspect.positions)
        if is_statistic and not call.is_tracked and is_checked(result):
            return self._statistic(suspect, result)
        if name not in WITH_EDGES or is_in_place(call.operation.name) or not is_checked(result):
            return result
        elements = result.detach().isnan()
        if not elements.any():
            return result
        if name in SOFTMAXES and call.args:
            return self._softmax(suspect, result, call.args[0], lambda scores: _again(call, scores))
        return self._elementwise(name, call, suspect, result, elements)

    def _statistic(self, suspect: Suspect, result: Any) -> Any:
        """Of data, as the mean of a window that is masked whole, or the deviation of a batch of one."""
        empty = result.isnan()
        if empty.any():
            self.origins.blame(UNDEFINED, replace(suspect, origins=()), empty, matters=True)
        return result.masked_fill(empty, float(self.has_other_filler))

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

        if name == "div":
            # Zero is only the usual guess for 0 / 0. `sin(r) / r` tends to one.
            is_limit = torch.zeros_like(elements)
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


@dataclass(frozen=True)
class Wide:
    """What is known of a tensor that the program would have had in float32."""

    narrow: torch.Tensor  # as it would have been
    sources: tuple[places.Frames, ...]  # the saturating operations behind it
    largest: float  # of their inputs, in size
    logits: torch.Tensor | None = None  # if it is their sigmoid


class Widening:
    """Computes in float64 from each operation that saturates to the one that brings its value back into range.

    A whole run in float64 takes another course, and might never meet the overflow.
    """

    def __init__(self, violations: ViolationLog) -> None:
        self.violations = violations
        self.wide: ByIdentity[Wide] = ByIdentity()

    def run(self, call: Call, run: Callable[[Call], Any]) -> Any:
        name = canonical(call.operation.name)
        given: list[Wide] = [self.wide[tensor] for tensor in call.inputs if tensor in self.wide]
        first = call.inputs[0] if call.inputs else None
        begins = name in SATURATING and is_checked(first) and call.inputs[0].dtype == torch.float32
        is_write = bool(call.targets()) or is_in_place(call.operation.name)
        if not given and (not begins or is_write or call.kwargs.get("dtype")):
            return run(call)
        if is_write:
            return self._write(call, run)
        if name not in SATURATING | RESCALING | CARRYING:
            call.args, call.kwargs = map_tensors(self._narrowed, (call.args, call.kwargs))
            return run(call)
        return self._compute(name, call, given, run)

    def _write(self, call: Call, run: Callable[[Call], Any]) -> Any:
        target, *others = call.args
        is_wide = isinstance(target, torch.Tensor) and target in self.wide
        call.args = (target, *map_tensors(_widened if is_wide else self._narrowed, others))
        result = run(call)
        if is_wide:
            self.wide[target] = Wide(target.detach().float(), self.wide[target].sources, self.wide[target].largest)
        return result

    def _compute(self, name: str, call: Call, given: list[Wide], run: Callable[[Call], Any]) -> Any:
        with torch.no_grad():
            args, kwargs = map_tensors(self._as_it_would_be, (call.args, call.kwargs))
            narrow = call.function(*args, **kwargs)
        call.args, call.kwargs = map_tensors(_widened, (call.args, call.kwargs))
        if name == "rsub" and call.args[1:] == (1,) and given[0].logits is not None:
            # Past 37, even float64 rounds a sigmoid to 1.
            result = given[0].logits.neg().sigmoid()
        else:
            result = run(call)
        if not is_checked(result) or not is_checked(narrow) or narrow.dtype != torch.float32:
            return result

        sources = [frames for each in given for frames in each.sources]
        largest = max((each.largest for each in given), default=0.0)
        if not given:
            sources = [call.operation.frames]
            largest = call.inputs[0].detach().nan_to_num(0, 0, 0).abs().max().item() if result.numel() else 0.0
        logits = call.args[0] if name == "sigmoid" and call.args else None
        wide = Wide(narrow, tuple(dict.fromkeys(sources))[:MOST_SOURCES], largest, logits)

        if name in RESCALING and not is_finite(narrow) and (result.isfinite() & ~narrow.isfinite()).any():
            self._report(name, call, wide)
            wide = Wide(result.detach().float(), wide.sources, largest)
        if name in LOGARITHMS:
            return result.float()
        self.wide[result] = wide
        return result

    def _narrowed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor in self.wide else tensor

    def _as_it_would_be(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.wide[tensor].narrow if tensor in self.wide else tensor

    def _report(self, name: str, call: Call, wide: Wide) -> None:
        frames = call.operation.frames
        stacks: dict[Role, places.Frames] = {"made": wide.sources[0], "used": frames}
        sites = [
            RecordedSite(place=place, layout="tensor") for each in wide.sources for place in places.resolve(each[:1])
        ]
        detail = (
            f"the operation that saturates has inputs as large as {wide.largest:.3g}; float64 would hold the result"
        )
        facts: dict[Fact, Any] = {"user": name, "dtype": "float32", "detail": detail}
        self.violations.add(OVERFLOW, (WIDEN,), stacks, {"sources": sites}, facts, place=frames[:1])


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor
