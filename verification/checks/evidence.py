"""The check that the runs show the right gradients."""

from collections.abc import Iterator

from ...faults.registry import CODE_OF_KIND, SYMPTOMS
from ...probe.protocol import STEPS_PAST_FAULT, Reach
from ...source.text import Sources
from ..comparing.agreement import agree, departure
from ..comparing.compare import Comparison, is_informative
from ..comparing.coverage import unreached_change
from ..comparing.pairs import Pair, is_finite
from ..readings.slopes import SlopeCheck, Unmeasurable
from ..running.excuses import Excuse, excuse_for
from ..running.runs import Run, first_failed
from ..trial import Trial
from .check import Check, against
from .paths import repeated_on_the_way_out

ALL_ZERO = "every gradient after the fault is zero, which proves nothing"
HIDDEN_BY_HOOK = "a saved-tensor hook switches off the checks that the verdict relies on, and the fault is still there"


class Evidence(Check):
    name = "evidence"
    text = (
        "Every changed expression ran, with autograd's checks on. The gradients that the fault reaches are the "
        "expected ones, over steps on which they were finite and not zero."
    )

    def refutations(self, trial: Trial) -> Iterator[str]:
        if not trial.deciding.run.succeeded:
            yield f"the patched program {trial.deciding.run.problem}"
        if not trial.observed.run.succeeded:
            return

        if trial.reference.is_by_slope and trial.agreement.is_equal:
            yield from _wrong_slope(trial)
        elif proof := trial.proof("gradient"):
            yield against(trial, proof)
        if difference := departure(trial.observed, trial.deciding):
            yield against(trial, difference.text)
        if _hides_fault_behind_hook(trial):
            yield HIDDEN_BY_HOOK
        for violation in trial.examination.survey.left_in(trial.observed.run):
            yield f"{CODE_OF_KIND[violation['kind']]} remains, at step {violation['step']}"

    def doubts(self, trial: Trial) -> Iterator[str]:
        if not trial.observed.run.succeeded:
            yield f"under observation, the patched program {trial.observed.run.problem}"
        for run in (trial.reference.run, trial.deciding.run, trial.observed.run):
            for reason in run.unobserved:
                yield f"the program could not be observed in full: {reason}"
        if trial.agreement.doubt:
            yield trial.agreement.doubt
        yield from _unshared_failures(trial)
        yield from _unreached(trial)
        yield from _unopened(trial)
        if trial.reference.is_by_slope:
            yield from _unproven_slope(trial)
            return

        comparison = trial.agreement.comparison
        yield from too_little_compared(comparison, trial.faulty_runs, _is_stopped_awake(trial))
        yield from _stopped_at_the_fault(trial)
        if _dormant_terms(trial):
            yield from _with_terms_awake(trial)


def _hides_fault_behind_hook(trial: Trial) -> bool:
    """Any saved-tensor hook turns off torch's version check, so a patch that adds one silences the fault."""
    patched, faulty = trial.observed.run, trial.faulty_runs
    if _has_hooked_fault(patched):
        return not any(map(_has_hooked_fault, faulty))
    # A hook that keeps copies is the snapshot itself, for every tensor. In a correct program that is mere offloading.
    is_newly_shielded = patched.shows("shields_writes") and not any(run.shows("shields_writes") for run in faulty)
    return is_newly_shielded and any(run.faults for run in faulty)


def _has_hooked_fault(run: Run) -> bool:
    return any(fault["facts"].get("hooked") for fault in run.faults)


def _unreached(trial: Trial) -> Iterator[str]:
    old = trial.examination.sources
    new = trial.patched.sources
    before = trial.faulty_runs[0].places | trial.reference.run.places
    after = trial.observed.run.places | repeated_on_the_way_out(old, new, trial.observed.run.places)
    if not unreached_change(old, new, before, after):
        return

    # Only now is it worth running the project's other programs.
    others_before, others_after = trial.elsewhere()
    before.update(*(run.places for run in others_before))
    after.update(*(run.places for run in others_after))
    place = unreached_change(old, new, before, after)
    if place:
        yield f"{place} is changed, but never ran"


def _unopened(trial: Trial) -> Iterator[str]:
    opened = {path for record in trial.observed.run.records.values() for path in record["opened"]}
    for path in trial.must_be_opened:
        if str(path) not in opened:
            yield f"{path.name} is changed, but the run never opened it"


def too_little_compared(comparison: Comparison, faulty_runs: list[Run], is_stopped: bool) -> Iterator[str]:
    """Each optimizer that a fault reaches needs evidence of its own. Another's steps say nothing about it."""
    reaches = list(_reaches(faulty_runs))
    for process, reach in reaches:
        yield from _too_little(_reached(comparison, process, reach), comparison, is_stopped)
    if not reaches:
        gradients = _from_last_fault(comparison, faulty_runs)
        yield from _too_little(gradients, comparison, is_stopped=False)


