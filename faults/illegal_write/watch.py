"""The legal write: a write that autograd refuses is done in a way that it allows, with the same values and aliases."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...probe import places, torch_api
from ...probe.failures import kind_of
from ...probe.protocol import Aid
from ...probe.recording import holders
from ...probe.recording.graph import Graph
from ...probe.tracing.fault_log import Faults
from ...probe.tracing.history import History, Operation, before, map_tensors, sites, tensors_in
from ...probe.tracing.ledger import Ledger
from .inference import Inference

PROJECTIONS = ("clamp_", "clamp_min_", "clamp_max_", "clip_")
SPLITTING = ("unbind", "chunk", "split")
EXPANDING = ("expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid")


class LegalWrites:
    def __init__(self, aids: Collection[Aid], history: History, faults: Faults, ledger: Ledger) -> None:
        self.aids, self.history, self.faults, self.ledger = aids, history, faults, ledger
        # Until the next backward, these copies take the place of tensors that cannot be written to.
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor, bool]] = {}
        self.scratch_leaves: list[torch.Tensor] = []
        self.initialised: dict[tuple[Any, int], tuple[torch.Tensor, Operation]] = {}
        # Weights that were written from another model's, as a target network's are.
        self.copied: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor, Operation]] = {}
        self.descended: dict[int, Operation] = {}  # weights that were written right after `autograd.grad`
        self.split_views = WeakIdKeyDictionary()
        self.inference = Inference(history, faults)

    def install(self) -> None:
        if "function-views" in self.aids:
            self._copy_function_views()
        if "inference" in self.aids:
            self.inference.install()

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, operation: Operation) -> Any:
        if self.stand_ins:
            args, kwargs = map_tensors(self._stand_in, (args, kwargs))
        try:
            result = function(*args, **kwargs)
        except RuntimeError as error:
            kind = kind_of(error)
            if "legal" not in self.aids or kind not in ("leaf", "captured", "out"):
                raise
        else:
            return self._writable(result, operation)
        if kind == "out":
            self.faults.add(kind, operation.frames[:1], {"written": operation.frames})
            computed = function(*args, **{name: value for name, value in kwargs.items() if name != "out"})
            for target, value in zip(tensors_in(kwargs["out"]), tensors_in(computed)):
                target.copy_(value)
            return kwargs["out"]
        target, *others = tensors_in([*args, *kwargs.values()])
        base = torch_api.base_of(target)
        reading = "copy" if kind == "captured" else self._reading(base, others, operation)
        stacks = {"made": self.history.storage(base).made_leaf, "written": operation.frames, "module": operation.module}
        self.faults.add(kind, (operation.frames[:1], operation.module[:1]), stacks, reading=reading)
        if reading == "update":
            with torch.no_grad():
                return function(*args, **kwargs)
        self.stand_ins[id(base)] = (base, base.clone(), reading == "scratch")
        args, kwargs = map_tensors(self._stand_in, (args, kwargs))
        return function(*args, **kwargs)

    def _writable(self, result: Any, operation: Operation) -> Any:
        if "expanded" in self.aids and operation.name in EXPANDING:
            return map_tensors(_own_memory, result)
        if "legal" in self.aids and isinstance(result, (tuple, list)) and torch.is_grad_enabled():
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

    def after_backward(self) -> None:
        for base, copy, is_scratch in self.stand_ins.values():
            if is_scratch:
                base.data.copy_(copy.detach())
                self.scratch_leaves.append(base)
        self.stand_ins.clear()

    def note(
        self, operation: Operation, inputs: list[torch.Tensor], results: list[torch.Tensor], written: list[torch.Tensor]
    ) -> None:
        """Marks the tensors that the unaided program could not have written to, and reports writes to them."""
        for tensor in inputs if operation.name == "_make_dual" else written:
            kind, made = self.history.storage(tensor).restriction or ("", operation)
            is_tracked = tensor.requires_grad and torch.is_grad_enabled()
            if (
                kind == "expanded"
                or (kind == "inference" and not self.inference.depth)
                or (kind == "function-view" and is_tracked)
            ):
                self._report(kind, made, operation, tensor)
        if "legal" in self.aids and torch.is_grad_enabled():
            self._note_split_views(operation, inputs, results)
        sources = {torch_api.address(tensor) for tensor in inputs}
        for result in results:
            if torch_api.address(result) not in sources:
                if self.inference.depth:
                    self.history.storage(result).restriction = ("inference", operation)
                elif operation.name in EXPANDING:
                    self.history.storage(result).restriction = ("expanded", operation)
        if "inference" in self.aids:
            self.inference.note(operation, inputs)

    def _note_split_views(self, operation: Operation, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        origin = None
        for tensor in inputs:
            if tensor in self.split_views:
                origin, version = self.split_views[tensor]
                writes = self.history.storage(tensor).writes
                if tensor.requires_grad and torch_api.version(tensor) != version and writes:
                    self._report("view", origin, writes[-1], tensor)
        if operation.is_view and (origin or len(results) > 1 or operation.name in SPLITTING):
            for result in results:
                if torch_api.base_of(result) is not result:
                    self.split_views[result] = (origin or operation, torch_api.version(result))

    def _report(self, kind: str, made: Operation, write: Operation, tensor: torch.Tensor) -> None:
        reads = self.history.storage(tensor).reads
        found = {"sources": sites(before(reads, made.clock, most=2)), "reads": sites(before(reads, write.clock))}
        stacks = {"made": made.frames, "written": write.frames, "module": write.module}
        self.faults.add(kind, (made.frames[:1], write.frames[:1]), stacks, found)

    def _copy_function_views(self) -> None:
        apply, wrapped = vars(torch.autograd.Function)["apply"].__func__, set()

        def copying_apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            if kind not in wrapped:
                wrapped.add(kind)
                kind.forward = staticmethod(self._copying(kind.forward))
            return apply(kind, *args, **kwargs)

        torch.autograd.Function.apply = classmethod(copying_apply)  # pyright: ignore[reportAttributeAccessIssue]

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
                self.history.storage(copy).restriction = ("function-view", Operation("apply", places.here()))
                return copy

            return map_tensors(copy_view, forward(*args, **kwargs))

        return copying

    def finish(self, owned: Collection[int]) -> None:
        """`owned` has the ids of the parameters that optimizers hold."""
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
