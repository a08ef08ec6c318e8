"""Watches for a derivative that fails only because grad mode is off, and takes it on the shadows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...probe import places
from ...probe.log.graph import Graph
from ...probe.log.history import mark_of, tensors_in
from ...probe.observer import Call, Trace
from ...probe.places import Frames
from ...probe.protocol import RecordedSite
from ...probe.vocabulary import Role, SiteRole
from .grad_mode import GradMode
from .rule import GRAD_MODE_ERROR, GRAD_MODE_OFF
from .shadows import Shadows


class SwitchedOff:
    """`autograd.grad` says by itself that it wants a graph. A backward under `no_grad` may be the slip instead.

    So a backward counts only in an optimizer's closure, or on lines that trained until an evaluation
    left grad mode off.
    """

    def __init__(self, trace: Trace) -> None:
        self.faults = trace.faults
        self.mode = GradMode()
        self.shadows = Shadows(self.mode, trace.history) if "enable-grad" in trace.interventions else None
        self.recorded: dict[int, Frames] = {}  # the call paths that have run with grad mode on, by id
        self.evaluated_after: Frames = ()  # the last switch after which other lines than those used a weight

    def operate(self, call: Call, run: Callable[[Call], Any]) -> Any:
        frames = call.operation.frames
        if torch.is_grad_enabled():
            self.recorded[id(frames)] = frames
            return run(call)
        if id(frames) not in self.recorded and any(tensor.requires_grad for tensor in call.inputs):
            self.evaluated_after = self.mode.left_off_at or self.evaluated_after
        if self.shadows is None:
            return run(call)
        return self.shadows.operate(call, run)

    def substitute(self, call: Call, unrecorded: list[RecordedSite]) -> Callable[[Call], Any] | None:
        """What to run in place of a `backward` or an `autograd.grad`, if grad mode is why it would raise."""
        roots = tensors_in(call.args[:1])
        frames = call.operation.frames
        if torch.is_grad_enabled():
            self.recorded[id(frames)] = frames
            return None
        if torch.is_inference_mode_enabled() or all(root.grad_fn is not None for root in roots):
            return None

        switch = self.mode.left_off_at
        is_backward = call.operation.name == "backward"
        closure_calls = _closure_calls() if is_backward and not switch else []
        has_trained = id(frames) in self.recorded
        resumes = bool(switch) and has_trained and self.evaluated_after is switch
        if is_backward and not (closure_calls or resumes):
            return None
        if self.shadows is None:
            return _refuse

        paths = _paths(self.shadows, call)
        if not paths:
            return None
        # Lines that never trained may belong to the evaluation, whose results are meant as constants.
        if is_backward and switch and not paths.keys() <= self.recorded.keys():
            return None

        # Training that is to go on needs the switch turned back, and no block of its own.
        needing = () if resumes else _in_common_frame(frames, list(paths.values()))
        sites: dict[SiteRole, list[RecordedSite]] = {
            "needing": _sites(needing),
            "calls": closure_calls,
        }
        stacks: dict[Role, Frames] = {"switched": switch, "read": frames}
        # One switch, or one function, is one cause for all of its derivatives.
        cause = switch[:1] or tuple(code for code, _, _ in needing[:1])
        if switch and (GRAD_MODE_OFF, cause) not in self.faults.known:
            sites["unrecorded"] = unrecorded
        self.faults.add(GRAD_MODE_OFF, cause, stacks, sites)
        self.faults.record["reads_gradients"] |= not is_backward
        return self.shadows.run


def _refuse(call: Call) -> Any:
    """torch's own message is that of any loss without a graph, which calls for another intervention."""
    raise RuntimeError(f"`{call.operation.name}` {GRAD_MODE_ERROR}")


def _paths(shadows: Shadows, call: Call) -> dict[int, Frames]:
    """The call paths of the operations that the derivative runs through, by id."""
    roots = [shadows.of(root) for root in tensors_in(call.args[:1])]
    if not all(root.requires_grad for root in roots):
        return {}
    inputs = tensors_in(call.args[1:2]) if call.operation.name == "grad" else []
    graph = Graph(roots, [shadows.of(tensor) for tensor in inputs])
    marks = filter(None, map(mark_of, graph.nodes))
    return {id(mark.operation.frames): mark.operation.frames for mark in marks}


def _closure_calls() -> list[RecordedSite]:
    """Where the program's own optimizer has called the running code, if it has."""
    for frame, place in zip(places.user_frames(), places.resolve(places.here())):
        if issubclass(type(frame.f_locals.get("self")), torch.optim.Optimizer):
            return [RecordedSite(place=place, layout="other")]
    return []


def _in_common_frame(derivative: Frames, operations: list[Frames]) -> Frames:
    """Where the derivative and each operation stand in the innermost function that runs them all."""
    for depth, frame in enumerate(derivative):
        found = [_frame_beside(path, derivative[depth:]) for path in operations]
        if all(found):
            return (frame, *(each[0] for each in found))
    return ()


def _frame_beside(path: Frames, other: Frames) -> Frames:
    """The frame of a path that runs the function of `other[0]` for the same callers, or nothing."""
    function, _, _ = other[0]
    callers = places.resolve(other[1:])
    for depth, frame in enumerate(path):
        if frame[0] is not function:
            continue
        # Either path may be cut short.
        if all(ours == theirs for ours, theirs in zip(places.resolve(path[depth + 1 :]), callers)):
            return (frame,)
    return ()


def _sites(frames: Frames) -> list[RecordedSite]:
    return [RecordedSite(place=place, layout="other") for place in places.resolve(frames)]
