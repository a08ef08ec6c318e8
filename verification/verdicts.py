"""What safegrad concludes about a patch."""

from dataclasses import dataclass
from typing import Literal

VerdictStatus = Literal["verified", "choice", "unverified", "refuted"]
ObligationName = Literal["evidence", "accounting", "no rival", "nothing else changed"]


@dataclass(frozen=True)
class Verdict:
    status: VerdictStatus
    device: str
    reason: str
    reference: str | None = None
    obligation: ObligationName | None = None  # the check that it fails
    assumptions: tuple[str, ...] = ()  # what the patch takes the program to mean, each to follow "this assumes that"

    @property
    def is_accepted(self) -> bool:
        return self.status in ("verified", "choice")

    @property
    def awaits_choice(self) -> bool:
        """Whether all that is missing is the user's word that the reference is what they meant."""
        return self.obligation == "no rival" and self.reference is not None

    def __str__(self) -> str:
        where = f" on {self.device}" if self.device else ""
        return f"{self.status}{where}: {self.reason}"


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "s"
    return f"{count} {noun}{ending}"
