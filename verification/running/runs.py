"""A program, the ways to run it, and what one run left behind."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from ...faults.registry import SYMPTOMS
from ...probe.comparing.format import Feature
from ...probe.protocol import (
    DEFAULT_STEPS,
    Failure,
    Fault,
    Jitter,
    Nudge,
    Place,
    Record,
    RecordedDoubt,
    Violation,
    gradient_size,
)
from ...probe.vocabulary import NO_CUDA, Aimed, Intervention, Kind, is_aimed
from . import problems
from .saved_files import SavedFile
from .saved_step import SavedStep

# Files that a version has in another state than the disk: where the contents are, or None if it lacks one.
Layered = tuple[tuple[Path, Path | None], ...]


@dataclass(frozen=True)
class Program:
    command: tuple[str, ...]
    folder: Path
    cuda_on_cpu: bool = False  # it names CUDA, and there is none
    intended: frozenset[str] = frozenset()  # errors that it catches on purpose, and writes that it undoes
    layered: Layered = ()
    start: SavedStep | None = None
    without: frozenset[Feature] = frozenset()

    def __str__(self) -> str:
        return shlex.join(self.command)


@dataclass(frozen=True)
class Horizon:
    """A run is stopped once it has had both. With no seconds, it is stopped after exactly that many steps."""

    steps: int = DEFAULT_STEPS
    seconds: float = 0.0

    def at_least(self, steps: int) -> "Horizon":
        return Horizon(max(self.steps, steps), self.seconds)


@dataclass(frozen=True)
class Setup:
    """How a program is run. `Plan` says what each field does."""

    horizon: Horizon
    interventions: frozenset[Intervention] = frozenset()
    is_tentative: bool = False
    window: int = 0
    expected: tuple[tuple[str, float], ...] = ()
    jitter: Jitter | None = None
    traced: tuple[int, int] | None = None
    nudge: tuple[int, int, float] | None = None
    gradients: str = ""  # a name for that folder
    disturbed: frozenset[str] = frozenset()
    is_alone: bool = False  # nothing counts its steps, so it is killed after the horizon's seconds
    is_repeat: bool = False  # changes nothing but the cache's key

    @property
    def aimed(self) -> frozenset[Intervention]:
        return frozenset(each for each in self.interventions if is_aimed(each))

    def planned_nudge(self) -> Nudge | None:
        if self.nudge is None:
            return None
        optimizer, step, size = self.nudge
        return Nudge(optimizer=optimizer, step=step, size=size)


@dataclass(frozen=True)
class Allowances:
    """What the user lets a run do beyond the default."""

    network: bool = False
    unconfined: bool = False  # starting any program where the system cannot confine it


@dataclass(frozen=True)
class Refusals:
    """What a run was kept from doing. `Note` says what each text is."""

    writes: tuple[str, ...] = ()
    connections: tuple[str, ...] = ()
    lookups: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    denials: tuple[str, ...] = ()  # lines of its output, such as "Permission denied", where no monitor names the path
    ends: tuple[str, ...] = ()  # where a refused connection ended it, after its training


Flag = Literal["parted", "is_sampled", "slept", "overslept", "shields_writes", "trains_on_evaluation", "replayed"]


@dataclass(frozen=True)
class Run:
    records: Mapping[str, Record]  # by process
    code: int | None = 0  # None if it timed out
    output: str = ""  # its last lines
    timeout: float = 0.0
    cuda_on_cpu: bool = False
    seconds: float = 0.0
    excused: tuple[Failure, ...] = ()  # see `excuses`
    refusals: Refusals = Refusals()
    unrecorded: tuple[str, ...] = ()  # why a process that may have trained has no record
    lacks_determinism: bool = False  # whether torch refused an operation, or warned of it, for that
    files: Mapping[str, SavedFile] = field(default_factory=dict)  # what an observed run has saved, by name

    @property
    def unobserved(self) -> list[str]:
        """Why a part of what it may have trained was not seen."""
        in_processes = [reason for record in self.records.values() for reason in record["unobserved"]]
        return [*self.unrecorded, *in_processes]

    def shows(self, flag: Flag) -> bool:
        """Whether any process's record says so."""
        return any(record[flag] for record in self.records.values())

    @property
    def is_cut_short(self) -> bool:
        """By safegrad, or by a failure that is excused."""
        return self.stopped or bool(self.excused)

    @cached_property
    def failure(self) -> Failure | None:
        """The exception that matters: a rank's own, before that of the launcher which reports it."""
        return problems.first_failure(list(self.records.values()), self.stopped)

    @property
    def caught(self) -> set[str]:
        """The backward calls that raised, if the program got over that."""
        if self.code != 0 or any(record["failure"] for record in self.records.values()):
            return set()
        return {call for record in self.records.values() for call in record["caught"]}

    @property
    def stopped(self) -> bool:
        return any(record["stopped"] for record in self.records.values())

    @property
    def succeeded(self) -> bool:
        if self.failure is not None or self.code is None:
            return False
        return self.code == 0 or self.stopped

    @property
    def crashed(self) -> bool:
        """Whether a signal killed it."""
        return self.code is not None and self.code < 0

    @property
    def problem(self) -> str:
        """Why it did not succeed, to follow "the program"."""
        return problems.describe(self.code, self.failure, self.output, self.timeout)

    @property
    def faults(self) -> list[Fault]:
        return [fault for record in self.records.values() for fault in record["faults"]]

    @property
    def violations(self) -> list[Violation]:
        """Some show only where the ranks' reports are put side by side."""
        found: list[Violation] = []
        reports: dict[tuple[Kind, Aimed], list[tuple[Record, Violation]]] = {}
        for record in self.records.values():
            for violation in record["violations"]:
                if SYMPTOMS[violation["kind"]].across_ranks:
                    reports.setdefault((violation["kind"], violation["intervention"]), []).append((record, violation))
                else:
                    found.append(violation)
        for (kind, _), of_ranks in reports.items():
            if merge := SYMPTOMS[kind].across_ranks:
                found += merge(of_ranks)
        return found

    @property
    def first_not_finite(self) -> int:
        """The first iteration, of those recorded, whose step consumed a gradient that is not finite. Else 0."""
        steps = (step for record in self.records.values() for step in record["steps"])
        return min((step["iteration"] for step in steps if not math.isfinite(gradient_size(step))), default=0)

    @property
    def has_silent_fault(self) -> bool:
        return any(map(is_silent, self.faults))

    @property
    def last_fault(self) -> int:
        """The iteration of the last new fault. Silent ones, and then violations, count only where there is no other."""
        raising = [fault for fault in self.faults if not is_silent(fault)]
        return max((fault["iteration"] for fault in raising or self.faults or self.violations), default=1)

    @property
    def doubts(self) -> list[RecordedDoubt]:
        return [doubt for record in self.records.values() for doubt in record["doubts"]]

    def suggested(self, reading: str) -> frozenset[Aimed]:
        """The interventions by which another run would follow this reading of the faults."""
        return frozenset(each for record in self.records.values() for each in record["suggested"].get(reading, ()))

    @property
    def effective(self) -> frozenset[Aimed]:
        return frozenset(each for record in self.records.values() for each in record["effective"])

    @property
    def compiled(self) -> bool:
        return any(record["compiled"] for record in self.records.values())

    @property
    def device(self) -> str:
        if self.cuda_on_cpu:
            return "cpu (in place of cuda)"
        devices = {device for record in self.records.values() for device in record["devices"]}
        return "+".join(sorted(devices)) or "cpu"

    @property
    def iterations(self) -> int:
        return max((record["iterations"] for record in self.records.values()), default=0)

    @property
    def has_backward(self) -> bool:
        return any(record["backwards"] for record in self.records.values())

    @property
    def has_gradient(self) -> bool:
        """Whether any optimizer ever had one to consume."""
        for record in self.records.values():
            for step in record["steps"]:
                if any(parameter["grad"] for parameter in step["parameters"]):
                    return True
        return False

    @property
    def coarsest(self) -> float:
        """The largest rounding error of the half-precision or TF32 arithmetic that it used, or 0."""
        return max((record["coarsest"] for record in self.records.values()), default=0.0)

    @property
    def lacks_cuda(self) -> bool:
        return bool(self.failure and self.failure["kind"] == NO_CUDA)

    @cached_property
    def places(self) -> set[Place]:
        """The statements and conditional parts that ran."""
        return self._places("ran")

    def _places(self, field: Literal["ran", "constructing"]) -> set[Place]:
        # JSON has turned each place into a list, which a set cannot hold.
        return {(*place,) for record in self.records.values() for place in record[field]}

    def ran(self, path: Path) -> set[int]:
        return _lines_in(path, self.places)

    def ran_after_construction(self, path: Path) -> set[int]:
        return _lines_in(path, self.places - self._places("constructing"))

    def differentiated(self, path: Path) -> set[int]:
        """The lines whose operations a backward ran through."""
        lines: set[int] = set()
        for record in self.records.values():
            lines.update(record["differentiated"].get(str(path), ()))
        return lines


def _lines_in(path: Path, places: set[Place]) -> set[int]:
    return {place[1] for place in places if place[0] == str(path)}


def first_failed(*runs: Run) -> Run | None:
    for run in runs:
        if not run.succeeded:
            return run
    return None


def is_silent(fault: Fault) -> bool:
    """Whether torch raises nothing for it."""
    return bool(fault["facts"].get("silent"))


def is_loud(fault: Fault) -> bool:
    """Whether eager autograd raises an error for it."""
    return not SYMPTOMS[fault["kind"]].is_compilers and not is_silent(fault)


def interventions_for(run: Run) -> set[Intervention]:
    """Those that would carry the program past what this run met."""
    interventions: set[Intervention] = set()
    symptom = SYMPTOMS.get(run.failure["kind"]) if run.failure else None
    if symptom and symptom.intervention:
        interventions.add(symptom.intervention)
    if any(SYMPTOMS[fault["kind"]].is_old_graph for fault in run.faults):
        interventions.add("retain")
    return interventions
