"""Collects the faults of a run, one for each place however often it is reached, and the objections to its reading."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Literal

from ..places import Frames, exact_key, in_project, resolve
from ..protocol import Fault, Objection, RecordedSite, cure_named
from ..recording.recorder import Recorder
from ..vocabulary import COPY, Fact, Kind, Role, SiteRole

MOST_OBJECTIONS = 32  # of one kind and one rival


class FaultLog:
    def __init__(self, recorder: Recorder, on_fault: Callable[[], None]) -> None:
        """`on_fault` is called each time that one is reached."""
        self.on_fault = on_fault
        self.recorder = recorder
        self.record = recorder.record
        self.known: dict[Hashable, Fault] = {}

    def moment(self) -> int:
        return self.recorder.counter.moment

    def add(
        self,
        kind: Kind,
        key: Hashable,
        stacks: dict[Role, Frames],
        sites: dict[SiteRole, list[RecordedSite]] | None = None,
        facts: dict[Fact, Any] | None = None,
    ) -> Fault:
        """`key` names the place. A fault that is reached again only gains sites."""
        self.on_fault()
        if (kind, key) not in self.known:
            self.known[kind, key] = Fault(
                kind=kind,
                step=self.recorder.step,
                iteration=self.recorder.iteration,
                stacks={role: resolve(frames) for role, frames in stacks.items() if frames},
                sites={},
                facts=facts or {},
            )
            self.record["faults"].append(self.known[kind, key])
            if stacks.get("written"):
                self.suggest_copy(stacks["written"])

        fault = self.known[kind, key]
        for role, new in (sites or {}).items():
            extend(fault, role, new)
        return fault

    def suggest(self, reading: str, *intervention: Any) -> None:
        """Says that a fault has this reading too, and how another run can follow it."""
        known = self.record["suggested"].setdefault(reading, [])
        if cure_named(*intervention) not in known:
            known.append(cure_named(*intervention))

    def suggest_copy(self, write: Frames) -> None:
        self.suggest(COPY, COPY, exact_key(in_project(write) or write[:1]))

    def note_effect(self, *intervention: Any) -> None:
        if cure_named(*intervention) not in self.record["effective"]:
            self.record["effective"].append(cure_named(*intervention))

    def doubt(self, reason: str, rival: str, constant: str | None = None) -> None:
        """Says that another reading is plausible too."""
        self._object("rival", reason, rival, constant=constant)

    def misaccount(self, reason: str, rival: str | None = None) -> None:
        """Says that this reading loses a gradient, counts it twice or gives it to the wrong optimizer."""
        self._object("accounting", reason, rival)

    def give_up(self, reason: str) -> None:
        """Says that the probe cannot follow this reading."""
        self._object("unrunnable", reason)

    def _object(
        self,
        kind: Literal["rival", "accounting", "unrunnable"],
        reason: str,
        rival: str | None = None,
        constant: str | None = None,
    ) -> None:
        objection = Objection(kind=kind, reason=reason, rival=rival, constant=constant)
        known = self.record["objections"]
        alike = [other for other in known if other["kind"] == kind and other["rival"] == rival]
        if objection not in alike and len(alike) < MOST_OBJECTIONS:
            known.append(objection)


def extend(fault: Fault, role: SiteRole, sites: list[RecordedSite]) -> None:
    """Adds the sites at places that the fault does not yet have in this role."""
    known = fault["sites"].setdefault(role, [])
    for site in sites:
        if all(site["place"] != other["place"] for other in known):
            known.append(site)
