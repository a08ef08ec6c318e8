"""The legal write: a write that autograd refuses is done in a way that it allows, with the same values and aliases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...probe import places, torch_api
from ...probe.failures import kind_of
from ...probe.log.history import Operation, before, map_tensors, mark_behind, sites, tensors_in
from ...probe.observer import BackwardCall, Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.protocol import RecordedSite
from ...probe.vocabulary import Fact, Kind, Role, SiteRole
from .inference import Inference
from .leaf_writes import LeafWrites
from .rule import CAPTURED, EXPANDED, FUNCTION_VIEW, INFERENCE, LEAF, OUT, UNBATCHED, UNTRACKED_VIEW, VIEW
from .segments import watch_segments
from .stand_ins import StandIn, StandIns
from .unbatched import UnbatchedWrites
from .untracked_views import UntrackedViews

SPLITTING = ("unbind", "chunk", "split")
# These give several views too, each as if from a call of its own.
SLICING = ("tensor_split", "hsplit", "vsplit", "dsplit")
REFUSED_WRITES = (LEAF, VIEW, FUNCTION_VIEW, UNTRACKED_VIEW, EXPANDED)
EXPANDING = ("expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid")


class LegalWrites(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.stand_ins = StandIns()
        self.unbatched = UnbatchedWrites(self.faults, self.stand_ins)
        self.untracked = UntrackedViews(self.faults)
        self.scratch_leaves: list[torch.Tensor] = []
        self.leaf_writes = LeafWrites(self.faults, self.ledger)
        # For a view that came with others from one call: that call, and the view's version then.
        self.split_views = WeakIdKeyDictionary()
        # In real training: where each view got its restriction.
        self.restricted_views: torch_api.ByIdentity[places.Frames] = torch_api.ByIdentity()
        self.inference = Inference(self.history, self.faults)

    def install(self, patches: Patches) -> None:
        if "legal-write" in self.interventions:
            watch_segments(patches, self.history)
            self.stand_ins.install(patches)
            self.unbatched.install(patches)
        if "copy-function-views" in self.interventions:
            self._copy_function_views(patches)
        if "inference-as-no-grad" in self.interventions:
            self.inference.install(patches)

    def run_operation(self, call: Call, run: Callable[[Call], Any]) -> Any:
        if call.is_in_step and "legal-write" not in self.interventions and not self.trace.is_live:
            return run(call)
        if self.stand_ins.by_base:
            call = self.stand_ins.applied_to(call)
        if self.untracked.detached or self.untracked.writes:
            call = self.untracked.applied_to(call)
        try:
            result = run(call)
        except RuntimeError as error:
            kind = UNBATCHED if self.unbatched.explains(error, call) else kind_of(error)
            if self.trace.is_live and kind in REFUSED_WRITES and call.targets():
                self._report_refusal(kind, call)
            elif self.trace.is_live and kind == VIEW:
                self._report_outdated_view(call)
            if "legal-write" not in self.interventions or not self._can_make_legal(kind):
                raise
        else:
            return self._writable(result, call.operation)
        if kind == OUT:
            return self._copy_into_out(call)
        return self._write_legally(call, kind)

    def _report_refusal(self, kind: Kind, call: Call) -> None:
        write, target = call.operation, call.targets()[0]
        base = torch_api.base_of(target)
        mark = mark_behind(target)
        made = mark.operation.frames if mark else self.history.storage(base).made_leaf
        made = self.restricted_views.get(target) or made
        facts: dict[Fact, Any] = {}
        if base.is_leaf and base.requires_grad and kind in (LEAF, UNTRACKED_VIEW):
            kind = LEAF
            doubts = len(self.faults.record["doubts"])
            reading = self.leaf_writes.reading(base, call.inputs[1:], write)
            # Weights are initialised before their optimizer is built. A later write may be a part of the forward pass.
            is_before_training = id(base) in self.trace.recorder.owners and not self.trace.ledger.has_had_gradient(base)
            is_disputed = is_before_training or len(self.faults.record["doubts"]) > doubts
            if reading != "update" or not is_disputed:
                facts["reading"] = reading
        self.faults.add(kind, None, {"made": made, "written": write.frames, "module": write.module}, facts=facts)

    def _report_outdated_view(self, call: Call) -> None:
        """torch refuses to read such a view after a write to its base, as by a step."""
        for view in call.inputs:
            made, writes = self.restricted_views.get(view), self.history.storage(view).writes
            if made and writes:
                write, used = writes[-1], call.operation.frames
                stacks: dict[Role, places.Frames] = {"made": made, "written": write.frames, "used": used}
                self.faults.add(VIEW, None, stacks, facts={"writer": write.name})
                return

    def _can_make_legal(self, kind: Kind) -> bool:
        if kind == UNBATCHED:
            return bool(self.unbatched.running)
        return kind in (LEAF, CAPTURED, OUT, UNTRACKED_VIEW)

    def _copy_into_out(self, call: Call) -> Any:
        frames = call.operation.frames
        self.faults.add(OUT, frames[:1], {"written": frames})
        options = dict(call.kwargs)
        out = options.pop("out")
        computed = call.function(*call.args, **options)
        for target, value in zip(tensors_in(out), tensors_in(computed)):
            target.copy_(value)
        return out

    def _write_legally(self, call: Call, kind: Kind) -> Any:
        write = call.operation
        target, *others = tensors_in([*call.args, *call.kwargs.values()])
        base = torch_api.base_of(target)
        if kind == UNBATCHED:
            self.unbatched.admit(write, base, others)
            return self.stand_ins.applied_to(call).run()
        if kind == UNTRACKED_VIEW:
            if not (base.is_leaf and base.requires_grad):
                self.untracked.admit(write, target)
                return self.untracked.applied_to(call).run()
            kind = LEAF

        reading = "copy" if kind == CAPTURED else self.leaf_writes.reading(base, others, write)
        stacks: dict[Role, places.Frames] = {
            "made": self.history.storage(base).made_leaf,
            "written": write.frames,
            "module": write.module,
        }
        key = (write.frames[:1], write.module[:1])
        self.faults.add(kind, key, stacks, facts={"reading": reading})

        if reading == "update":
            with torch.no_grad():
                return call.run()
        self.stand_ins.add(StandIn(base, base.clone(), is_scratch=reading == "scratch"))
        return self.stand_ins.applied_to(call).run()

    def _writable(self, result: Any, operation: Operation) -> Any:
        if "own-memory" in self.interventions and operation.name in EXPANDING:
            return map_tensors(_own_memory, result)
        if "legal-write" in self.interventions and isinstance(result, (tuple, list)) and torch.is_grad_enabled():
            return map_tensors(_single_view, result)
        return result

    def after_backward(self, backward: BackwardCall) -> None:
        self.scratch_leaves += self.stand_ins.release()
        self.untracked.writes.clear()
        self.trace.recorder.ignored = {id(leaf) for leaf in self.scratch_leaves}

    def on_operation(self, call: Call) -> None:
        """Marks the tensors that the program itself could not have written to, and reports writes to them."""
        operation = call.operation
        # `jvp` writes to the memory of its primals.
        targets = call.inputs if operation.name == "_make_dual" else call.written[:1]
        for tensor in targets:
            self._check_write(tensor, operation)
        if "legal-write" in self.interventions and torch.is_grad_enabled():
            self._note_split_views(operation, call.inputs, call.results)
        if "legal-write" in self.interventions and operation.is_view:
            self.untracked.note_views(call)
        if self.unbatched.running:
            self.unbatched.note(call)
        if self.trace.is_live and operation.is_view and call.inputs[0].requires_grad:
            is_restricting = operation.name in SPLITTING or len(call.results) > 1 or not torch.is_grad_enabled()
            if origin := self.restricted_views.get(call.inputs[0]) or (is_restricting and operation.frames):
                for view in call.results:
                    self.restricted_views[view] = origin

        if self.inference.depth or (self.trace.is_live and torch.is_inference_mode_enabled()):
            self._restrict_new_storages(call, INFERENCE)
        elif operation.name in EXPANDING:
            self._restrict_new_storages(call, EXPANDED)
        if "inference-as-no-grad" in self.interventions:
            self.inference.note(operation, call.inputs)

    def _check_write(self, tensor: torch.Tensor, write: Operation) -> None:
        restriction = self.history.storage(tensor).restriction
        if restriction is None:
            return
        kind, made = restriction
        if self._would_refuse(kind, tensor):
            self._report(kind, made, write, tensor)

    def _would_refuse(self, restriction: Kind, tensor: torch.Tensor) -> bool:
        if restriction == INFERENCE:
            return not self.inference.depth and not torch.is_inference_mode_enabled()
        if restriction == FUNCTION_VIEW:
            return tensor.requires_grad and torch.is_grad_enabled()
        return restriction in (EXPANDED, LEAF)

    def _restrict_new_storages(self, call: Call, kind: Kind) -> None:
        sources = {torch_api.address(tensor) for tensor in call.inputs}
        for result in call.results:
            if torch_api.address(result) not in sources:
                self.history.storage(result).restriction = (kind, call.operation)

    def _note_split_views(self, operation: Operation, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        origin = None
        for tensor in inputs:
            if tensor in self.split_views:
                origin, version = self.split_views[tensor]
                writes = self.history.storage(tensor).writes
                if tensor.requires_grad and torch_api.version(tensor) != version and writes:
                    self._report(VIEW, origin, writes[-1], tensor)

        # A view of such a view is restricted like it.
        is_split = operation.name in SPLITTING or (len(results) > 1 and operation.name not in SLICING)
        if operation.is_view and (origin or is_split):
            for result in results:
                if torch_api.base_of(result) is not result:
                    self.split_views[result] = (origin or operation, torch_api.version(result))

    def _report(self, kind: Kind, made: Operation, write: Operation, tensor: torch.Tensor) -> None:
        reads = self.history.storage(tensor).reads
        found: dict[SiteRole, list[RecordedSite]] = {
            "sources": sites(before(reads, made.clock, most=2)),
            "reads": sites(before(reads, write.clock)),
        }
        stacks: dict[Role, places.Frames] = {
            "made": made.frames,
            "written": write.frames,
            "module": write.module,
        }
        self.faults.add(kind, (made.frames[:1], write.frames[:1]), stacks, found, {"writer": write.name})

    def _copy_function_views(self, patches: Patches) -> None:
        # The descriptor, so that it can be bound to each subclass.
        apply = vars(torch.autograd.Function)["apply"]
        wrapped = set()

        def copying_apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            if kind not in wrapped:
                wrapped.add(kind)
                patches.replace(kind, "forward", staticmethod(self._copying(kind.forward)))
            return apply.__get__(None, kind)(*args, **kwargs)

        patches.replace(torch.autograd.Function, "apply", classmethod(copying_apply))

    def _copying(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """A Function's forward that returns a copy where it returned a view, or an input as it is."""

        @functools.wraps(forward)
        def copying(*args: Any, **kwargs: Any) -> Any:
            inputs = [(tensor, torch_api.version(tensor)) for tensor in tensors_in(args)]

            def copy_view(output: torch.Tensor) -> torch.Tensor:
                is_view = torch_api.base_of(output) is not output
                if not is_view and not _is_unchanged_input(output, inputs):
                    return output
                copy = output.clone()
                made = Operation("apply", places.here())
                self.history.storage(copy).restriction = (FUNCTION_VIEW, made)
                return copy

            return map_tensors(copy_view, forward(*args, **kwargs))

        return copying

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        self.inference.before_step(parameters)

    def finish(self) -> None:
        owned = self.trace.recorder.owners  # the ids of the parameters that optimizers hold
        self.leaf_writes.finish(owned)
        self.inference.finish(set(owned) - self.ledger.trained())
        if any(self.ledger.is_trained(leaf) for leaf in self.scratch_leaves):
            reason = "a tensor that is trained is also filled with values that have a graph"
            self.faults.doubt(reason, "copy")


def _is_unchanged_input(output: torch.Tensor, inputs: list[tuple[torch.Tensor, int]]) -> bool:
    """`inputs` has each with its version before the forward."""
    return any(output is tensor and torch_api.version(output) == old for tensor, old in inputs)


def _own_memory(tensor: torch.Tensor) -> torch.Tensor:
    dimensions = zip(tensor.stride(), tensor.shape)
    overlaps = any(stride == 0 and size > 1 for stride, size in dimensions)
    return tensor.clone() if overlaps else tensor


def _single_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same view, as the only result of a call of its own."""
    base = torch_api.base_of(tensor)
    if base is tensor:
        return tensor
    return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


OBSERVERS = (LegalWrites,)
