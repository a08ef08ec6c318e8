"""The reference keeps every finite value, and mends as little as makes the gradients finite."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...probe.protocol import Violation
from ...probe.torch_facts import DOMAINS, STATISTICS
from ...probe.vocabulary import aimed
from ...verification.comparing.agreement import agree
from ...verification.comparing.pairs import Scope
from ...verification.readings.family import Readings
from ...verification.readings.parts import Part
from ...verification.readings.references import Doubt, Flaw
from ...verification.running.experiments import Experiment
from ...verification.running.runs import Run
from .rule import (
    DIVERGED,
    MEND_FORMULAS,
    MEND_GRADIENTS,
    MEND_VALUES,
    NOT_FINITE,
    OTHER_FILLER,
    OVERFLOW,
    SINGULAR,
    UNDEFINED,
    WIDEN,
)

# A guard moves the values at a singular point a little. This rounding error allows 1e-4 of a tensor's norm.
LOOSELY = Scope(readouts=True, slack=1.8e-6)
SAME_LOSS = 1e-3
DIVERGES = (
    "the weights grow without bound; a lower learning rate, a warm-up or clipping may help, and trains differently"
)
UNEXPLAINED = "the gradient is not finite in float64 either, and it belongs to elements that the loss depends on"
LOSS_IS_NAN = "the loss itself depends on a NaN that comes with the data"
LOSS_STAYS_NAN = "another term leaves the loss NaN and the gradients finite, as a mean over no labels does"
CHANGES_LOSS = "the program has a use of its own for those NaN: with numbers in their place, an earlier loss changes"
NO_LIMIT = "the result is undefined there, and training depends on the number that takes its place"
TOO_FEW = "the patch takes a statistic of too few values as zero, and they may be meant to be skipped"
EMPTY_ROWS = "the loss depends on rows that are masked whole, which the patch lets attend to every key alike"
# The operations whose undefined result has a usual value. That is a guess, so the user is asked.
USUAL_VALUES = {
    "div": "the loss depends on a quotient 0 / 0, which the patch takes as zero, and whose limit may be another",
    "pow": "the loss depends on a power of a negative number, which the patch takes as zero; the sign may be the slip",
    **dict.fromkeys(("softmax", "log_softmax", "attention"), EMPTY_ROWS),
    **dict.fromkeys(STATISTICS, TOO_FEW),
}


class NotFiniteReadings(Readings):
    def part_for(self, before: Experiment, suspects: list[Violation]) -> Part:
        diagnosis = Part(tuple(suspects), before, flaw=Flaw("evidence", DIVERGES), scope=LOOSELY)
        if any(suspect["kind"] == DIVERGED for suspect in suspects):
            return diagnosis

        cured = before
        for cured in _attempts(before):
            if cured.run.succeeded and not _broken(cured.run) and _blamed(cured.run):
                return _judged(before, Part(_blamed(cured.run), cured, scope=LOOSELY))

        diverged = [violation for violation in cured.run.violations if violation["kind"] == DIVERGED]
        if diverged:
            return replace(diagnosis, violations=tuple(diverged))
        located = [each for each in cured.run.violations if each["kind"] == NOT_FINITE and "used" in each["stacks"]]
        found = (*_blamed(cured.run), *located[:1]) or tuple(suspects)
        reason = UNEXPLAINED if cured.run.succeeded else f"with it, the program {cured.run.problem}"
        # A GradScaler may just not have found its scale yet.
        is_fault = bool(_blamed(cured.run)) or not suspects[0]["facts"].get("skipped")
        return replace(diagnosis, violations=found, flaw=Flaw("evidence", reason), is_confirmed=is_fault)

    def part_for_failure(self, before: Experiment, failed: Run) -> Part | None:
        """NaN is to blame if the program gets further without it, or has trained on it."""
        mended = _with(before, MEND_GRADIENTS, MEND_VALUES, WIDEN).run
        if _blamed(mended) and (mended.succeeded or mended.problem != failed.problem):
            return self.part_for(before, list(_blamed(mended)))
        if failed.first_not_finite and (suspects := _broken(before.run)):
            return self.part_for(before, suspects)
        return None


def _attempts(before: Experiment) -> Iterator[Experiment]:
    """The least that may do comes first. Later ones are run only if they are asked for."""
    losses = _losses(before.run)[: _first_broken(before.run)]
    if all(map(math.isfinite, losses)) and _broken(before.run):
        yield _with(before, MEND_GRADIENTS)
    mended = _with(before, MEND_GRADIENTS, MEND_VALUES)
    if all(violation["facts"]["user"] in DOMAINS for violation in _blamed(mended.run)):
        # An input outside an operation's domain has nothing to do with the range of its dtype.
        yield mended
    wide = _with(mended, WIDEN)
    if wide.run.succeeded and any(violation["kind"] in (OVERFLOW, DIVERGED) for violation in wide.run.violations):
        yield wide
        return
    yield mended
    has_formulas = any("def backward" in file.text for file in before.sources.values())
    if has_formulas and _blamed((with_formulas := _with(mended, MEND_FORMULAS)).run):
        yield with_formulas


def _with(experiment: Experiment, *interventions: str) -> Experiment:
    return experiment.varied(*map(aimed, interventions))


def _first_broken(run: Run) -> int:
    """How many backward passes there are up to the first step that is not finite, or in all if NaN ends it sooner."""
    broken = [violation for violation in run.violations if violation["kind"] == NOT_FINITE]
    if not broken:
        return len(_losses(run))
    first = min(broken, key=lambda violation: violation["iteration"])
    record = next(record for record in run.records.values() if record["backwards"])
    iterations = [backward["iteration"] for backward in record["backwards"]]
    if first["facts"].get("skipped"):
        # A skipped step ends no iteration, and the passes after it have another scale.
        return sum(iteration < first["iteration"] for iteration in iterations) + 1
    return sum(iteration <= first["iteration"] for iteration in iterations)


def _losses(run: Run) -> list[float]:
    backwards = (backward for record in run.records.values() for backward in record["backwards"])
    return [backward["loss"] or 0.0 for backward in backwards]


def _broken(run: Run) -> list[Violation]:
    """The steps that have consumed a gradient that is not finite."""
    return [each for each in run.violations if each["kind"] in (NOT_FINITE, DIVERGED) and "read" in each["stacks"]]


def _blamed(run: Run) -> tuple[Violation, ...]:
    return tuple(violation for violation in run.violations if violation["kind"] in (SINGULAR, UNDEFINED, OVERFLOW))


def _judged(before: Experiment, part: Part) -> Part:
    cured = part.experiment
    losses = _losses(cured.run)
    if any(map(math.isnan, losses)):
        if any(violation["facts"].get("user") == "entry" for violation in part.violations):
            return replace(part, flaw=Flaw("evidence", LOSS_IS_NAN))
        part = replace(part, doubts=(Doubt(LOSS_STAYS_NAN),))
    is_overflow = any(violation["kind"] == OVERFLOW for violation in part.violations)
    for old, new in zip(_losses(before.run)[: _first_broken(before.run)], losses, strict=False):
        # Near an overflow, float32 has lost most of its digits already.
        if math.isfinite(old) and not math.isclose(old, new, rel_tol=SAME_LOSS) and not is_overflow:
            return replace(part, flaw=Flaw("nothing else changed", CHANGES_LOSS))

    filled = [violation for violation in part.violations if violation["facts"].get("matters")]
    operations = dict.fromkeys(violation["facts"]["user"] for violation in filled)
    # A batch that is too small for a statistic may be meant to be skipped, whatever number it would take.
    if STATISTICS.isdisjoint(operations) and (not filled or _is_indifferent_to_filler(cured)):
        return part
    if not operations.keys() <= USUAL_VALUES.keys():
        return replace(part, flaw=Flaw("evidence", NO_LIMIT))
    doubts = dict.fromkeys(Doubt(USUAL_VALUES[operation]) for operation in operations)
    return replace(part, doubts=(*part.doubts, *doubts))


def _is_indifferent_to_filler(cured: Experiment) -> bool:
    return agree(cured, _with(cured, OTHER_FILLER), replace(LOOSELY, readouts=False, losses=True)).is_equal


READINGS = NotFiniteReadings()
