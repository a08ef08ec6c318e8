"""What has become of one optimizer's gradients since its last step."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...probe.places import Frames
from ...probe.torch_api import Reference
from ...probe.tracing.violation_log import When


@dataclass(eq=False)
class Backward:
    """The gradients of one backward."""

    frames: Frames
    clock: int
    is_consumed: bool = False  # by any optimizer


@dataclass
class Loss:
    """Gradients that a `zero_grad` threw away."""

    backward: Backward
    clearing: Frames


@dataclass
class Clip:
    frames: Frames
    function: str
    positions: list[int]  # of the weights that it was given, in the optimizer
    arguments: list[Any]
    keywords: dict[str, Any]
    when: When


@dataclass(eq=False)
class Account:
    number: int
    held: list[Backward] = field(default_factory=list)  # what the gradients consist of
    lost: list[Loss] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)  # of the gradients that are held
    # The gradients that the last step consumed, by their weight's id, for as long as nothing has cleared them.
    spent: dict[int, Reference] = field(default_factory=dict)
    # The gradients that the last backward left, by their weight's id.
    left: dict[int, Reference] = field(default_factory=dict)
    stepped_at: int = 0  # a clock
    clearing: Frames = ()  # the last `zero_grad`
    has_had_backward: bool = False

    # These count over the whole run.
    steps: int = 0
    losses: Counter[tuple[Frames, Frames, bool]] = field(default_factory=Counter)  # see `Order._note_losses`
    first_losses: dict[tuple[Frames, Frames, bool], tuple[When, Frames]] = field(default_factory=dict)
    early_step: Frames = ()  # its first step, if that came before any backward
    idle_clips: dict[Frames, Clip] = field(default_factory=dict)
    has_clipped: bool = False
    last_places: tuple[Frames, Frames] = ((), ())  # of its last backward and its last step
