"""The legal write: a write that autograd refuses is done in a way that it allows, with the same values and aliases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...probe import places, torch_api
from ...probe.failures import kind_of
from ...probe.observer import BackwardCall, Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.protocol import Kind, RecordedSite, Role, SiteRole
from ...probe.tracing.history import Operation, before, map_tensors, sites, tensors_in
from .inference import Inference
from .leaf_writes import LeafWrites
from .rule import CAPTURED, EXPANDED, FUNCTION_VIEW, INFERENCE, LEAF, OUT, VIEW

SPLITTING = ("unbind", "chunk", "split")
EXPANDING = ("expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid")


class StandIn(NamedTuple):
    """Until the next backward, a copy takes the place of a tensor that cannot be written to."""

    base: torch.Tensor
    copy: torch.Tensor
    is_scratch: bool  # whether the tensor then takes the copy's values


class LegalWrites(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.stand_ins: dict[int, StandIn] = {}  # by the id of the base
        self.scratch_leaves: list[torch.Tensor] = []
        self.leaf_writes = LeafWrites(self.faults, self.ledger)
        # For a view that came with others from one call: that call, and the view's version then.
        self.split_views = WeakIdKeyDictionary()
        self.inference = Inference(self.history, self.faults)

    def install(self, patches: Patches) -> None:
        if "copy-function-views" in self.aids:
            self._copy_function_views(patches)
        if "inference-as-no-grad" in self.aids:
            self.inference.install(patches)

    def run_operation(self, call: Call, run: Callable[[Call], Any]) -> Any:
        if call.is_in_step and "legal-write" not in self.aids:
            return run(call)
        if self.stand_ins:
            call = self._with_stand_ins(call)
        try:
            result = run(call)
        except RuntimeError as error:
            kind = kind_of(error)
            if "legal-write" not in self.aids or kind not in (LEAF, CAPTURED, OUT):
                raise
        else:
            return self._writable(result, call.operation)
        if kind == OUT:
            return self._copy_into_out(call)
        return self._write_legally(call, kind)

    def _with_stand_ins(self, call: Call) -> Call:
        """Another call, so that the other observers still see the program's own tensors."""
        args, kwargs = map_tensors(self._stand_in, (call.args, call.kwargs))
        return Call(call.operation, call.function, args, kwargs)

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
        self.stand_ins[id(base)] = StandIn(base, base.clone(), is_scratch=reading == "scratch")
        return self._with_stand_ins(call).run()

    def _writable(self, result: Any, operation: Operation) -> Any:
        if "own-memory" in self.aids and operation.name in EXPANDING:
            return map_tensors(_own_memory, result)
        if "legal-write" in self.aids and isinstance(result, (tuple, list)) and torch.is_grad_enabled():
            return map_tensors(_single_view, result)
        return result

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        stand_in = self.stand_ins.get(id(torch_api.base_of(tensor)))
        if stand_in is None:
            return tensor
        if stand_in.base is tensor:
            return stand_in.copy
        # The same view, of the copy.
        offset = tensor.storage_offset() - stand_in.base.storage_offset()
        return stand_in.copy.as_strided(tensor.shape, tensor.stride(), offset)

    def after_backward(self, backward: BackwardCall) -> None:
        for base, copy, is_scratch in self.stand_ins.values():
            if is_scratch:
                base.data.copy_(copy.detach())
                self.scratch_leaves.append(base)
        self.stand_ins.clear()
        self.trace.recorder.ignored = {id(leaf) for leaf in self.scratch_leaves}

    def on_operation(self, call: Call) -> None:
        """Marks the tensors that the unaided program could not have written to, and reports writes to them."""
        operation = call.operation
        # `jvp` writes to the memory of its primals.
        targets = call.inputs if operation.name == "_make_dual" else call.written[:1]
        for tensor in targets:
            self._check_write(tensor, operation)
        if "legal-write" in self.aids and torch.is_grad_enabled():
            self._note_split_views(operation, call.inputs, call.results)

        if self.inference.depth:
            self._restrict_new_storages(call, INFERENCE)
        elif operation.name in EXPANDING:
            self._restrict_new_storages(call, EXPANDED)
        if "inference-as-no-grad" in self.aids:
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
            return not self.inference.depth
        if restriction == FUNCTION_VIEW:
            return tensor.requires_grad and torch.is_grad_enabled()
        return restriction == EXPANDED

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
        if operation.is_view and (origin or len(results) > 1 or operation.name in SPLITTING):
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
        self.faults.add(kind, (made.frames[:1], write.frames[:1]), stacks, found)

    def _copy_function_views(self, patches: Patches) -> None:
        # Unbound, so that it can be called for each subclass.
        apply = vars(torch.autograd.Function)["apply"].__func__
        wrapped = set()

        def copying_apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            if kind not in wrapped:
                wrapped.add(kind)
                patches.replace(kind, "forward", staticmethod(self._copying(kind.forward)))
            return apply(kind, *args, **kwargs)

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


OBSERVER = LegalWrites
