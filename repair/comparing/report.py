"""What `compare` has found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ...source.text import Sources
from ...verification.configurations.narrowing.spots import Cause, Part, Role
from ..mapping.lines import SourceLine

Outcome = Literal["same", "different", "unknown"]
EXIT_CODES: Mapping[Outcome, int] = {"same": 0, "different": 1, "unknown": 2}
# The relative difference, by layer and then by step.
Series = Mapping[str, Mapping[int, float]]


@dataclass(frozen=True)
class Parting:
    """A line at which the runs part."""

    runs: str  # "A", "B" or "A and B"
    role: Role
    line: SourceLine
    called_from: SourceLine | None  # the user's own line, if that one is a library's
    calls: tuple[str, ...] = ()  # in A and in B, if they give the operation other arguments


@dataclass(frozen=True)
class KnownFault:
    """One that only one of the runs has."""

    run: str
    code: str
    message: str
    line: SourceLine | None
    command: str  # that repairs it


@dataclass(frozen=True)
class Difference:
    """The first one. Its step is that of the unbroken run, if the other is resumed."""

    step: int
    stage: Part
    weights: Mapping[str, float | None] = field(default_factory=dict)  # each with its relative difference
    size: float | None = None  # of all the weights together
    noise: float | None = None
    in_float64: bool = False  # whether it took that to see it
    cause: Cause | None = None
    detail: str = ""
    module: str = ""
    lines: tuple[Parting, ...] = ()
    faults: tuple[KnownFault, ...] = ()


@dataclass(frozen=True)
class ComparisonReport:
    verdict: Outcome
    message: str
    commands: tuple[tuple[str, ...], tuple[str, ...]]
    without: str | None = None  # what B lacks
    device: str = ""
    steps: int = 0  # that were compared
    difference: Difference | None = None
    gradients: Series = field(default_factory=dict)
    updates: Series = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    sources: Sources = field(default_factory=dict)
