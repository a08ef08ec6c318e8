"""The part of a plan and of a record that serves `compare`, and the pairing of weights in `verify`."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

Feature = Literal["compile", "checkpoint", "autocast", "cuda"]
# As in `protocol`, which imports this module.
Sketch = list[float]
Stack = list[Any]


class Comparing(TypedDict):
    without: list[Feature]
    traced: tuple[int, int] | None  # the iteration and the optimizer of the step whose values to trace


class FirstSight(TypedDict):
    """A weight just before its first step. Of a sharded one, this is the process's own part."""

    name: str
    shape: list[int]
    count: int  # of the elements that this process has
    is_constant: bool
    checksum: int  # that of a fused weight is the sum of those of its parts, modulo 2**64
    value: Sketch
    unordered: Sketch  # see `weights`


class ByValue(TypedDict):
    """What a step adds for each of its parameters."""

    number: int  # in `Configuration.weights`
    group: int
    value: Sketch  # unordered, as is the gradient
    grad: Sketch | None


class Operation(TypedDict):
    name: str
    arguments: str  # those that are plain numbers and words
    stack: int  # in `Dataflow.stacks`
    module: str  # the innermost one that is running
    inputs: list[int]  # in `Dataflow.values`
    backwards: int  # how many the step has had before it
    drawn_from: int  # if it draws random numbers, a checksum of its generator's state before; else 0
    is_inner: bool  # whether it runs in the forward of a custom Function
    backward: Stack  # for the call of a custom Function: where its backward is defined
    writes: Literal["gradients", "weights"] | None
    adds: Literal["afresh", "to earlier"] | None  # for a backward that reaches the step's weights: to which gradients


class Value(TypedDict):
    """A tensor, by sums over its elements. They add up over micro-batches and ranks, and ignore order and zeros."""

    operation: int  # that gave it; for an input, the first that used it
    position: int  # among that operation's results or inputs
    kind: Literal["weight", "input", "result", "view"]  # a view has all the elements of its first input, and no sums
    name: str  # of a weight
    requires_grad: bool
    is_scalar: bool
    sums: list[float]  # the count of elements that are not zero, then the sums of `values.features`; empty if unknown
    live_sums: list[float]  # the same over the elements that get a gradient, which padding does not
    gradient: list[float]  # its sum of squares, then its products with some of the features; empty without one


class OptimizerState(TypedDict):
    """As the traced step finds it."""

    kind: str
    stack: Stack
    defined: Stack  # its `step`, unless that is torch's
    squares: dict[str, float]  # for each key of the state: the sum of squares of a tensor, or the square of a count


class Dataflow(TypedDict):
    """The operations that lead to one step."""

    stacks: list[Stack]
    operations: list[Operation]
    values: list[Value]
    is_scaled: bool  # by a GradScaler
    optimizer: OptimizerState | None  # None until that step comes


class Configuration(TypedDict):
    weights: list[FirstSight]
    modules: dict[str, str]  # the name of each that has state, by the label that `recording.state` gives it
    coarsest: float  # the rounding error of the half-precision or TF32 arithmetic in its graphs, or 0
    has_loaded: bool  # whether it loaded a module's state before its first step
    steps_before: int  # by the state that its optimizers and schedulers start with
    skipped: list[int]  # for each step that GradScaler has skipped, the iteration that came next
    removed: dict[Feature, Stack]  # the features that the plan takes out, each with where the program first used it
    dataflow: Dataflow | None