def _reaches(runs: list[Run]) -> Iterator[tuple[str, Reach]]:
    for run in runs:
        for process, record in run.records.items():
            for reach in record["reaches"]:
                yield process, reach


def _reached(comparison: Comparison, process: str, reach: Reach) -> list[Pair]:
    parameters = {(process, reach["optimizer"], index) for index in reach["parameters"]}
    behind_fault = (pair for pair in comparison.gradients if pair.parameter in parameters)
    return [pair for pair in behind_fault if pair.step >= reach["step"]]


def _from_last_fault(comparison: Comparison, faulty_runs: list[Run]) -> list[Pair]:
    """The gradients from the last fault on. For a fault after the last gradients, those."""
    last_fault = max(run.last_fault for run in faulty_runs)
    if last_fault >= comparison.noisy_from:
        return []
    last_compared = max((pair.iteration for pair in comparison.gradients), default=0)
    start = min(last_fault, last_compared)
    return [pair for pair in comparison.gradients if pair.iteration >= start]


def _too_little(gradients: list[Pair], comparison: Comparison, is_stopped: bool) -> Iterator[str]:
    first_step = min((pair.step for pair in gradients), default=0)
    if any(not is_finite(pair.expected) for pair in gradients if pair.step == first_step):
        yield f"the expected gradients are not finite at step {first_step}"

    if not any(map(is_informative, gradients)):
        if comparison.is_noisy:
            step = comparison.noisy_from
            yield f"from step {step}, two runs differ too much to tell right from wrong"
        yield ALL_ZERO

    if is_stopped:
        moving = {pair.parameter for pair in gradients if pair.expected[0] != 0}
        for pair in gradients:
            if pair.parameter not in moving:
                yield f"{pair.what} is zero for as far as the run went, which proves nothing about it"


def _stopped_at_the_fault(trial: Trial) -> Iterator[str]:
    run = trial.reference.run
    stale_at = [fault["iteration"] for fault in run.faults if SYMPTOMS[fault["kind"]].is_old_graph]
    if run.is_cut_short and stale_at and run.iterations <= min(stale_at):
        problem = "the run was stopped at the fault, where a wrong detach does not show yet"
        advice = f"give --steps {min(stale_at) + STEPS_PAST_FAULT} or more"
        yield f"{problem}; {advice if run.stopped else 'mend the failure that ends it'}"


def _unshared_failures(trial: Trial) -> Iterator[str]:
    """A failure is excused because both versions have it, and at the same point."""
    reference = trial.reference
    expected = _excused(reference.run, reference.sources)
    for run in (trial.deciding.run, trial.observed.run):
        found = _excused(run, trial.patched.sources)
        if reference.run.stopped or run.stopped:
            continue
        for (kind, *_), _ in sorted(expected ^ found):
            yield f"only one of the two versions fails with {kind} at that point, so the patch bears on that failure"


def _excused(run: Run, sources: Sources) -> set[tuple[Excuse, int]]:
    return {(excuse_for(failure, sources), failure["iteration"]) for failure in run.excused}


def _dormant_terms(trial: Trial) -> list[str]:
    """The places where the program multiplied a term by zero for as far as it was compared."""
    unseen_from = trial.agreement.comparison.noisy_from
    terms = _dormant(trial.reference.run)
    return [place for place, woke in terms.items() if woke is None or woke >= unseen_from]


def _dormant(run: Run) -> dict[str, int | None]:
    """Each term that was multiplied by zero, and the iteration at which that ended."""
    terms: dict[str, int | None] = {}
    for record in run.records.values():
        terms.update(record["dormant"])
    return terms


def _is_stopped_awake(trial: Trial) -> bool:
    """Whether a zero gradient may yet change, and no term that is multiplied by zero explains it."""
    return trial.is_partial and not _dormant_terms(trial)


def _with_terms_awake(trial: Trial) -> Iterator[str]:
    before, after = trial.briefly("weigh-zero-terms")
    place = _dormant_terms(trial)[0]
    premise = f"a term at {place} is multiplied by zero, and once it has a weight,"
    if failed := first_failed(before.run, after.run):
        yield f"{premise} the program {failed.problem}"

    agreement = agree(before, after)
    if not agreement.is_equal:
        difference = agreement.comparison.difference
        reason = difference.text if difference else agreement.doubt
        yield f"{premise} {reason}"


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


def _failed_checks(trial: Trial) -> list[SlopeCheck]:
    if isinstance(trial.slopes, Unmeasurable):
        return []
    return [check for check in trial.slopes if not check.holds]


def _has_stops(trial: Trial) -> bool:
    _, patched = trial.briefly("count-stops")
    return any(record["stops"] for record in patched.run.records.values())


def _mismatch(check: SlopeCheck) -> str:
    gradient = f"the gradient is {check.gradient:.6g}"
    return f"at step {check.step}, {gradient} where the loss has slope {check.slope:.6g}"
