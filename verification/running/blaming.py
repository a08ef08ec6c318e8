"""Blames safegrad for a failure that only its own runs have, in whoever's frames it surfaces."""

from collections.abc import Iterable
from dataclasses import replace

from ...probe.protocol import OUR_ORIGINS, Failure, Record
from ...probe.vocabulary import NO_CUDA, OTHER
from .runs import Horizon, Run, Setup, interventions_for

# The program alone gets this many times as long as the run that failed, and these seconds more.
PATIENCE = 3
GRACE = 10.0


def blamed(observed: Run, setup: Setup, plain_runs: Iterable[Run]) -> Run:
    """`plain_runs` are of the same version of the program."""
    failure = _disputable(observed)
    if failure is None:
        return observed
    if not any(_only_observes(setup, plain) and _got_past(plain, failure, observed) for plain in plain_runs):
        return observed
    return _made_ours(observed, failure)


def setup_alone(plain: Run) -> Setup | None:
    """For the run that tells whether the program fails so by itself. Even a plain run records gradients."""
    if _disputable(plain) is None:
        return None
    return Setup(Horizon(seconds=PATIENCE * plain.seconds + GRACE), is_alone=True)


def blamed_by_run_alone(plain: Run, alone: Run) -> Run:
    failure = _disputable(plain)
    failures = [each for record in alone.records.values() for each in record["failures"]]
    if failure is None or any(_is_alike(failure, other) for other in failures):
        return plain
    # It ended well, was still going, or came to an error of autograd's.
    got_past = alone.code in (0, None) or any(other["kind"] not in (OTHER, NO_CUDA) for other in failures)
    return _made_ours(plain, failure) if got_past else plain


def _disputable(run: Run) -> Failure | None:
    failure = run.failure
    return failure if failure and failure["origin"] == "program" and failure["kind"] == OTHER else None


def _made_ours(run: Run, failure: Failure) -> Run:
    return replace(run, records={process: _as_ours(record, failure) for process, record in run.records.items()})


def is_our_failure(run: Run) -> bool:
    """Such a run proves nothing, neither about the program nor about a patch."""
    return run.failure is not None and run.failure["origin"] in OUR_ORIGINS


def _only_observes(setup: Setup, plain: Run) -> bool:
    """Any other run changes the program on purpose, and its failure may speak against that change."""
    is_changed = setup.jitter or setup.nudge
    return not is_changed and setup.interventions <= {"snapshot", *interventions_for(plain)}


def _got_past(plain: Run, failure: Failure, observed: Run) -> bool:
    failures = [each for record in plain.records.values() for each in record["failures"]]
    if any(_is_alike(failure, other) for other in failures):
        return False
    if plain.succeeded:
        return not plain.stopped or plain.iterations > failure["iteration"]
    if plain.failure is None or plain.failure["kind"] == OTHER:
        return False
    # The observed run has not yet come to the fault that ended the plain one. A compiler's leaves no trace there.
    is_before_fault = not observed.faults and not observed.violations and not plain.compiled
    return is_before_fault and failure["iteration"] <= plain.failure["iteration"] and not plain.failure["in_compiler"]


def _is_alike(failure: Failure, other: Failure) -> bool:
    """By the exception's type and its line, since a message may hold an address or a time."""
    types = {each["message"].partition(":")[0] for each in (failure, other)}
    lines = {tuple(place[:2]) for each in (failure, other) for place in each["stack"][:1]}
    return len(types) == 1 and len(lines) <= 1


def _as_ours(record: Record, failure: Failure) -> Record:
    failures: list[Failure] = []
    for each in record["failures"]:
        is_ours = each["origin"] == "program" and _is_alike(each, failure)
        failures.append({**each, "origin": "safegrad"} if is_ours else each)
    return {**record, "failures": failures, "failure": next(iter(failures), None)}
