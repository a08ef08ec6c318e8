"""The snapshot reference: backward reads each saved tensor as it was when it was saved."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.log.history import COMPACT, Operation, append, between, extent, tensors_in, tick
from ...probe.observer import Call, Trace
from ...probe.patches import Patches
from ...probe.torch_facts import SELF_UPDATING
from ..illegal_write.rule import INFERENCE
from .copies import Copies, Snapshot
from .recomputation import RecomputedTensors, observe_recomputation
from .reporting import VERSION_ERROR, Overwrites, Victim


@dataclass(eq=False, **COMPACT)
class Saved:
    """A tensor that an operation saved for backward."""

    snapshot: Snapshot
    version: int  # when it was saved
    operation: Operation
    is_output: bool = False
    is_hooked: bool = False  # whether the program's own hooks keep it, which turns autograd's check off

    @property
    def live(self) -> torch.Tensor:
        return self.snapshot.live


@dataclass(eq=False, **COMPACT)
class MovedAway:
    """A saved tensor of which the program's own hook keeps a copy."""

    keeper: torch.Tensor  # empty, with the tensor's version counter
    version: int  # when it was saved


class Snapshots(Overwrites):
    is_for_judge = True

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.intended = trace.plan["intended"]
        self.copies = Copies(trace.plan["copied"], trace.recorder)
        self.operation: Operation | None = None  # the one that is running
        self.targets: set[tuple[int, int]] = set()  # the address and version of what it is going to write to
        self.packed: list[Saved] = []  # by that operation
        self.is_meant_to_fail = False  # of the backward that is running
        self.lent: list[
            tuple[Saved, torch.Tensor, int]
        ] = []  # the copies that custom Functions got, and their versions
        # Writes that autograd did not notice: those that the program may yet take back, and whether it always has.
        self.unsettled: list[tuple[str, Saved]] = []
        self.is_undone: dict[str, bool] = {}
        self.recomputed = RecomputedTensors(self._pack_recomputed, self.unpack)

    def install(self, patches: Patches) -> None:
        self.hooks = torch_api.DefaultHooks(torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack))
        self.hooks.install(patches)
        torch_api.wrap_own_hooks(patches, self._around_own_hooks)
        observe_recomputation(patches, lambda: self.backward and self.trace.recorder.listener)
        self.recomputed.install(patches)

    def install_awake(self, patches: Patches) -> None:
        patches.enter(self.hooks)

    def install_in_thread(self, patches: Patches) -> None:
        patches.enter(self.hooks)

    def install_asleep(self, patches: Patches) -> None:
        with torch_api.aside():
            self.copies.before_unseen_writes()

    def run_operation(self, call: Call, run: Callable[[Call], Any]) -> Any:
        if targets := call.targets():
            with torch_api.aside():
                self.copies.before_write(targets)
                self.targets = set(map(_state, targets))
        if call.is_in_step:
            return run(call)
        self.operation = call.operation
        self.packed = []
        try:
            return self._recompute(call, run) if self.recomputed.depth else run(call)
        finally:
            self.operation = None
            self.targets = set()

    def _recompute(self, call: Call, run: Callable[[Call], Any]) -> Any:
        """A checkpoint raises inside the last operation that saves a tensor, which may have written by then."""
        versions = [torch_api.version(tensor) for tensor in call.inputs]
        try:
            return run(call)
        except Exception:
            for tensor, old in zip(call.inputs, versions):
                if torch_api.version(tensor) != old:
                    append(self.history.storage(tensor).writes, call.operation)
            raise

    def on_operation(self, call: Call) -> None:
        super().on_operation(call)
        is_view = call.operation.is_view
        if self.packed and not is_view:
            versions = {torch_api.address(each): torch_api.version(each) for each in call.results}
            for saved in self.packed:
                saved.is_output = versions.get(torch_api.address(saved.live)) == saved.version
        self.packed = []

        if call.written or is_view:
            return
        is_forward_pass = any(result.requires_grad for result in call.results)
        if is_forward_pass:
            self._settle()

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        with torch_api.aside():
            self.copies.before_write(parameters)
        self._settle()

    def _around_own_hooks(self, pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Only the innermost hooks run, so the program's own have to take the snapshot too."""

        def pack_too(tensor: torch.Tensor) -> tuple[Saved | MovedAway, Any]:
            own = pack(tensor)
            with torch_api.aside():
                if _is_moved_away(tensor, own):
                    return MovedAway(torch_api.version_keeper(tensor), torch_api.version(tensor)), own
            saved = self.pack(tensor)
            saved.is_hooked = True
            return saved, own

        def unpack_too(packed: tuple[Saved | MovedAway, Any]) -> torch.Tensor:
            saved, own = packed
            if isinstance(saved, MovedAway):
                with torch_api.aside():
                    self.faults.record["shields_writes"] |= torch_api.version(saved.keeper) != saved.version
                return unpack(own)
            as_saved = self.unpack(saved)
            if as_saved is saved.live:
                return unpack(own)
            # The program's hook may have kept the tensor itself, and may now compute from it or hand it back.
            with saved.snapshot.put_back():
                unpacked = unpack(own)
            with torch_api.aside():
                return as_saved if torch_api.address(unpacked) == torch_api.address(saved.live) else unpacked

        return pack_too, unpack_too

    def _pack_recomputed(self, tensor: torch.Tensor) -> tuple[Saved, torch.Tensor]:
        saved = self.pack(tensor)
        saved.is_hooked = True
        return saved, saved.live

    @contextlib.contextmanager
    def during(self, backward: Operation, stale_before: int, is_meant_to_fail: bool) -> Iterator[None]:
        self.is_meant_to_fail = is_meant_to_fail
        self.lent = []
        try:
            with super().during(backward, stale_before, is_meant_to_fail):
                yield
        finally:
            self.recomputed.kept.clear()
            with torch_api.aside():
                self.copies.settle()

        for saved, copy, version in self.lent:
            if torch_api.version(copy) != version:
                at = places.describe(saved.operation.frames)
                culprit = f"the backward of the Function at {at}"
                self.faults.give_up(f"{culprit} writes to the tensor that was overwritten")

    def pack(self, tensor: torch.Tensor) -> Saved:
        # A custom Function saves outside any operation, and so outside its thread's turn.
        with self.trace.recorder.threads, torch_api.aside():
            if tensor.is_inference():  # torch's own error
                raise RuntimeError("Inference tensors cannot be saved for backward")
            live = tensor.detach()
            operation = self.operation or Operation("apply", places.here())
            is_about_to_change = bool(self.targets) and _state(live) in self.targets
            saved = Saved(self.copies.take(live, is_about_to_change), torch_api.version(live), operation)
            restriction = self.history.storage(live).restriction
            if restriction:
                kind, made = restriction
                if kind == INFERENCE and made is not operation:
                    self.report_inference(live, operation, made)
        if self.operation is not None:
            self.packed.append(saved)
        return saved

    def unpack(self, saved: Saved) -> torch.Tensor:
        with torch_api.aside():
            snapshot = saved.snapshot
            is_newer = torch_api.version(saved.live) != saved.version
            self.copies.confirm(snapshot)
            if not is_newer and saved.operation.name in SELF_UPDATING:
                return snapshot.restored()
            if snapshot.copy is None:
                return self._unpack_uncopied(saved, is_newer)
            # Sharded and reversible models free a storage, and may not have filled it again.
            if self.backward is None or not torch_api.has_bits(saved.live):
                return snapshot.restored()
            if not is_newer and (torch_api.is_capturing() or snapshot.is_unchanged()):
                # A custom Function may write to it, as one that updates a memory bank in its backward does.
                return saved.live
            return self._unpack_overwritten(saved, is_newer, self.backward)

    def _unpack_uncopied(self, saved: Saved, is_newer: bool) -> torch.Tensor:
        is_freed = not torch_api.has_bits(saved.live)
        if is_newer or is_freed:
            self.copies.miss(saved.snapshot)
        elif self.backward is not None:
            self.copies.check(saved.snapshot)
        if is_freed or self.backward is None:
            self.copies.settle()
        return saved.live

    def _unpack_overwritten(self, saved: Saved, is_newer: bool, backward: Operation) -> torch.Tensor:
        # A write through `.data` leaves the version alone, and any hook turns its check off.
        noticed = is_newer and not saved.is_hooked
        if noticed and self.is_meant_to_fail:
            raise RuntimeError(VERSION_ERROR)
        if not is_newer and self._is_meant(saved):
            return saved.live
        live = saved.live
        where = self.history.storage(live), torch_api.address(live), extent(live)
        self.report(Victim(saved.operation, *where, saved.is_output, saved.is_hooked), noticed, backward)
        copy = saved.snapshot.restored()
        # A checkpoint's recomputation may write to its input again.
        if saved.operation.name == "apply" and not self.recomputed.depth:
            self.lent.append((saved, copy, torch_api.version(copy)))
        return copy

    def _is_meant(self, saved: Saved) -> bool:
        """Whether the write is one that the program undoes, as feedback alignment does with its backward weights."""
        storage = self.history.storage(saved.live)
        writes = between(storage.writes, saved.operation.clock, tick(), most=1)
        key = "\n\n".join(places.key(operation.frames) for operation in (saved.operation, *writes))
        self.unsettled.append((key, saved))
        return key in self.intended

    def is_undoing_write(self) -> bool:
        """Whether the program has put back what it overwrote."""
        restored = [(key, saved) for key, saved in self.unsettled if _is_restored(saved)]
        for key, _ in restored:
            self.is_undone.setdefault(key, True)
        self.unsettled = [entry for entry in self.unsettled if entry not in restored]
        return bool(restored)

    def _settle(self) -> None:
        """Called at a step and at the next forward pass: a value that comes back later only happens to be the same."""
        if self.unsettled and self.backward is None:
            self.is_undoing_write()
            self.is_undone.update((key, False) for key, _ in self.unsettled)
            self.unsettled = []

    def finish(self) -> None:
        super().finish()
        self._settle()
        self.faults.record["undone"] = [key for key, is_undone in self.is_undone.items() if is_undone]


def _state(tensor: torch.Tensor) -> tuple[int, int]:
    return torch_api.address(tensor), torch_api.version(tensor)


def _is_moved_away(tensor: torch.Tensor, packed: Any) -> bool:
    """Whether a pack hook keeps a copy alone, as `save_on_cpu` does.

    No write can reach that, and a snapshot would hold on to the very memory that the hook is there to free.
    """
    parts = packed if type(packed) in (tuple, list) else [packed]
    copies = tensors_in(parts, depth=1)
    labels = [part for part in parts if type(part) in (torch.device, torch.dtype, torch.Size, bool, type(None))]
    if not copies or len(copies) + len(labels) < len(parts):
        return False
    own = set(torch_api.storage_identities(tensor))
    return all(own.isdisjoint(torch_api.storage_identities(copy)) for copy in copies)


def _is_restored(saved: Saved) -> bool:
    with torch_api.aside():
        return torch_api.has_values(saved.live) and saved.snapshot.is_unchanged()
