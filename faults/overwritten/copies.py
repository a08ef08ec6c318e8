"""Keeps what saved tensors held, and copies one only when it is about to be overwritten.

Until then a fingerprint stands for it. If a backward finds that a write went unseen, as one by numpy or by a kernel of
the program's own does, the run ends, and safegrad repeats it with the tensors of that shape copied at once.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator

import torch

from ...probe import torch_api
from ...probe.protocol import EVERY_SHAPE
from ...probe.recording.recorder import Recorder
from .memory import compact_copy, fingerprint, has_same_bits, region, with_layout_of

SMALL = 4096  # elements; on the CPU, a copy of so few is cheaper than their fingerprint


class Snapshot:
    """A tensor, and what it held when it was saved."""

    __slots__ = ("__weakref__", "copy", "fingerprint", "live")

    def __init__(self, live: torch.Tensor) -> None:
        self.live = live  # shares the program's memory, and so sees later writes
        self.copy: torch.Tensor | None = None
        self.fingerprint: torch.Tensor | None = None  # None once the copy is known to be right

    def is_unchanged(self) -> bool:
        """For one that has a copy."""
        return self.copy is not None and has_same_bits(self.live, self.copy)

    def restored(self) -> torch.Tensor:
        """The saved values, in new memory if they have a copy."""
        return self.live if self.copy is None else with_layout_of(self.live, self.copy)

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """In this context, the program's memory holds the saved values again."""
        if self.copy is None or not torch_api.is_plain(self.live) or not torch_api.has_values(self.live):
            yield
            return
        with torch_api.aside():
            memory = region(self.live.data)
            present = memory.clone()
            memory.copy_(self.copy)
        try:
            yield
        finally:
            with torch_api.aside():
                memory.copy_(present)


class Copies:
    """Every method is called with the probe's work set `aside`."""

    def __init__(self, planned: Iterable[str], recorder: Recorder) -> None:
        self.planned = frozenset(planned)
        self.recorder = recorder
        self.uncopied: dict[int, weakref.WeakSet[Snapshot]] = {}  # by the identity of their storage
        self.tidy_at = 1024  # storages
        self.latest: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
        # For the backward under way: a shape, and whether a tensor of it has changed, as a tensor on its device.
        self.checks: list[tuple[str, torch.Tensor]] = []

    def take(self, live: torch.Tensor, is_about_to_change: bool) -> Snapshot:
        snapshot = Snapshot(live)
        is_small = live.numel() <= SMALL and torch_api.is_on_host(live)
        if is_small or is_about_to_change:
            snapshot.copy = compact_copy(live)
        elif self._is_planned(live) or not torch_api.has_bits(live):
            snapshot.copy = self._shared_copy(live)
        else:
            snapshot.fingerprint = fingerprint(live)
            self._watch(snapshot)
        return snapshot

    def _is_planned(self, live: torch.Tensor) -> bool:
        return bool(self.planned) and not self.planned.isdisjoint((EVERY_SHAPE, _shape(live)))

    def _shared_copy(self, live: torch.Tensor) -> torch.Tensor:
        if not torch_api.has_bits(live) or torch_api.is_capturing():
            return compact_copy(live)
        copy = self.latest.get(_place(live))
        if copy is None or not has_same_bits(live, copy):
            copy = self.latest[_place(live)] = compact_copy(live)
        return copy

    def _watch(self, snapshot: Snapshot) -> None:
        if len(self.uncopied) > self.tidy_at:
            self.uncopied = {storage: alive for storage, alive in self.uncopied.items() if alive}
            self.tidy_at = max(self.tidy_at, 2 * len(self.uncopied))
        for storage in torch_api.storage_identities(snapshot.live):
            self.uncopied.setdefault(storage, weakref.WeakSet()).add(snapshot)

    def before_write(self, targets: Iterable[torch.Tensor]) -> None:
        for target in targets:
            for storage in torch_api.storage_identities(target):
                self._copy(self.uncopied.pop(storage, ()))

    def before_unseen_writes(self) -> None:
        while self.uncopied:
            self._copy(self.uncopied.popitem()[1])

    def _copy(self, snapshots: Iterable[Snapshot]) -> None:
        made: dict[Hashable, torch.Tensor] = {}
        for snapshot in snapshots:
            if snapshot.copy is None and torch_api.has_bits(snapshot.live):
                place = _place(snapshot.live)
                if place not in made:
                    made[place] = compact_copy(snapshot.live)
                snapshot.copy = made[place]

    def confirm(self, snapshot: Snapshot) -> None:
        """Drops a copy that came too late, after a write that went unseen."""
        if snapshot.copy is None or snapshot.fingerprint is None or torch_api.is_capturing():
            return
        if torch.equal(fingerprint(with_layout_of(snapshot.live, snapshot.copy)), snapshot.fingerprint):
            snapshot.fingerprint = None
        else:
            snapshot.copy = None

    def check(self, snapshot: Snapshot) -> None:
        """For one without a copy. The answer stays on the device until `settle`."""
        if snapshot.fingerprint is None or torch_api.is_capturing():
            return
        present = fingerprint(snapshot.live)
        if present.shape != snapshot.fingerprint.shape:
            self.miss(snapshot)
        else:
            self.checks.append((_shape(snapshot.live), (present != snapshot.fingerprint).any()))

    def miss(self, snapshot: Snapshot) -> None:
        self.checks.append((_shape(snapshot.live), torch.ones((), dtype=torch.bool, device="cpu")))

    def settle(self) -> None:
        """Ends the run if a tensor has changed that had no copy."""
        checks, self.checks = self.checks, []
        answers = torch_api.fetch([answer for _, answer in checks])
        missed = {shape for (shape, _), [has_changed] in zip(checks, answers) if has_changed}
        if missed:
            self.recorder.record["uncopied"] = sorted(missed.union(self.recorder.record["uncopied"]))
            self.recorder.at_horizon()


def _shape(tensor: torch.Tensor) -> str:
    return "nested" if tensor.is_nested else str(list(tensor.shape))


def _place(tensor: torch.Tensor) -> Hashable:
    """The same for two tensors that show the same memory in the same way."""
    layouts = [(part.storage_offset(), part.shape, part.stride(), part.dtype) for part in torch_api.parts(tensor)]
    return (type(tensor), tensor.is_conj(), tensor.is_neg(), *torch_api.storage_identities(tensor), *layouts)
