"""The legal write: a write that autograd refuses is done in a way that it allows, with the same values and aliases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...probe import places, torch_api
from ...probe.failures import kind_of
from ...probe.observer import BackwardCall, Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.protocol import Kind, Role, Site, SiteRole
from ...probe.recording import holders
from ...probe.recording.graph import Graph
from ...probe.tracing.history import Operation, before, map_tensors, sites, tensors_in
from .inference import Inference
from .rule import CAPTURED, EXPANDED, FUNCTION_VIEW, INFERENCE, LEAF, OUT, VIEW

PROJECTIONS = ("clamp_", "clamp_min_", "clamp_max_", "clip_")
SPLITTING = ("unbind", "chunk", "split")
EXPANDING = ("expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid")


class LegalWrites(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        # Until the next backward, these copies take the place of tensors that cannot be written to.
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor, bool]] = {}
        self.scratch_leaves: list[torch.Tensor] = []
        self.initialised: dict[tuple[Any, int], tuple[torch.Tensor, Operation]] = {}
        # Weights that were written from another model's, as a target network's are.
        self.copied: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor, Operation]] = {}
        self.descended: dict[int, Operation] = {}  # weights that were written right after `autograd.grad`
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
        reading = "copy" if kind == CAPTURED else self._reading(base, others, write)
        stacks: dict[Role, places.Frames] = {
            "made": self.history.storage(base).made_leaf,
            "written": write.frames,
            "module": write.module,
        }
        self.faults.add(kind, (write.frames[:1], write.module[:1]), stacks, facts={"reading": reading})
        if reading == "update":
            with torch.no_grad():
                return call.run()
        self.stand_ins[id(base)] = (base, base.clone(), reading == "scratch")
        return self._with_stand_ins(call).run()

    def _writable(self, result: Any, operation: Operation) -> Any:
        if "own-memory" in self.aids and operation.name in EXPANDING:
            return map_tensors(_own_memory, result)
        if "legal-write" in self.aids and isinstance(result, (tuple, list)) and torch.is_grad_enabled():
            return map_tensors(_single_view, result)
        return result

    def _reading(self, leaf: torch.Tensor, others: list[torch.Tensor], write: Operation) -> str:
        """Whether a write to a leaf is an "update" outside autograd, or computes on a "copy" or a "scratch" tensor."""
        at = f"the write at {places.describe(write.frames)}"
        sources = [other for other in Graph([t for t in others if t.requires_grad]).leaves if other is not leaf]
        carries_gradient, is_parameter = bool(sources), isinstance(leaf, torch.nn.Parameter)
        is_from_a_twin = [(type(source), source.dim()) for source in sources] == [(torch.nn.Parameter, leaf.dim())]
        if is_parameter and is_from_a_twin and torch_api.module_depth() == 0:
            self.copied[id(leaf), id(sources[0])] = (leaf, sources[0], write)
            return "update"
        if len(names := holders.names_on_this_line(leaf)) > 1:
            self.faults.doubt(
                f"in {at}, `{names[0]}` and `{names[1]}` are one tensor, so a copy may be missing", "copy"
            )
        if self.ledger.was_returned(leaf):
            self.descended[id(leaf)] = write
        earlier = self.initialised.get((write.frames[:1], id(leaf)))
        if self.ledger.has_had_gradient(leaf) and torch_api.module_depth() == 0:
            if carries_gradient:
                self.faults.doubt(
                    f"{at} updates a leaf with a value that has a graph, which `no_grad` would lose", "copy"
                )
            elif earlier and write.name not in PROJECTIONS:
                self.faults.doubt(f"{at} comes before each forward: it may be an update or part of the loss", "copy")
            return "update"
        if carries_gradient:
            return "copy" if is_parameter else "scratch"
        if torch_api.module_depth() and not is_parameter:
            return "copy"
        if torch_api.module_depth():
            self.faults.doubt(f"{at} changes a parameter in a forward: it may be an update or part of the loss", "copy")
        self.initialised[write.frames[:1], id(leaf)] = (leaf, write)
        return "update"

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        base, copy, _ = self.stand_ins.get(id(torch_api.base_of(tensor)), (None, tensor, False))
        if base is None or base is tensor:
            return copy
        return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset())

    def after_backward(self, backward: BackwardCall) -> None:
        for base, copy, is_scratch in self.stand_ins.values():
            if is_scratch:
                base.data.copy_(copy.detach())
                self.scratch_leaves.append(base)
        self.stand_ins.clear()
        self.trace.recorder.ignored = {id(leaf) for leaf in self.scratch_leaves}

    def on_operation(self, call: Call) -> None:
        """Marks the tensors that the unaided program could not have written to, and reports writes to them."""
        operation, inputs, results = call.operation, call.inputs, call.results
        # `jvp` writes to the memory of its primals.
        for tensor in inputs if operation.name == "_make_dual" else call.written[:1]:
            restriction = self.history.storage(tensor).restriction
            if restriction is None:
                continue
            kind, made = restriction
            is_tracked = tensor.requires_grad and torch.is_grad_enabled()
            if (
                kind == EXPANDED
                or (kind == INFERENCE and not self.inference.depth)
                or (kind == FUNCTION_VIEW and is_tracked)
            ):
                self._report(kind, made, operation, tensor)
        if "legal-write" in self.aids and torch.is_grad_enabled():
            self._note_split_views(operation, inputs, results)
        sources = {torch_api.address(tensor) for tensor in inputs}
        for result in results:
            if torch_api.address(result) not in sources:
                if self.inference.depth:
                    self.history.storage(result).restriction = (INFERENCE, operation)
                elif operation.name in EXPANDING:
                    self.history.storage(result).restriction = (EXPANDED, operation)
        if "inference-as-no-grad" in self.aids:
            self.inference.note(operation, inputs)

    def _note_split_views(self, operation: Operation, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        origin = None
        for tensor in inputs:
            if tensor in self.split_views:
                origin, version = self.split_views[tensor]
                writes = self.history.storage(tensor).writes
                if tensor.requires_grad and torch_api.version(tensor) != version and writes:
                    self._report(VIEW, origin, writes[-1], tensor)
        if operation.is_view and (origin or len(results) > 1 or operation.name in SPLITTING):
            for result in results:
                if torch_api.base_of(result) is not result:
                    self.split_views[result] = (origin or operation, torch_api.version(result))

    def _report(self, kind: Kind, made: Operation, write: Operation, tensor: torch.Tensor) -> None:
        reads = self.history.storage(tensor).reads
        found: dict[SiteRole, list[Site]] = {
            "sources": sites(before(reads, made.clock, most=2)),
            "reads": sites(before(reads, write.clock)),
        }
        stacks: dict[Role, places.Frames] = {"made": made.frames, "written": write.frames, "module": write.module}
        self.faults.add(kind, (made.frames[:1], write.frames[:1]), stacks, found)

    def _copy_function_views(self, patches: Patches) -> None:
        apply, wrapped = vars(torch.autograd.Function)["apply"].__func__, set()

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
                is_unchanged_input = any(
                    output is tensor and torch_api.version(output) == old for tensor, old in inputs
                )
                if torch_api.base_of(output) is output and not is_unchanged_input:
                    return output
                copy = output.clone()
                self.history.storage(copy).restriction = (FUNCTION_VIEW, Operation("apply", places.here()))
                return copy

            return map_tensors(copy_view, forward(*args, **kwargs))

        return copying

    def finish(self) -> None:
        owned = self.trace.recorder.owners  # the ids of the parameters that optimizers hold
        for leaf, source, write in self.copied.values():
            is_trained = self.ledger.is_trained
            follows_the_source = is_trained(source) and id(leaf) not in owned and not is_trained(leaf)
            source_is_constant = bool(owned) and id(source) not in owned and not is_trained(source)
            if not follows_the_source and not source_is_constant:
                at = places.describe(write.frames)
                self.faults.doubt(f"the write at {at} may be meant to pass gradients to the weights it reads", "copy")
        for leaf, write in self.initialised.values():
            if not isinstance(leaf, torch.nn.Parameter) and not self.ledger.is_trained(leaf):
                at = places.describe(write.frames)
                self.faults.doubt(
                    f"the write at {at} may set up the input, or be a part of what is differentiated", "copy"
                )
        for at in (places.describe(write.frames) for leaf, write in self.descended.items() if leaf in owned):
            self.faults.doubt(
                f"an optimizer trains what {at} writes to, so that may be an inner step on a copy", "copy"
            )
        self.inference.finish(set(owned) - self.ledger.trained())
        if any(self.ledger.is_trained(leaf) for leaf in self.scratch_leaves):
            self.faults.doubt("a tensor that is trained is also filled with values that have a graph", "copy")


def _own_memory(tensor: torch.Tensor) -> torch.Tensor:
    overlaps = any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape))
    return tensor.clone() if overlaps else tensor


def _single_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same view, as the only result of a call of its own."""
    base = torch_api.base_of(tensor)
    return tensor if base is tensor else base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


OBSERVER = LegalWrites
