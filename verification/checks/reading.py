"""The two checks on the reading itself: it counts each gradient once, and no other reading is as plausible."""

from collections.abc import Iterator

from ..running.runs import Run
from ..trial import Trial
from .check import Check, against

FROM_AN_EVALUATION = (
    "the loss would learn from values that were computed in eval mode; "
    "if they come from a cache, that may be meant to be cleared instead"
)


class Accounting(Check):
    name = "accounting"
    text = "Each backward's gradient is consumed once, by the optimizer that it was meant for, and none is lost."

    def refutations(self, trial: Trial) -> Iterator[str]:
        if not trial.observed.run.succeeded:
            return
        if proof := trial.proof("accounting"):
            yield against(trial, proof)

    def doubts(self, trial: Trial) -> Iterator[str]:
        """A reading that miscounts is no reference. This is for a patched program that miscounts by itself."""
        if trial.examination.is_clean:
            return
        for doubt in trial.observed.run.doubts:
            if doubt["kind"] == "accounting":
                yield doubt["reason"]


class NoOtherReading(Check):
    name = "no rival"
    text = (
        "Every other reading of the program trains the same, is impossible, or is set aside by a default that the "
        "verdict states."
    )

    def doubts(self, trial: Trial) -> Iterator[str]:
        for doubt in trial.reference.doubts:
            yield doubt.reason
        if trial.reference.is_by_slope:
            before, after = trial.briefly("count-stops")
            yield from removed_stops(before.run, after.run)
            if trial.observed.run.shows("trains_on_evaluation") and not trial.reference.run.shows(
                "trains_on_evaluation"
            ):
                yield FROM_AN_EVALUATION


def removed_stops(before: Run, after: Run) -> Iterator[str]:
    """Finite differences see every path to the loss, also one that the program stops on purpose, as for a target.

    A stop or an exit is surely a slip only if it is the one thing that cut the loss off.
    """
    if not (before.succeeded and after.succeeded):
        yield "the run that counts the program's `detach` and `no_grad` failed, so one that is meant may be gone"

    removed = _stops(before) - _stops(after)
    if removed > 1:
        yield "it undoes a `detach`, `.data` or `no_grad` for several values, and one may be meant for a target"
    removed_exits = _exits(before) - _exits(after)
    if removed == 1 and removed_exits > 0:
        yield "besides its other changes, it removes a `detach`, `.data` or `no_grad` that may be meant"
    if removed_exits > 1:
        yield "it keeps several values in the graph, and one may be meant as a plain number, such as a weight or a unit"


def _stops(run: Run) -> int:
    return sum(record["stops"] for record in run.records.values())


def _exits(run: Run) -> int:
    return sum(sum(record["exits"].values()) for record in run.records.values())
