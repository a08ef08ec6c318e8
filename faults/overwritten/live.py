"""Notices overwritten tensors in real training, where autograd has to save, check and free them as it always does.

Saved-tensor hooks would change all three. So after each operation this notes what its nodes have saved, without keeping
any of it, and looks again when a node is about to run.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...probe import places, torch_api
from ...probe.failures import SHAPE_AND_VERSIONS
from ...probe.log.history import Operation, extent, mark_of, node_of, tensors_in, unmarked
from ...probe.observer import BackwardCall, Call, Trace
from ...probe.patches import Patches
from ...probe.protocol import Fault
from ...probe.torch_api import Node
from ...probe.torch_facts import SELF_UPDATING
from .memory import fingerprint
from .recomputation import observe_recomputation
from .reporting import VERSION_ERROR, Overwrites, Victim

# Their gradients depend only on signs or on equality, which a write may well keep.
INSENSITIVE = ("relu", "relu_", "leaky_relu", "threshold", "abs", "clamp", "max", "min", "maximum", "minimum", "apply")
INFERENCE_ERROR = "Inference tensors cannot be saved for backward"


class Noted(NamedTuple):
    """A tensor as it was when a node saved it."""

    name: str  # in the node
    victim: Victim
    shape: torch.Size
    version: int
    positions: list[int]  # among the operation's tensors
    digest: int | None


class Inputs(NamedTuple):
    """Those of an operation, before it ran."""

    tensors: Sequence[torch.Tensor]
    addresses: list[int]
    versions: list[int]

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor]) -> Inputs:
        return cls(tensors, list(map(torch_api.address, tensors)), list(map(torch_api.version, tensors)))


class LiveOverwrites(Overwrites):
    needs = "live"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.hooks = torch_api.OpenHooks()
        self.before: tuple[Inputs, set[Node]] | None = None  # for the operation that has just run
        self.is_in_operation = False
        self.suspects: list[Noted] = []  # what torch may refuse, of the node that the backward has reached
        # Silent writes that the program may yet take back, each with the tensor and its old digest.
        self.unsettled: list[tuple[Fault, torch.Tensor, int | None]] = []

    def install(self, patches: Patches) -> None:
        self.patches = patches
        self.hooks.install(patches)
        patches.wrap(torch.autograd.Function, "apply", self._apply)
        observe_recomputation(patches, lambda: self.backward and self.trace.recorder.listener)

    def run_operation(self, call: Call, run: Callable[[Call], Any]) -> Any:
        if not call.is_tracked or torch_api.in_transform():
            return run(call)
        before = Inputs.of(call.inputs), set(map(node_of, call.inputs))
        self.is_in_operation = True
        try:
            with self._noting_inference(call.operation, call.inputs):
                result = run(call)
        finally:
            self.is_in_operation = False
        self.before = before
        return result

    def on_operation(self, call: Call) -> None:
        super().on_operation(call)
        before, self.before = self.before, None
        if before:
            inputs, older = before
            for node in unmarked(map(node_of, call.results), older):
                self._note(node, call.operation, inputs, call.results)

    def _apply(self, apply: Any, kind: type, /, *args: Any, **kwargs: Any) -> None:
        """A custom Function is no operation that a mode sees. It saves its tensors once its forward is over."""
        tensors = [tensor for tensor in tensors_in(args) if not torch_api.is_lazy(tensor)]
        with self._noting_inference(Operation("apply", places.here()), tensors):
            results = tensors_in(apply(kind, *args, **kwargs))
        # One that implements an operation is noted with that operation.
        if torch_api.in_transform() or self.is_in_operation:
            return
        for node in set(map(node_of, results)):
            if isinstance(node, torch.autograd.function.BackwardCFunction) and not mark_of(node):
                self._note(node, Operation("apply", places.here()), Inputs.of(tensors), results)

    @contextlib.contextmanager
    def _noting_inference(self, saver: Operation, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            refused = [tensor for tensor in inputs if INFERENCE_ERROR in str(error) and tensor.is_inference()]
            for tensor in refused[:1]:
                if restriction := self.history.storage(tensor).restriction:
                    self.report_inference(tensor, saver, restriction[1])
            raise

    def _note(self, node: Node, saver: Operation, inputs: Inputs, results: list[torch.Tensor]) -> None:
        if self.hooks.count > 0:
            # The program's own hooks, and those of checkpointing, are left alone.
            return
        if torch_api.hides_saved_tensors(node):
            # It may have saved any of these, and torch's message will tell which.
            saved = {**{f"input {n}": each for n, each in enumerate(inputs.tensors)}, "result": results[0]}
        else:
            saved = torch_api.saved_by(node)
        noted = [self._noted(name, tensor, saver, inputs, results) for name, tensor in saved.items()]
        if noted:
            node.register_prehook(self.patches.hook(functools.partial(self._before_node, noted)))

    def _noted(
        self, name: str, tensor: torch.Tensor, saver: Operation, inputs: Inputs, results: list[torch.Tensor]
    ) -> Noted:
        address = torch_api.address(tensor)
        positions = [position for position, other in enumerate(inputs.addresses) if other == address]
        is_result = address in map(torch_api.address, results)
        is_output = is_result and (not positions or name.startswith("result") or saver.name == "apply")
        # An operation in place may have overwritten the input that it saved.
        version = inputs.versions[positions[0]] if positions and not is_output else torch_api.version(tensor)
        victim = Victim(saver, self.history.storage(tensor), address, extent(tensor), is_output)
        shape = torch.Size() if tensor.is_nested else tensor.shape
        # The program cannot reach what an operation keeps to itself, such as the random state of cuDNN's RNN.
        is_private = not positions and not is_result and saver.name != "apply"
        return Noted(name, victim, shape, version, positions, None if is_private else _digest(tensor))

    def _before_node(self, noted: list[Noted], gradients: Any) -> None:
        if self.backward is None:
            return
        node = torch_api.running_node()
        saved = {} if node is None else torch_api.saved_by(node)
        self.suspects = []
        for each in noted:
            tensor = saved.get(each.name)
            if tensor is None or torch_api.version(tensor) != each.version:
                self.suspects.append(each)
            elif _is_silently_overwritten(each, tensor):
                for fault in self._report(each, False, self.backward):
                    # Until the step shows otherwise.
                    fault["facts"]["undone"] = True
                    self.unsettled.append((fault, tensor.detach(), each.digest))

    @contextlib.contextmanager
    def during(self, backward: Operation, stale_before: int, is_meant_to_fail: bool) -> Iterator[None]:
        self.suspects = []
        with super().during(backward, stale_before, is_meant_to_fail):
            try:
                yield
            except RuntimeError as error:
                if VERSION_ERROR in str(error) and (refused := self._refused(str(error))):
                    self._report(refused, True, backward)
                raise

    def _refused(self, message: str) -> Noted | None:
        """Which of the running node's tensors torch's message is about."""
        match = SHAPE_AND_VERSIONS.search(message)
        wanted = match and match.group("shape", "saved")
        fitting = [each for each in self.suspects if (str(list(each.shape)), str(each.version)) == wanted]
        return max(fitting, key=lambda each: bool(self.writes_to(each.victim)), default=None)

    def _report(self, noted: Noted, is_noticed: bool, backward: Operation) -> list[Fault]:
        known = len(self.faults.record["faults"])
        self.report(noted.victim, is_noticed, backward)
        new = self.faults.record["faults"][known:]
        for fault in new:
            fault["facts"]["positions"] = noted.positions
            fault["facts"]["possible"] = not is_noticed and noted.victim.saver.name in INSENSITIVE
        return new

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        self._settle()

    def before_backward(self, backward: BackwardCall) -> None:
        self._settle()

    def review(self, is_last: bool) -> None:
        if is_last:
            self._settle()

    def _settle(self) -> None:
        """A write that is taken back after the backward is meant, as in feedback alignment."""
        for fault, tensor, digest in self.unsettled:
            fault["facts"]["undone"] = _digest(tensor) in (digest, None)
        self.unsettled = []


def _is_silently_overwritten(noted: Noted, tensor: torch.Tensor) -> bool:
    if noted.digest is None or noted.victim.saver.name in SELF_UPDATING:
        return False
    # Other memory is the program's decision, as after `weight.data = binary`.
    if torch_api.address(tensor) != noted.victim.address:
        return False
    return _digest(tensor) not in (noted.digest, None)


def _digest(tensor: torch.Tensor) -> int | None:
    if torch_api.is_capturing() or not torch_api.has_values(tensor) or not torch_api.has_bits(tensor):
        return None
    return hash(tuple(fingerprint(tensor.detach()).tolist()))
