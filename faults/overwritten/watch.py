"""The snapshot reference: backward reads each saved tensor as it was when it was saved."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.observer import Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.protocol import Role
from ...probe.tracing.history import COMPACT, SELF_UPDATING, Operation, before, between, extent, sites, tick
from ..illegal_write.rule import INFERENCE
from .rule import OVERWRITTEN

VERSION_ERROR = "one of the variables needed for gradient computation has been modified by an inplace operation"


@dataclass(eq=False, **COMPACT)
class Saved:
    live: torch.Tensor
    copy: torch.Tensor
    version: int
    operation: Operation
    is_output: bool = False
    is_hooked: bool = False  # whether the program's own hooks keep it, which turns autograd's check off


class Snapshots(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.intended = trace.plan["intended"]
        self.operation: Operation | None = None  # the one that is running
        self.packed: list[Saved] = []  # by that operation
        # These describe the backward that is running, or the last one.
        self.backward: Operation | None = None
        self.is_meant_to_fail = False
        self.stale_before = 0  # what was saved earlier belongs to a stale graph, which is a fault of its own
        self.step_overwrote: bool | None = None  # True if autograd would have noticed
        self.savers: set[Operation] = set()  # whose saved tensors were overwritten
        self.lent: list[tuple[Saved, int]] = []  # the copies that custom Functions got, with their versions
        # Writes that autograd did not notice: those that the program may yet take back, and whether it always has.
        self.unsettled: list[tuple[str, Saved]] = []
        self.is_undone: dict[str, bool] = {}

    def install(self, patches: Patches) -> None:
        torch_api.hook_saved_tensors(patches, self.pack, self.unpack)
        torch_api.wrap_own_hooks(patches, self._around_own_hooks)

    def run_operation(self, call: Call, run: Callable[[Call], Any]) -> Any:
        if call.is_in_step:
            return run(call)
        self.operation = call.operation
        self.packed = []
        try:
            return run(call)
        finally:
            self.operation = None

    def on_operation(self, call: Call) -> None:
        is_view = call.operation.is_view
        if self.packed and not is_view:
            versions = {torch_api.address(result): torch_api.version(result) for result in call.results}
            for saved in self.packed:
                saved.is_output = versions.get(torch_api.address(saved.live)) == saved.version
        self.packed = []
        is_forward_pass = not call.written and not is_view and any(result.requires_grad for result in call.results)
        if is_forward_pass:
            self._settle()

    def before_step(self) -> None:
        self._settle()

    def _around_own_hooks(self, pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Only the innermost hooks run, so the program's own have to take the snapshot too."""

        def pack_copy(tensor: torch.Tensor) -> tuple[Saved, Any]:
            saved = self.pack(tensor)
            saved.is_hooked = True
            return saved, pack(saved.copy)

        def unpack_copy(packed: tuple[Saved, Any]) -> torch.Tensor:
            self.unpack(packed[0])
            return unpack(packed[1])

        return pack_copy, unpack_copy

    @contextlib.contextmanager
    def during(self, backward: Operation, stale_before: int, is_meant_to_fail: bool) -> Iterator[None]:
        self.backward, self.stale_before, self.is_meant_to_fail = backward, stale_before, is_meant_to_fail
        self.step_overwrote, self.savers, self.lent = None, set(), []
        try:
            yield
        finally:
            self.backward = None
        for saved, version in self.lent:
            if torch_api.version(saved.copy) != version:
                at = places.describe(saved.operation.frames)
                self.faults.give_up(f"the backward of the Function at {at} writes to the tensor that was overwritten")

    def pack(self, tensor: torch.Tensor) -> Saved:
        with torch_api.unobserved(), torch_api.outside_transforms():
            if tensor.is_inference():
                raise RuntimeError("Inference tensors cannot be saved for backward")
            live = tensor.detach()
            operation = self.operation or Operation("apply", places.here())
            saved = Saved(live, live.clone(), torch_api.version(live), operation)
            restriction = self.history.storage(live).restriction
            if restriction and restriction[0] == INFERENCE and restriction[1] is not operation:
                reads = sites(before(self.history.storage(live).reads, operation.clock))
                stacks: dict[Role, places.Frames] = {"made": restriction[1].frames, "saved": operation.frames}
                self.faults.add(INFERENCE, (operation.frames[:1], extent(live)), stacks, {"reads": reads})
        if self.operation is not None:
            self.packed.append(saved)
        return saved

    def unpack(self, saved: Saved) -> torch.Tensor:
        with torch_api.unobserved(), torch_api.outside_transforms():
            # Sharded and reversible models free a storage and refill it before backward reads it.
            if self.backward is None or not _is_intact(saved.live):
                return saved.copy
            is_newer = torch_api.version(saved.live) != saved.version
            if not is_newer and saved.operation.name in SELF_UPDATING:
                return saved.copy
            if not is_newer and _same(saved.live, saved.copy):
                # A custom Function may write to it, as one that updates a memory bank in its backward does.
                return saved.live
            noticed = is_newer and not saved.is_hooked
            if noticed and self.is_meant_to_fail:
                raise RuntimeError(VERSION_ERROR)
            if not is_newer and self._is_meant(saved):
                return saved.live
            self._report(saved, noticed, self.backward)
            if saved.operation.name == "apply":
                self.lent.append((saved, torch_api.version(saved.copy)))
        return saved.copy

    def _is_meant(self, saved: Saved) -> bool:
        """Whether the write is one that the program undoes, as feedback alignment does with its backward weights."""
        writes = between(self.history.storage(saved.live).writes, saved.operation.clock, tick(), most=1)
        key = "\n\n".join(places.key(operation.frames) for operation in (saved.operation, *writes))
        self.unsettled.append((key, saved))
        return key in self.intended

    def is_undoing_write(self) -> bool:
        """Whether the program has put back what it overwrote."""
        restored = [entry for entry in self.unsettled if _same(entry[1].live, entry[1].copy)]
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
        self._settle()
        self.faults.record["undone"] = [key for key, is_undone in self.is_undone.items() if is_undone]

    def _report(self, saved: Saved, noticed: bool, backward: Operation) -> None:
        storage, clock = self.history.storage(saved.live), saved.operation.clock
        writes = between(storage.writes, clock if saved.is_output else clock - 1, tick())
        # A backward that is restricted to other leaves sees no stale graph, though it may read a stepped weight.
        if (noticed or self.stale_before) and any(write.name == "step" for write in writes):
            self.step_overwrote = self.step_overwrote or noticed
            return
        if clock < self.stale_before:
            return
        self.savers.add(saved.operation)
        wanted, earlier = extent(saved.live), before(storage.reads, clock)
        reads = [read for read in earlier if read.extent == wanted] or earlier
        write = writes[0] if writes else Operation("unseen", ())
        stacks: dict[Role, places.Frames] = {
            "saved": saved.operation.frames,
            "written": write.frames,
            "read": backward.frames,
        }
        key = (saved.operation.frames[:1], reads[0].place if reads else None, write.frames[:1], write.module[:1])
        if (OVERWRITTEN, key) in self.faults.known:
            return
        self.faults.add(
            OVERWRITTEN,
            key,
            {**stacks, "module": write.module},
            {
                "reads": [] if saved.is_output else sites(reads),
                "aliases": [] if saved.is_output else sites(earlier),
                "results": sites(between(storage.reads, clock, write.clock)) if saved.is_output else [],
            },
            {
                "silent": not noticed,
                "hooked": saved.is_hooked,
                "output": saved.is_output,
                "saver": saved.operation.name,
                "writer": write.name,
            },
        )


def _is_intact(tensor: torch.Tensor) -> bool:
    return bool(torch_api.address(tensor)) and tensor.untyped_storage().nbytes() > 0


def _same(live: torch.Tensor, copy: torch.Tensor) -> bool:
    return torch.equal(live, copy) or bool(((live == copy) | ((live != live) & (copy != copy))).all())


OBSERVER = Snapshots
