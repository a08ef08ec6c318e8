"""Runs the unpatched program, as it is and past its faults, to learn what is wrong and what it may have meant."""

from dataclasses import dataclass, replace
from functools import cached_property

from ..probe.protocol import NO_CUDA, OTHER, STEPS_PAST_FAULT
from ..source.text import Sources
from .comparing.agreement import departure
from .oracles.oracle import Oracles
from .oracles.references import Flaw, Reference
from .oracles.rivals import further_references, references_of
from .running.experiments import Experiment, aids_for
from .running.runner import Runner
from .running.runs import Horizon, Program, Run, Setup


@dataclass(frozen=True)
class Examination:
    original: Experiment  # with no aid
    # With the fewest aids. None if the program failed for a reason that no aid touches.
    base: Experiment | None = None
    references: tuple[Reference, ...] = ()
    # How a program that runs departs from its snapshot reference.
    silent_difference: str | None = None
    oracles: Oracles = list

    @property
    def program(self) -> Program:
        return self.original.program

    @property
    def sources(self) -> Sources:
        return self.original.sources

    @property
    def plain(self) -> Run:
        return self.original.run

    @property
    def aided(self) -> Run | None:
        return self.base and self.base.run

    @cached_property
    def mixed_references(self) -> tuple[Reference, ...]:
        if self.base is None or self.is_clean or not self.base.run.succeeded:
            return ()
        return further_references(self.base, self.references, self.oracles())

    @property
    def is_clean(self) -> bool:
        return self.plain.succeeded and self.silent_difference is None

    @property
    def has_fault(self) -> bool:
        """Whether what is wrong is autograd's or the compiler's business."""
        if self.plain.succeeded or self.aided is None:
            return self.silent_difference is not None
        if not _is_foreign(self.plain):
            return True
        got_further = self.aided.succeeded or self.aided.problem != self.plain.problem
        return self.aided.compiled and got_further


def examine(runner: Runner, program: Program, sources: Sources, oracles: Oracles, reach: int = 0) -> Examination:
    """`reach` is an iteration at which a fault is known to lie, though this version fails before it."""
    original = Experiment(runner, program, sources, Setup(runner.horizon))
    if original.run.lacks_cuda:
        original = replace(original, program=replace(program, cuda_on_cpu=True))
    return _examine(original, oracles, reach)


def _examine(original: Experiment, oracles: Oracles, reach: int) -> Examination:
    plain = original.run
    if _is_beyond_aids(plain):
        return Examination(original)

    horizon = _observed_horizon(original, reach)
    aids = aids_for(plain)
    observed = original.varied("snapshot", *aids, horizon=horizon, is_tentative=not plain.succeeded)
    base = observed.surviving()

    newly_intended = _intended(plain, base.run) - original.program.intended
    if newly_intended:
        program = replace(original.program, intended=original.program.intended | newly_intended)
        return _examine(replace(original, program=program), oracles, reach)

    if not plain.succeeded:
        return Examination(original, base, references_of(base, oracles()), oracles=oracles)
    if not base.run.succeeded:
        flaw = Flaw("evidence", f"under observation, the program {base.run.problem}")
        return Examination(original, base, (Reference("original", base, flaw=flaw),))
    if base.run.has_silent_fault:
        difference = departure(base, original)
        if difference:
            references = references_of(base, oracles())
            return Examination(original, base, references, difference.text, oracles)
    return Examination(original, base, (Reference("original", base),))


def _is_beyond_aids(plain: Run) -> bool:
    """Whether the run timed out, or failed for a reason that is neither autograd's nor the compiler's."""
    if plain.succeeded:
        return False
    if plain.code is None:
        return True
    failed_in_compiler = bool(plain.failure and plain.failure["in_compiler"])
    may_be_compiler = plain.crashed or plain.compiled or failed_in_compiler
    return _is_foreign(plain) and not may_be_compiler


def _observed_horizon(original: Experiment, reach: int) -> Horizon:
    horizon = original.setup.horizon
    if not horizon.seconds:
        return horizon
    # An observed run is slower, and has to get past the place where the plain one failed.
    failure = original.run.failure
    failed_at = failure["iteration"] if failure else 0
    return horizon.at_least(max(failed_at, reach) + STEPS_PAST_FAULT)


def _is_foreign(run: Run) -> bool:
    """Whether a run that failed shows no error that a family of faults knows."""
    return run.failure is None or run.failure["kind"] in (OTHER, NO_CUDA)


def _intended(plain: Run, aided: Run) -> frozenset[str]:
    """An error is caught on purpose if nothing would have been trained without it. A write is meant if it is undone."""
    unused: set[str] = set()
    undone: set[str] = set()
    for record in aided.records.values():
        undone.update(record["undone"])
        if plain.has_backward:
            unused.update(record["unused"])
    return frozenset((plain.caught & unused) | undone)
