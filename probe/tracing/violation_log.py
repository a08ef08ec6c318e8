"""Collects the violations of a run, and tells each family which of them the plan wants put right."""

from __future__ import annotations

import json
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ..log.events import When
from ..places import Frames, resolve
from ..protocol import Certainty, Plan, RecordedSite, Violation, cure_named
from ..recording.recorder import Recorder
from ..vocabulary import Fact, Kind, Role, SiteRole


class Judgement(NamedTuple):
    """Whether it is a slip or a decision."""

    certainty: Certainty = "proven"
    doubt: str | None = None


PROVEN = Judgement()


class ViolationLog:
    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        self.recorder = recorder
        self.planned: list[list[Any]] = [json.loads(cure) for cure in plan["cures"]]
        self.known: set[Hashable] = set()

    def cures(self, name: str | Kind) -> list[list[Any]]:
        """The arguments of each planned cure of this name."""
        return [arguments for planned, *arguments in self.planned if planned == name]

    def now(self) -> When:
        return When(self.recorder.step, self.recorder.iteration)

    def has(self, kind: Kind, cure: Sequence[Any], place: Hashable = None) -> bool:
        return (kind, cure_named(*cure), place) in self.known

    def add(
        self,
        kind: Kind,
        cure: Sequence[Any],
        stacks: dict[Role, Frames],
        sites: dict[SiteRole, list[RecordedSite]] | None = None,
        facts: dict[Fact, Any] | None = None,
        judgement: Judgement = PROVEN,
        when: When | None = None,
        place: Hashable = None,
    ) -> None:
        """Only the first of a kind and a cure counts. `place` tells apart those that share their cure."""
        key = (kind, cure_named(*cure), place)
        if key in self.known:
            return
        self.known.add(key)
        step, iteration = when or self.now()
        violation = Violation(
            kind=kind,
            step=step,
            iteration=iteration,
            stacks={role: resolve(frames) for role, frames in stacks.items() if frames},
            sites=sites or {},
            facts=facts or {},
            cure=cure_named(*cure),
            certainty=judgement.certainty,
            doubt=judgement.doubt,
        )
        self.recorder.record["violations"].append(violation)
