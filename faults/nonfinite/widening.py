"""Computes in float64 from each operation that saturates to the one that brings its value back into range.

A whole run in float64 would draw other random numbers, and might never meet the overflow.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...probe import places
from ...probe.log.history import map_tensors
from ...probe.observer import Call
from ...probe.protocol import RecordedSite
from ...probe.torch_facts import is_in_place
from ...probe.tracing.violation_log import ViolationLog
from ...probe.vocabulary import Fact, Role
from .operations import LOGARITHMS, canonical
from .origins import is_checked, is_finite
from .rule import OVERFLOW, WIDEN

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


@dataclass(frozen=True)
class Wide:
    """What is known of a tensor that the program would have had in float32."""

    narrow: torch.Tensor  # as it would have been
    sources: tuple[places.Frames, ...]  # the saturating operations behind it
    largest: float  # of their inputs, in size
    logits: torch.Tensor | None = None  # if it is their sigmoid


class Widening:
    def __init__(self, violations: ViolationLog) -> None:
        self.violations = violations
        self.wide = WeakIdKeyDictionary()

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
