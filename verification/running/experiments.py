"""One version of a program, run in one way. No experiment is run twice."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ...probe.protocol import DEFAULT_STEPS, gradient_size, step_key
from ...probe.vocabulary import Intervention
from ...source.text import SourceFile, Sources
from .blaming import blamed, blamed_by_run_alone, setup_alone
from .excuses import Excuse, excusing
from .runner import Order, Runner
from .runs import Horizon, Program, Run, Setup, interventions_for

Key = tuple[Program, frozenset[SourceFile], Setup]


@dataclass(frozen=True, eq=False)
class Experiment:
    runner: Runner
    program: Program
    sources: Sources
    setup: Setup
    excuses: frozenset[Excuse] = frozenset()
    alone: Run | None = None  # the same without the probe, where this one fails
    # Shared with every experiment that is made from this one. Runs that differ only in where they stop share a key.
    cache: dict[Key, list[tuple[Setup, Run]]] = field(default_factory=dict)

    @cached_property
    def run(self) -> Run:
        """Launches the program the first time, so ask only where the answer is needed."""
        run = self._known_run()
        if run is None:
            run = self.runner.run(self.program, self.sources, self.setup)
            self._alike().append((self.setup, run))
        if self.setup.interventions:
            run = blamed(run, self.setup, self._plain_runs())
        elif self.alone:
            run = blamed_by_run_alone(run, self.alone)
        return excusing(run, self.excuses, self.sources) if self.excuses else run

    @property
    def has_run(self) -> bool:
        return self._known_run() is not None

    def _alike(self) -> list[tuple[Setup, Run]]:
        manner = replace(self.setup, horizon=Horizon(), is_tentative=False, expected=())
        return self.cache.setdefault((self.program, frozenset(self.sources.values()), manner), [])

    def _plain_runs(self) -> Iterator[Run]:
        """Those of this version that have been made already."""
        version = (self.program, frozenset(self.sources.values()))
        for (program, files, manner), runs in self.cache.items():
            if (program, files) == version and not manner.interventions:
                yield from (run for _, run in runs)

    def _known_run(self) -> Run | None:
        serving = (run for setup, run in self._alike() if _serves(run, setup, self.setup))
        return next(serving, None)

    @property
    def extent(self) -> Horizon:
        """The horizon with which another run gets as far as this one did."""
        if self.run.stopped:
            return Horizon(self.run.iterations)
        return self.setup.horizon.at_least(self.run.iterations + 1)

    def varied(self, *more: Intervention, **changes: Any) -> "Experiment":
        setup = replace(self.setup, **changes)
        return replace(self, setup=replace(setup, interventions=setup.interventions | set(more)))

    def again(self, *more: Intervention, **changes: Any) -> "Experiment":
        """A variation that goes exactly as far."""
        return self.varied(*more, horizon=self.extent, is_tentative=False, **changes)

    def cross_checked(self) -> "Experiment":
        """Before a failure is put down to the program, the program runs once without the probe."""
        setup = setup_alone(self.run)
        if setup is None:
            return self
        return replace(self, alone=self.runner.run(self.program, self.sources, setup))

    def of(self, sources: Sources) -> "Experiment":
        return replace(self, sources=sources)

    def following(self, reference: Run) -> "Experiment":
        """Stops at the first step whose gradient is far from the reference's. Ranks cannot stop on their own."""
        if list(reference.records) != ["main"]:
            return self
        steps = reference.records["main"]["steps"]
        return self.varied(expected=tuple((step_key(step), gradient_size(step)) for step in steps))

    def surviving(self, within: frozenset[Intervention] | None = None) -> "Experiment":
        """Adds an intervention for each exception in turn, so that the run departs only where it must."""
        needed = interventions_for(self.run)
        if within is not None:
            needed &= within
        if needed <= self.setup.interventions:
            return self
        return self.varied(*needed).surviving(within)

    def completed(self) -> "Experiment":
        """Goes on where a doubt has stopped a tentative run."""
        if self.setup.is_tentative and self.run.stopped and self.run.doubts:
            return self.varied(is_tentative=False).surviving()
        return self


@contextlib.contextmanager
def anticipating(*experiments: Experiment) -> Iterator[None]:
    """Says that these will probably be asked for in this context, so that they can run beside each other."""
    orders = [Order(each.program, each.sources, each.setup) for each in experiments if not each.has_run]
    if not orders:
        yield
        return
    with experiments[0].runner.anticipating(orders):
        yield


def _serves(run: Run, made_with: Setup, wanted: Setup) -> bool:
    """Whether a run would have gone the same way if it had been told to stop elsewhere."""
    if made_with == wanted:
        return True
    if run.shows("parted"):
        return False
    is_as_tentative = made_with.is_tentative == wanted.is_tentative or not run.doubts
    if made_with.horizon == wanted.horizon and is_as_tentative:
        return True
    steps = min(wanted.horizon.steps, DEFAULT_STEPS) if wanted.is_tentative else wanted.horizon.steps
    is_finished = not run.stopped and run.code is not None
    return is_finished and run.iterations <= steps
