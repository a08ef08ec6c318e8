"""The events of a training loop, in the order in which they happened. Plain data, which needs no torch.

    opt.zero_grad()                         Clear
    scaler.scale(loss).backward()           Backward
    scaler.unscale_(opt)                    Unscale
    clip_grad_norm_(net.parameters(), 1)    Clip
    print(net.weight.grad)                  Read
    net.weight.grad.mul_(0.5)               Write
    scaler.step(opt)                        Step
    w.data -= 0.1 * w.grad                  Update

Optimizers go by number. A set of weights is a bit mask, with one bit for each weight.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

MOST_EVENTS = 20_000
_ticks = itertools.count(1)


def tick() -> int:
    """Advances the clock that orders all events, reads and operations."""
    return next(_ticks)


class When(NamedTuple):
    step: int
    iteration: int


@dataclass(eq=False)
class Event:
    place: Any  # in a run, its `places.Frames`; two events of one call have equal places
    weights: int  # those whose gradients it concerns
    optimizers: frozenset[int] = frozenset()  # those that hold any of the weights
    clock: int = field(default_factory=tick)


@dataclass(eq=False)
class Backward(Event):
    """One that adds to `.grad`, so not `autograd.grad`."""


@dataclass(eq=False)
class Clear(Event):
    """A `zero_grad`, of an optimizer or of a module."""

    in_part: frozenset[int] = frozenset()  # the optimizers that have other weights too


@dataclass(eq=False)
class Clip(Event):
    function: str = "clip_grad_norm_"
    arguments: tuple[Any, ...] = ()  # after the weights
    keywords: Mapping[str, Any] = field(default_factory=dict)
    positions: Mapping[int, list[int]] = field(default_factory=dict)  # of the weights, in each optimizer
    # Whether the gradients carry GradScaler's scale, and the program has not asked what that is.
    is_scaled: bool = False
    scale: float | None = None  # if so, and if it is known
    # Whether it was given an iterator that is used up. It then stands for a clipping of the weights in training.
    is_spent: bool = False
    when: When = When(1, 1)

    @property
    def limit(self) -> Any:
        return self.arguments[0] if self.arguments else self.keywords.get("max_norm", self.keywords.get("clip_value"))


@dataclass(eq=False)
class Unscale(Event):
    """`scaler.unscale_(opt)`, or the `scaler.step(opt)` that does it if nothing has."""


@dataclass(eq=False)
class Step(Event):
    """Its weights are those that have a gradient."""

    optimizer: int = 0
    has_closure: bool = False  # then it has computed its own gradients
    has_own_gradient: bool = False  # whether it has one that is not zero, though every backward's has been cleared
    when: When = When(1, 1)


@dataclass(eq=False)
class Update(Event):
    """The program reads the gradient of a leaf that has no optimizer, and then writes to that leaf."""

    when: When = When(1, 1)


@dataclass(eq=False)
class Read(Event):
    """The program looks at a `.grad`."""


@dataclass(eq=False)
class Write(Event):
    """The program changes a `.grad` by hand: `p.grad = ...`, `p.grad.zero_()` or `p.grad.mul_(2)`."""

    effect: Literal["replaces", "zeroes", "changes"] = "changes"
    is_inferred: bool = False  # whether it was not seen, and only shows in the gradient being another tensor


BY_HAND = (Read, Write, Update)


class Log:
    """The last events. When it is full, it has its reviewers look at them, and drops the older half."""

    def __init__(self, most: int = MOST_EVENTS) -> None:
        self.most = most
        self.events: list[Event] = []
        self.followers: list[Callable[[Event], object]] = []  # each is told of every event
        self.reviewers: list[Callable[[], None]] = []

    def add(self, event: Event) -> None:
        for follower in self.followers:
            follower(event)
        if self._merges(event):
            return
        self.events.append(event)
        if len(self.events) > self.most:
            self._drop(self.most // 2)

    def interrupt(self) -> None:
        """Events are going to be missed, so those that follow must not be read as the sequel of these."""
        self._drop(len(self.events))

    def _drop(self, count: int) -> None:
        for reviewer in self.reviewers:
            reviewer()
        del self.events[:count]

    def _merges(self, event: Event) -> bool:
        """`for p in weights: p.grad.mul_(2)` makes one Read and one Write, however many weights there are."""
        if not isinstance(event, BY_HAND):
            return False
        for earlier in reversed(self.events):
            if not isinstance(earlier, BY_HAND):
                return False
            if type(earlier) is type(event) and getattr(earlier, "effect", None) == getattr(event, "effect", None):
                earlier.weights |= event.weights
                return True
        return False
