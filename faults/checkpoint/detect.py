"""Stands in for `checkpoint`, and holds each recomputation against its forward pass."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from ...probe import places, torch_api
from ...probe.log.history import Operation, map_tensors
from ...probe.observer import Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.torch_facts import SELF_UPDATING
from ...probe.vocabulary import Fact, Kind, Role
from .rule import CALLEE, CUT_SEGMENT, NO_CHECKPOINT, OTHER_RECOMPUTATION
from .surroundings import Surroundings, python_function

# The keywords of `checkpoint` itself. The others are the function's.
OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
# Kernels may round differently with grad mode off, as it is in a reentrant forward pass.
SAME_RESULT = 1e-4
PROBED = 64  # the elements of a tensor that are looked at
MOST_OPERANDS = 3


class Sample(NamedTuple):
    """Enough of a tensor to tell another from it."""

    shape: torch.Size
    elements: torch.Tensor


@dataclass
class Seen:
    """An operation. The last one of a recomputation never returns, so its operands have to speak for it."""

    operation: Operation
    numbers: list[int | float]
    operands: list[Sample]
    uses_graph: bool
    results: list[Sample] | None = None


@dataclass
class Segment:
    """One call of `checkpoint`."""

    frames: places.Frames
    surroundings: Surroundings
    uses_graph: bool = False  # whether an operation inside took a tensor that requires grad
    passes: list[list[Seen]] = field(default_factory=list)  # the forward pass, and the recomputation under way
    results: list[list[Sample]] = field(default_factory=list)  # of those of them that have returned


class Segments(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.switched_off = {line for [line] in self.violations.planned(NO_CHECKPOINT)}
        self.running: list[Segment] = []
        self.first_moments: dict[places.Frames, int] = {}
        self.reported: Counter[places.Frames] = Counter()

    def install(self, patches: Patches) -> None:
        self.patches = patches

        def watched(checkpoint: Any, /, function: Any, *args: Any, **kwargs: Any) -> Any:
            if torch_api.is_compiling():
                return checkpoint(function, *args, **kwargs)
            return self._checkpoint(checkpoint, function, args, kwargs)

        patches.wrap(torch.utils.checkpoint, "checkpoint", watched)

    def _checkpoint(self, checkpoint: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        frames = places.here()
        # An outer segment's recomputation calls the inner ones again, unless it is switched off.
        self.faults.record["segments"] += self.trace.recorder.nested_leaves is None
        if places.name_of_line(frames) in self.switched_off:
            with torch.nn.modules.module.register_module_forward_hook(_update_again_in_backward):
                return function(*args, **{name: value for name, value in kwargs.items() if name not in OPTIONS})
        if not torch.is_grad_enabled() or self.trace.sampler.is_asleep or not self._is_due(frames):
            return checkpoint(function, *args, **kwargs)

        segment = Segment(frames, Surroundings(function, self.trace.recorder.hold))
        followed = self.patches.wrapper(function, functools.partial(self._run, segment, function))
        result = checkpoint(followed, *args, **kwargs)
        is_reentrant = kwargs.get("use_reentrant") is not False
        if is_reentrant and segment.uses_graph and not _has_graph(result):
            self._report(CUT_SEGMENT, segment, {}, {})
        return result

    def _is_due(self, frames: places.Frames) -> bool:
        """A call is looked at in its iterations 1, 2, 4, 8 and so on."""
        moment = self.faults.moment()
        age = moment - self.first_moments.setdefault(frames, moment) + 1
        return age & (age - 1) == 0 and not self.reported[frames]

    def _run(self, segment: Segment, function: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_recomputation = bool(segment.passes)
        now = Surroundings(function, self.trace.recorder.hold) if is_recomputation else segment.surroundings
        segment.passes.append([])
        self.running.append(segment)
        try:
            result = run(*args, **kwargs)
            segment.results.append(_samples(_tensors_in(result)))
            return result
        finally:
            # A recomputation is ended by an exception, once it has all that the backward needs.
            self.running.pop()
            if is_recomputation:
                self._compare(segment, segment.passes.pop(), function, now)
                del segment.results[1:]

    def before_operation(self, call: Call) -> None:
        if not self.running:
            return
        uses_graph = any(tensor.requires_grad for tensor in call.inputs)
        for segment in self.running:
            segment.uses_graph |= uses_graph
        operands = call.inputs[: 1 if call.operation.name in SELF_UPDATING else MOST_OPERANDS]
        numbers = [argument for argument in call.args if isinstance(argument, (int, float))]
        self.running[-1].passes[-1].append(Seen(call.operation, numbers, _samples(operands), uses_graph))

    def on_operation(self, call: Call) -> None:
        seen = self.running[-1].passes[-1] if self.running else None
        if seen and seen[-1].operation is call.operation:
            # A count of batches goes on in the recomputation, and so may any other.
            seen[-1].results = _samples([each for each in call.results[:1] if each.dim() or each.is_floating_point()])

    def _compare(self, segment: Segment, recomputed: list[Seen], function: Any, now: Surroundings) -> None:
        with torch_api.aside():
            pairs = zip(segment.passes[0], recomputed)
            first = next((again.operation for seen, again in pairs if not _is_repeated(seen, again)), None)
            # `fix` settles by a second run whether a difference does harm. Real training has none.
            if first is None or (self.trace.is_live and not _reaches_gradients(segment, recomputed)):
                return
        rebound = segment.surroundings.rebound_in(now)
        reassigned = segment.surroundings.reassigned_in(now)
        stacks: dict[Role, places.Frames] = {
            "used": first.frames,
            "defined": places.definition(python_function(function)),
        }
        facts: dict[Fact, Any] = {"names": [rebound, reassigned]}
        if rebound or reassigned:
            names = ", ".join(f"`{name.removeprefix(CALLEE + '.')}`" for name in (*rebound, *reassigned))
            facts["detail"] = f"by the backward, {names} had changed"
        self._report(OTHER_RECOMPUTATION, segment, stacks, facts)

    def _report(self, kind: Kind, segment: Segment, stacks: dict[Role, places.Frames], facts: dict[Fact, Any]) -> None:
        self.reported[segment.frames] += 1
        intervention = (NO_CHECKPOINT, places.name_of_line(segment.frames))
        self.violations.add(kind, intervention, {"segment": segment.frames, **stacks}, facts=facts)


def _update_again_in_backward(module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
    """Under any checkpoint, BatchNorm updates its statistics once more in the recomputation.

    That comes with the checkpoint and is no part of the fault, so the run without one does it too.
    """
    keeps_statistics = module.training and vars(module).get("track_running_stats")
    if not keeps_statistics or not args or getattr(output, "grad_fn", None) is None:
        return
    with torch_api.aside():
        batch = args[0].detach().clone()

    def update(*_: Any) -> None:
        with torch_api.aside(), torch.no_grad():
            module.forward(batch, *args[1:])

    output.grad_fn.register_hook(update)


def _reaches_gradients(segment: Segment, recomputed: list[Seen]) -> bool:
    """A counter, or a table that the forward pass has built for good, differs and changes nothing."""
    if len(segment.results) > 1:
        return not all(map(_is_same, *segment.results[:2]))
    first, again = ([seen for seen in each if seen.uses_graph] for each in (segment.passes[0], recomputed))
    return not all(map(_is_repeated, first, again))


def _tensors_in(result: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, result)
    return found


def _has_graph(result: Any) -> bool:
    return any(tensor.requires_grad for tensor in _tensors_in(result))


def _is_readable(tensor: torch.Tensor) -> bool:
    return not torch_api.in_transform() and torch_api.is_plain(tensor) and torch_api.has_values(tensor)


def _samples(tensors: list[torch.Tensor]) -> list[Sample]:
    samples = []
    with torch_api.aside():
        for tensor in filter(_is_readable, tensors):
            flat = tensor.detach().reshape(-1)
            # An odd stride does not keep to one column.
            samples.append(Sample(tensor.shape, flat[:: len(flat) // PROBED | 1].clone()))
    return samples


def _is_repeated(first: Seen, again: Seen) -> bool:
    if first.operation.name != again.operation.name:
        return False
    if again.results is None:
        return first.numbers == again.numbers and all(map(_is_same, first.operands, again.operands))
    return all(map(_is_same, first.results or (), again.results))


def _is_same(first: Sample, second: Sample) -> bool:
    if (first.shape, first.elements.dtype) != (second.shape, second.elements.dtype):
        return False
    if not first.elements.is_floating_point() or not first.elements.numel():
        return torch.equal(first.elements, second.elements)
    largest = first.elements.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
    tolerance = max(SAME_RESULT, math.sqrt(torch.finfo(first.elements.dtype).eps) / 4) * largest
    return torch.allclose(first.elements, second.elements, rtol=0.0, atol=tolerance, equal_nan=True)


OBSERVERS = (Segments,)
