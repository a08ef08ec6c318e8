"""The first obligation."""

from collections.abc import Iterator

from ...faults.stale_graph.rule import OLD_GRAPHS
from ...probe.protocol import STEPS_PAST_FAULT, Reach
from ..comparing.agreement import agree, departure
from ..comparing.compare import Comparison, is_informative
from ..comparing.coverage import unreached_change
from ..comparing.pairs import Pair, is_finite
from ..oracles.slopes import Check, Unmeasurable
from ..running.runs import Run
from ..trial import Trial
from .obligation import Obligation, against

ALL_ZERO = "every gradient after the fault is zero, which proves nothing"


class Evidence(Obligation):
    name = "evidence"
    text = (
        "Every changed expression ran, with autograd's checks on. The gradients that the fault reaches equal the "
        "reference's, over steps on which they were finite and not zero."
    )

    def refutations(self, trial: Trial) -> Iterator[str]:
        if not trial.deciding.run.succeeded:
            yield f"the patched program {trial.deciding.run.problem}"
        if not trial.observed.run.succeeded:
            return
        if trial.reference.is_by_slope and trial.agreement.is_equal:
            yield from _wrong_slope(trial)
        elif (proof := trial.agreement.proof) and proof.aspect == "gradient":
            yield against(trial, proof.text)
        if difference := departure(trial.observed, trial.deciding):
            yield against(trial, difference.text)
        if _has_hooked_fault(trial.observed.run) and not any(map(_has_hooked_fault, trial.faulty_runs)):
            yield "a saved-tensor hook switches off the checks that the verdict relies on, and the fault is still there"

    def doubts(self, trial: Trial) -> Iterator[str]:
        if not trial.observed.run.succeeded:
            yield f"under observation, the patched program {trial.observed.run.problem}"
        if trial.agreement.doubt:
            yield trial.agreement.doubt
        yield from _unreached(trial)
        if trial.reference.is_by_slope:
            yield from _unproven_slope(trial)
            return
        yield from too_little_compared(trial.agreement.comparison, trial.faulty_runs, _is_stopped_awake(trial))
        yield from _stopped_at_the_fault(trial)
        if _dormant_terms(trial):
            yield from _with_terms_awake(trial)


def _has_hooked_fault(run: Run) -> bool:
    return any(fault["facts"].get("hooked") for fault in run.faults)


def _unreached(trial: Trial) -> Iterator[str]:
    old, new = trial.examination.sources, trial.patched.sources
    before, after = trial.faulty_runs[:1], [trial.observed.run]
    if not trial.reference.rewrites:
        before.append(trial.reference.run)
    if unreached_change(old, new, before, after):
        others_before, others_after = trial.elsewhere()
        if place := unreached_change(old, new, before + others_before, after + others_after):
            yield f"{place} is changed, but never ran"
    opened = {path for record in trial.observed.run.records.values() for path in record["opened"]}
    for path in trial.must_be_opened:
        if str(path) not in opened:
            yield f"{path.name} is changed, but the run never opened it"


def too_little_compared(comparison: Comparison, faulty_runs: list[Run], is_stopped: bool) -> Iterator[str]:
    """Each optimizer that a fault reaches needs evidence of its own. Another's steps say nothing about it."""
    reaches = [
        (process, reach)
        for run in faulty_runs
        for process, record in run.records.items()
        for reach in record["reaches"]
    ]
    for process, reach in reaches:
        yield from _too_little(_reached(comparison, process, reach), comparison, is_stopped)
    if not reaches:
        last_fault = max(run.last_fault for run in faulty_runs)
        start = min(last_fault, max((pair.iteration for pair in comparison.gradients), default=0))
        after = [pair for pair in comparison.gradients if pair.iteration >= start]
        yield from _too_little(after if last_fault < comparison.noisy_from else [], comparison, is_stopped=False)


def _reached(comparison: Comparison, process: str, reach: Reach) -> list[Pair]:
    parameters = {(process, reach["optimizer"], index) for index in reach["parameters"]}
    return [pair for pair in comparison.gradients if pair.parameter in parameters and pair.step >= reach["step"]]


def _too_little(gradients: list[Pair], comparison: Comparison, is_stopped: bool) -> Iterator[str]:
    first = min((pair.step for pair in gradients), default=0)
    if any(not is_finite(pair.expected) for pair in gradients if pair.step == first):
        yield f"the reference's gradients are not finite at step {first}"
    if not any(map(is_informative, gradients)):
        if comparison.is_noisy:
            yield f"from step {comparison.noisy_from}, two runs differ too much to tell right from wrong"
        yield ALL_ZERO
    if is_stopped:
        moving = {pair.parameter for pair in gradients if pair.expected[0] != 0}
        for pair in gradients:
            if pair.parameter not in moving:
                yield f"{pair.what} is zero for as far as the run went, which proves nothing about it"


def _stopped_at_the_fault(trial: Trial) -> Iterator[str]:
    run = trial.reference.run
    stale = [fault["iteration"] for fault in run.faults if fault["kind"] in OLD_GRAPHS]
    if run.stopped and stale and run.iterations <= min(stale):
        needed = min(stale) + STEPS_PAST_FAULT
        yield f"the run was stopped at the fault, where a wrong detach does not show yet; give --steps {needed} or more"


def _dormant_terms(trial: Trial) -> list[str]:
    """The places where the program multiplied a term by zero for as far as it was compared."""
    original, followed = (_dormant(run) for run in trial.faulty_runs)
    # A rewrite moves lines, and may have a zero of its own.
    terms = followed if original or not trial.reference.rewrites else {}
    unseen_from = trial.agreement.comparison.noisy_from
    return [place for place, woke in terms.items() if woke is None or woke >= unseen_from]


def _dormant(run: Run) -> dict[str, int | None]:
    return {place: woke for record in run.records.values() for place, woke in record["dormant"].items()}


def _is_stopped_awake(trial: Trial) -> bool:
    return trial.is_partial and not _dormant_terms(trial)


def _with_terms_awake(trial: Trial) -> Iterator[str]:
    before, after = trial.briefly("weigh-zero-terms")
    premise = f"a term at {_dormant_terms(trial)[0]} is multiplied by zero, and once it has a weight,"
    if failed := next((run for run in (before.run, after.run) if not run.succeeded), None):
        yield f"{premise} the program {failed.problem}"
    agreement = agree(before, after)
    if not agreement.is_equal:
        difference = agreement.comparison.difference
        yield f"{premise} {difference.text if difference else agreement.doubt}"


def _wrong_slope(trial: Trial) -> Iterator[str]:
    # Finite differences see through a `detach`, so they prove nothing against a program that has one.
    for check in _failed_checks(trial):
        if check.gradient == 0 or not _has_stops(trial):
            yield _mismatch(check)


def _unproven_slope(trial: Trial) -> Iterator[str]:
    if isinstance(trial.slopes, Unmeasurable):
        yield str(trial.slopes)
        return
    for check in _failed_checks(trial):
        yield f"{_mismatch(check)}, and a `detach` or `no_grad` that may be meant could be why"
    if trial.slopes[0].is_flat:
        yield f"at step {trial.slopes[0].step}, the loss does not depend on the parameters"


def _failed_checks(trial: Trial) -> list[Check]:
    return [] if isinstance(trial.slopes, Unmeasurable) else [check for check in trial.slopes if not check.holds]


def _has_stops(trial: Trial) -> bool:
    return any(record["stops"] for record in trial.briefly("count-stops")[1].run.records.values())


def _mismatch(check: Check) -> str:
    return f"at step {check.step}, the gradient is {check.gradient:.6g} where the loss has slope {check.slope:.6g}"
