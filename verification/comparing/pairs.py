"""What a comparison is made of: a number of the reference's, beside its counterpart in another run."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from ...probe.protocol import Sketch

ZERO: Sketch = [0.0] * 9
FLOAT32 = 2.0**-23
# "accounting" is how many steps and backward passes there are. "state" is all that is neither that nor a gradient.
Aspect = Literal["gradient", "accounting", "state"]
# The process, the optimizer, and the index among its parameters.
Parameter = tuple[str, int, int]


@dataclass(frozen=True, slots=True)
class Pair:
    key: Hashable  # names the expected side, whatever it is compared with
    iteration: int
    step: int  # by the optimizer's own count, where there is one
    what: str
    expected: Sketch
    found: Sketch
    epsilon: float
    scale: float = 0.0  # the largest norm beside it: rounding errors of that size reach it too
    aspect: Aspect = "state"
    parameter: Parameter | None = None  # for a gradient that an optimizer consumed

    @property
    def distance(self) -> float:
        return distance(self.expected, self.found)


@dataclass(frozen=True)
class Divergence:
    """The two runs differ in what they do, not just in their numbers."""

    text: str


@dataclass(frozen=True)
class Gap:
    """Something of the reference's that has no counterpart. That proves nothing, either way."""

    text: str


Entry = Pair | Divergence | Gap


@dataclass(frozen=True)
class Scope:
    """What to compare besides the weights, the buffers and the optimizers' settings."""

    gradients: bool = True
    losses: bool = False
    readouts: bool = False


def is_finite(sketch: Sketch) -> bool:
    return math.isfinite(sketch[0])


def distance(first: Sketch, second: Sketch) -> float:
    if not (is_finite(first) and is_finite(second)):
        return 0.0 if is_finite(first) == is_finite(second) else math.inf
    if first == second:
        return 0.0
    return max(abs(first[0] - second[0]), math.dist(first[1:], second[1:]))


def largest_norm(sketches: list[Sketch | None]) -> float:
    return max((sketch[0] for sketch in sketches if sketch and is_finite(sketch)), default=0.0)
