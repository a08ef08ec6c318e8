"""Notes why a `.grad` that the program reads is None, in case that is what ends the program.

    for weight in model.parameters():
        weight.grad /= count            # TypeError, for a weight that is frozen

Most such reads are a test, as in `if weight.grad is not None`. That of a tensor which is not a leaf is of no use even
then, since it is None every time.

`retain_grad()` is the cure for a hidden activation. For an update, such as `w = w - 0.1 * w.grad`, it would let each
backward run through all the steps before it. So it is proven only for a tensor that is not computed from a gradient,
and whose graph holds nothing that an earlier backward has run. `Retaining` checks the latter for the steps that
follow the crash.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.log.events import Clear
from ...probe.log.graph import is_leaf, leaf_of, walk
from ...probe.log.history import mark_behind, mark_of, node_of
from ...probe.observer import Call, Intervener, Observer, Trace
from ...probe.torch_api import Node
from ...probe.tracing.cutoffs import CutOffs, sites_of
from ...probe.tracing.fault_log import PROVEN, Suspicion, ViolationLog
from ...probe.vocabulary import LIFT, Fact, Kind, Role
from .rule import NOT_REACHED, NOT_RETAINED, NOT_THERE, NOT_TRAINED, UPDATED

MAY_BE_TESTED = Suspicion("open", "the program gets along without that gradient, and may not need it")
MAY_BE_UNROLLED = Suspicion("open", "a gradient may be meant to flow back through the updates")
MAY_BE_CARRIED = Suspicion("open", "that tensor is carried over from an earlier backward, and may be meant as a leaf")
MAY_NEED_ONE = Suspicion("open", "that weight may be meant to have a gradient")
MAY_STAY = Suspicion("open", "that weight may be meant to stay as it is, and to be passed over")


class AbsentGradients(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.cutoffs = trace.observer(CutOffs)
        # For the last read that gave None, until a backward or a step shows that the program has got over it.
        self.report_crash: Callable[[], None] | None = None
        # The gradients that the program has read and all that it computes from them, each with where it was made.
        self.from_gradients: torch_api.ByIdentity[places.Frames] = torch_api.ByIdentity()

    def on_operation(self, call: Call) -> None:
        """A leaf that requires grad starts afresh, whatever its values come from."""
        known = self.from_gradients
        if not known.entries or not any(each in known and not _is_trained_leaf(each) for each in call.inputs):
            return
        for result in call.results:
            known[result] = (known.get(result) or ()) if call.written else call.operation.frames

    def read_gradient(self, tensor: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is not None and not self.trace.recorder.is_stepping:
            self.from_gradients[gradient] = ()
        if gradient is not None or self.trace.recorder.is_stepping:
            return gradient
        frames = places.here()
        if not places.in_project(frames[:1]):
            return None
        mark = mark_behind(tensor)
        if mark and mark.visit and not tensor.retains_grad:
            self._report_not_retained(tensor, frames, mark.operation.frames, MAY_BE_TESTED)
        if not self.trace.is_live:
            self.report_crash = functools.partial(self._explain, tensor, frames, self.trace.recorder.name(tensor))
        return None

    def before_backward(self, backward: Any) -> None:
        self.report_crash = None

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        self.report_crash = None

    def finish(self) -> None:
        failure = self.faults.record["failure"]
        if self.report_crash and failure and "None" in failure["message"]:
            self.report_crash()

    def _report_not_retained(
        self, tensor: torch.Tensor, read: places.Frames, made: places.Frames, suspicion: Suspicion
    ) -> None:
        if self._looks_like_update(tensor):
            _report_non_leaf(self.violations, UPDATED, made, read, MAY_BE_UNROLLED)
        else:
            _report_non_leaf(self.violations, NOT_RETAINED, made, read, suspicion)

    def _looks_like_update(self, tensor: torch.Tensor) -> bool:
        """Whether it is computed from a gradient and one leaf of its own shape. That only picks the question to ask."""
        if tensor not in self.from_gradients:
            return False
        leaves = [leaf_of(node) for node in itertools.islice(filter(is_leaf, walk([node_of(tensor)])), 2)]
        with torch_api.unobserved():
            return len(leaves) == 1 and leaves[0].shape == tensor.shape

    def _explain(self, tensor: torch.Tensor, read: places.Frames, name: str) -> None:
        mark = mark_behind(tensor)
        bit = self.ledger.mask([tensor])
        clears = [each for each in self.trace.log.events if isinstance(each, Clear) and each.weights & bit]
        last_backward = self.history.last_backward
        ways = self.cutoffs.ways(self.cutoffs.weights.bit(tensor), self.cutoffs.in_losses)

        if mark and mark.visit and not tensor.retains_grad:
            suspicion = MAY_BE_CARRIED if tensor in self.from_gradients else PROVEN
            self._report_not_retained(tensor, read, mark.operation.frames, suspicion)
        elif (made := self.from_gradients.get(tensor)) and (not mark or self._looks_like_update(tensor)):
            self._report(NOT_THERE, read, "the update has made a new tensor, which has no gradient", {"made": made})
        elif last_backward is None or (mark and not mark.visit):
            self._report(NOT_THERE, read, f"no backward has reached `{name}` yet")
        elif clears and clears[-1].clock > last_backward.clock:
            self._report(NOT_THERE, read, f"the gradient of `{name}` has been cleared", {"cleared": clears[-1].place})
        elif ways and all(cutoff.can_be_lifted for cutoff in ways[0]):
            stacks: dict[Role, places.Frames] = {"cut": ways[0][0].frames, "used": read}
            intervention = (LIFT, *(cutoff.key for cutoff in ways[0]))
            self.violations.add(NOT_REACHED, intervention, stacks, {"cuts": sites_of(ways[0])}, suspicion=MAY_STAY)
        elif ways:
            self._report(NOT_THERE, read, f"the loss is cut off from `{name}`", {"cut": ways[0][0].frames})
        elif self.cutoffs.weights.bit(tensor):
            reason = "is not used by the loss" if tensor.requires_grad else "is frozen"
            self._report(NOT_TRAINED, read, f"`{name}` {reason}")
        else:
            reason = "is not used by the loss" if tensor.requires_grad else "does not require grad"
            self._report(NOT_THERE, read, f"`{name}` {reason}", {"made": self.history.storage(tensor).made_leaf})

    def _report(self, kind: Kind, read: places.Frames, detail: str, more: Any = None) -> None:
        facts: dict[Fact, Any] = {"detail": detail}
        intervention = (kind, places.key(read[:1]))
        self.violations.add(kind, intervention, {"used": read, **(more or {})}, None, facts, MAY_NEED_ONE)


class Retaining(Intervener):
    """Retains the gradients, and reports a tensor again if its graph reaches back past an earlier backward."""

    names = (NOT_RETAINED,)

    def on_operation(self, call: Call) -> None:
        if call.is_tracked and self._is_planned(call.operation.frames):
            self.keep_awake()
            for result in filter(node_of, call.results):
                result.retain_grad()
                self._look_back(node_of(result), call.operation.frames)

    def read_gradient(self, tensor: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """A tensor that one `backward()` reaches again and again serves as a weight, whose update may come later."""
        mark = mark_behind(tensor)
        if mark and mark.visit and mark.last_visit and mark.last_visit is not mark.visit:
            made = mark.operation.frames
            if mark.last_visit.frames == mark.visit.frames and self._is_planned(made):
                _report_non_leaf(self.violations, NOT_RETAINED, made, (), MAY_BE_CARRIED)
        return gradient

    def _is_planned(self, made: places.Frames) -> bool:
        return [places.exact_key(made[:1])] in self.planned(NOT_RETAINED)

    def _look_back(self, top: Node, made: places.Frames) -> None:
        # A recurrence comes here at every turn, and its graph is walked once between two backward passes.
        search = (self.history.last_backward, made)
        for node in walk([top], lambda node: not is_leaf(node) and node.metadata.get("safegrad_search") != search):
            node.metadata["safegrad_search"] = search
            mark = mark_of(node)
            if mark is None or not mark.visit:
                continue
            if mark.operation.frames == made:
                _report_non_leaf(self.violations, UPDATED, made, (), MAY_BE_UNROLLED)
                return
            _report_non_leaf(self.violations, NOT_RETAINED, made, (), MAY_BE_CARRIED)


class Renewing(Intervener):
    names = (UPDATED,)

    def run_operation(self, call: Call, run: Callable[[Call], Any]) -> Any:
        result = run(call)
        if [places.exact_key(call.operation.frames[:1])] not in self.planned(UPDATED):
            return result
        self.keep_awake()
        # After `w.clamp_(-1, 1)`, the program goes on with `w`, and not with the result.
        is_kept = call.targets() and torch_api.base_of(result) is result
        return (result.detach_() if is_kept else result.detach()).requires_grad_()


class PassingOver(Intervener):
    """In one function, a weight without a gradient seems to have zeros, and keeps having none whatever is assigned."""

    names = (NOT_TRAINED,)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.functions: set[Any] = set()

    def read_gradient(self, tensor: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
        frames = places.here()[:1]
        if gradient is None and [places.key(frames)] in self.planned(NOT_TRAINED):
            self.functions.add(frames[0][0])
        if gradient is not None or not self._applies() or "None" in places.key(frames):
            return gradient
        self.keep_awake()
        with torch_api.unobserved():
            return torch.zeros_like(tensor)

    def assign(self, attribute: str, tensor: torch.Tensor, value: Any) -> Any:
        return None if attribute == "grad" and self._applies() and tensor.grad is None else value

    def _applies(self) -> bool:
        return any(code in self.functions for code, _, _ in places.here()[:1])


def _is_trained_leaf(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and node_of(tensor) is None


def _report_non_leaf(
    violations: ViolationLog, kind: Kind, made: places.Frames, read: places.Frames, suspicion: Suspicion
) -> None:
    stacks: dict[Role, places.Frames] = {"made": made, "used": read}
    violations.add(kind, (kind, places.exact_key(made[:1])), stacks, suspicion=suspicion, place=suspicion)


OBSERVERS = (AbsentGradients, Retaining, Renewing, PassingOver)
