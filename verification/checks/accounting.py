"""The second obligation."""

from collections.abc import Iterator

from ..trial import Trial
from .check import Obligation, against


class Accounting(Obligation):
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
        for objection in trial.observed.run.objections:
            if objection["kind"] == "accounting":
                yield objection["reason"]
