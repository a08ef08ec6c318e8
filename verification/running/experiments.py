"""One version of a program, run in one way. No experiment is run twice."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from ...faults.registry import SYMPTOMS
from ...faults.stale_graph.rule import OLD_GRAPHS
from ...probe.protocol import Aid
from ...source.text import Sources
from .runner import Runner
from .runs import Horizon, Program, Run, Setup


@dataclass(frozen=True, eq=False)
class Experiment:
    runner: Runner
    program: Program
    sources: Sources
    setup: Setup
    # Shared with every experiment that is made from this one.
    cache: dict[Hashable, Run] = field(default_factory=dict)

    @property
    def run(self) -> Run:
        """Launches the program the first time, so ask only where the answer is needed."""
        key = (self.program, frozenset(self.sources.values()), self.setup)
        if key not in self.cache:
            self.cache[key] = self.runner.run(self.program, self.sources, self.setup)
        return self.cache[key]

    @property
    def extent(self) -> Horizon:
        """The horizon with which another run gets as far as this one did."""
        if self.run.stopped:
            return Horizon(self.run.iterations)
        return self.setup.horizon.at_least(self.run.iterations + 1)

    def varied(self, *more_aids: Aid, **changes: Any) -> "Experiment":
        setup = replace(self.setup, **changes)
        return replace(self, setup=replace(setup, aids=setup.aids | set(more_aids)))

    def again(self, *more_aids: Aid, **changes: Any) -> "Experiment":
        """A variation that goes exactly as far."""
        return self.varied(*more_aids, horizon=self.extent, is_tentative=False, **changes)

    def of(self, sources: Sources) -> "Experiment":
        return replace(self, sources=sources)

    def surviving(self) -> "Experiment":
        """Adds an aid for each exception in turn, so that the run departs from the program only where it must."""
        needed = aids_for(self.run)
        if needed <= self.setup.aids:
            return self
        return self.varied(*needed).surviving()

    def completed(self) -> "Experiment":
        """Goes on where an objection has stopped a tentative run."""
        if self.setup.is_tentative and self.run.stopped and self.run.objections:
            return self.varied(is_tentative=False).surviving()
        return self


def aids_for(run: Run) -> set[Aid]:
    """Those that would carry the program past what this run met."""
    aids: set[Aid] = set()
    symptom = SYMPTOMS.get(run.failure["kind"]) if run.failure else None
    if symptom and symptom.aid:
        aids.add(symptom.aid)
    if any(fault["kind"] in OLD_GRAPHS for fault in run.faults):
        aids.add("retain")
    return aids
