"""Reports a saved tensor that was overwritten, however that was noticed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...probe import places, torch_api
from ...probe.log.history import Operation, Storage, before, between, extent, sites, tick
from ...probe.observer import Call, Observer, Trace
from ...probe.protocol import RecordedSite
from ...probe.torch_facts import SELF_UPDATING, is_in_place
from ...probe.vocabulary import MOVED, Fact, Role, SiteRole
from ..illegal_write.rule import INFERENCE
from .rule import OVERWRITTEN

VERSION_ERROR = "one of the variables needed for gradient computation has been modified by an inplace operation"
MOST_STORAGES = 8


class Victim(NamedTuple):
    """A saved tensor, without its values."""

    saver: Operation
    storage: Storage
    address: int
    extent: tuple[int, int]
    is_output: bool
    is_hooked: bool = False  # whether the program's own hooks keep it, which turns autograd's check off


class Overwrites(Observer):
    """`Snapshots` notices them in safegrad's own runs, and `LiveOverwrites` in real training."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        # These describe the backward that is running, or the last one.
        self.backward: Operation | None = None
        self.stale_before = 0  # what was saved earlier belongs to a stale graph, which is a fault of its own
        self.step_overwrote: bool | None = None  # True if autograd would have noticed
        self.stepped: dict[Operation, Operation] = {}  # where it would have: the step, by what saved the weight
        self.savers: set[Operation] = set()  # whose saved tensors were overwritten
        # By address: the last forward that updated running statistics, which leaves their version alone.
        self.updates: dict[int, Operation] = {}
        # By the place of a write: the first few storages that it has overwritten, each with its first write there.
        self.overwritten: dict[places.Frames, dict[Storage, Operation]] = {}

    def on_operation(self, call: Call) -> None:
        if call.operation.name in SELF_UPDATING:
            for statistic in call.inputs[1:]:
                self.updates[torch_api.address(statistic)] = call.operation

    @contextlib.contextmanager
    def during(self, backward: Operation, stale_before: int, is_meant_to_fail: bool) -> Iterator[None]:
        self.backward = backward
        self.stale_before = stale_before
        self.step_overwrote = None
        self.stepped = {}
        self.savers = set()
        try:
            yield
        finally:
            self.backward = None

    def writes_to(self, victim: Victim) -> list[Operation]:
        # An operation in place may overwrite the input that it saved, but not its result.
        since = victim.saver.clock if victim.is_output else victim.saver.clock - 1
        return between(victim.storage.writes, since, tick())

    def report_inference(self, tensor: torch.Tensor, saver: Operation, made: Operation) -> None:
        reads = sites(before(self.history.storage(tensor).reads, saver.clock))
        stacks: dict[Role, places.Frames] = {"made": made.frames, "saved": saver.frames}
        self.faults.add(INFERENCE, (saver.frames[:1], extent(tensor)), stacks, {"reads": reads})

    def report(self, victim: Victim, noticed: bool, backward: Operation) -> None:
        writes = self.writes_to(victim)
        step = next((write for write in writes if write.name == "step"), None)
        if step and (noticed or self.stale_before):
            self.step_overwrote = self.step_overwrote or noticed
            if noticed:
                self.stepped[victim.saver] = step
            return
        if victim.saver.clock < self.stale_before:
            return

        self.savers.add(victim.saver)
        write = writes[0] if writes else self._hidden_write(victim)
        self._add_fault(victim, write, backward, noticed)
        for frames in {later.frames for later in writes[1:]} - {write.frames}:
            self.faults.suggest_copy(frames)
        if is_in_place(write.name) and len(storages := self.overwritten.setdefault(write.frames, {})) < MOST_STORAGES:
            # Backward meets the writes of a loop from the last to the first.
            storages[victim.storage] = min(write, storages.get(victim.storage, write), key=lambda each: each.clock)

    def finish(self) -> None:
        """Nobody writes what is never read, so such a write may be in the wrong place, as a mask after its forward.

        One pass does not show that, since the last write of any loop is for a pass that never comes.
        """
        for frames, storages in self.overwritten.items():
            if len(storages) > 1 and all(storage.last_use <= write.clock for storage, write in storages.items()):
                at = places.describe(frames)
                self.faults.doubt(f"nothing reads what {at} writes, so that write may be meant to come earlier", MOVED)

    def _hidden_write(self, victim: Victim) -> Operation:
        update = self.updates.get(victim.address)
        if update and update.clock > victim.saver.clock and victim.saver.name == f"frozen_{update.name}":
            return update
        return Operation("unseen", ())

    def _add_fault(self, victim: Victim, write: Operation, backward: Operation, noticed: bool) -> None:
        saver, storage = victim.saver, victim.storage
        aliases = before(storage.reads, saver.clock)
        reads = [read for read in aliases if read.extent == victim.extent] or aliases
        last_read = reads[0].place if reads else None
        key = (saver.frames[:1], last_read, write.frames[:1], write.module[:1])
        if (OVERWRITTEN, key) in self.faults.known:
            return

        stacks: dict[Role, places.Frames] = {
            "saved": saver.frames,
            "written": write.frames,
            "read": backward.frames,
            "module": write.module,
        }
        found: dict[SiteRole, list[RecordedSite]] = {"reads": [], "aliases": [], "results": []}
        if victim.is_output:
            found["results"] = sites(between(storage.reads, saver.clock, write.clock))
        else:
            found["reads"] = sites(reads)
            found["aliases"] = sites(aliases)
        facts: dict[Fact, Any] = {
            "silent": not noticed,
            "hooked": victim.is_hooked,
            "output": victim.is_output,
            "saver": saver.name,
            "writer": write.name,
        }
        self.faults.add(OVERWRITTEN, key, stacks, found, facts)
        if is_in_place(write.name) and self._is_a_weight(victim):
            # It is an update out of order. No run can move it, for it may be computed from the weights of that moment.
            where = "so it may be meant to come after the step, or before the forward"
            self.faults.doubt(f"the write at {places.describe(write.frames)} changes a weight, {where}", MOVED)

    def _is_a_weight(self, victim: Victim) -> bool:
        index = self.ledger.by_address.get(victim.address)
        return index is not None and id(self.ledger.leaves[index]()) in self.trace.recorder.owners
