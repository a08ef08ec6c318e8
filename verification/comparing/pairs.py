"""What a comparison is made of: a number of the reference's, beside its counterpart in another run."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ...probe.protocol import Record, Sketch, Tensor

ZERO: Sketch = [0.0] * 9  # a norm and eight projections
FLOAT32 = 2.0**-23  # its machine epsilon
SAME_VALUE = 1e-4  # of the norm, for a value that Python may have computed with in another precision
# How far beyond the measured noise a difference may go. One measurement of noise can be several times too low.
NOISE_MARGIN = 16
# The probe names optimizer state as in "state `exp_avg` of optimizer 1: parameter 2".
OPTIMIZER_STATE = "state `"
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
    """What to compare besides the weights and the optimizers' settings, and how."""

    gradients: bool = True
    losses: bool = False
    readouts: bool = False
    state: bool = True  # buffers, weights outside the optimizers, and optimizer state
    # Whether an optimizer may hold its weights in another order, and others that get no gradient.
    any_order: bool = False
    # The rounding error to allow for, where a right patch moves values a little, as a guard at a singular point does.
    slack: float = 0.0


@dataclass(frozen=True)
class Process:
    """The records that one process left in each of the two runs."""

    name: str
    expected: Record
    found: Record

    @cached_property
    def where(self) -> str:
        return in_process(self.name)

    @cached_property
    def limit(self) -> float:
        """The iteration at which a run was stopped. Only what both runs reached is compared."""
        stopped = [record for record in (self.expected, self.found) if record["stopped"]]
        return min((record["iterations"] for record in stopped), default=math.inf)


def in_process(name: str) -> str:
    """To follow a noun in a message."""
    return "" if name == "main" else f" in {name}"


def is_finite(sketch: Sketch) -> bool:
    return math.isfinite(sketch[0])


def distance(first: Sketch, second: Sketch) -> float:
    """An estimate of the distance between the tensors. Two that are not finite count as equal."""
    if not (is_finite(first) and is_finite(second)):
        return 0.0 if is_finite(first) == is_finite(second) else math.inf
    if first == second:
        return 0.0
    # The projections may underestimate it, and it is never less than the difference of the norms.
    return max(abs(first[0] - second[0]), math.dist(first[1:], second[1:]))


def largest_norm(sketches: list[Sketch | None]) -> float:
    return max((sketch[0] for sketch in sketches if sketch and is_finite(sketch)), default=0.0)


def value_pair(
    expected: Tensor,
    found: Tensor,
    key: Hashable,
    iteration: int,
    step: int,
    what: str,
    scale: float = 0.0,
) -> Pair:
    expected_value = expected["value"] or ZERO
    found_value = found["value"] or ZERO
    return Pair(key, iteration, step, what, expected_value, found_value, expected["epsilon"], scale)


def take_counterpart(tensor: Tensor, others: list[Tensor]) -> Tensor | None:
    """Removes the nearest of `others`, and returns it.

    Tensors with no name or order that survives a patch are told apart by their values.
    """

    def distances(other: Tensor) -> tuple[float, float]:
        of_values = distance(tensor["value"] or ZERO, other["value"] or ZERO)
        of_gradients = distance(tensor["grad"] or ZERO, other["grad"] or ZERO)
        return of_values, of_gradients

    of_its_shape = [other for other in others if other["shape"] == tensor["shape"]]
    nearest = min(of_its_shape, key=distances, default=None)
    if nearest is not None:
        others.remove(nearest)
    return nearest
