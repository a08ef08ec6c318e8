"""What the four checks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from ..trial import Trial
from ..verdicts import ObligationName


class Check(ABC):
    """Both methods yield reasons, cheapest first. Only the first is asked for, which spares the later runs."""

    name: ClassVar[ObligationName]
    text: ClassVar[str]  # when it holds

    def refutations(self, trial: Trial) -> Iterator[str]:
        """What proves the patch wrong."""
        return iter(())

    @abstractmethod
    def doubts(self, trial: Trial) -> Iterator[str]:
        """What keeps it from being proven right."""


def against(trial: Trial, difference: str) -> str:
    return f"{difference} (against {trial.reference.program})"
