"""Follows the steps and the losses that a log prints."""

import math
import re
from collections import deque
from dataclasses import dataclass, replace

STEP = re.compile(r"(?i)\b(?:global_step|step|iter|iteration|batch|it)['\"]?[ :=#\[]+(\d{1,3}(?:,\d{3})+|\d{1,12})\b")
BAR = re.compile(r"\| *(\d{1,12})/\d+ \[")
EPOCH = re.compile(r"(?i)\bepoch['\"]?[ :=#\[]+(\d{1,9})")
_NUMBER = r"-?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?)"
# The best loss so far starts as infinity in many a sound program.
LOSS = re.compile(rf"(?i)(?<!best.)(?<!min.)loss\w*['\"]?(?:[ :=]|is |became )+['\"]?(?:tensor\()?({_NUMBER})\b")
NAN_LOSS = re.compile(r"(?i)\bnan (?:in |detected in )?loss\b")
LOSSES_KEPT = 20
# A loss that has grown by this factor is taken to diverge.
DIVERGENT_GROWTH = 1000


@dataclass(frozen=True)
class Position:
    """How far training had come."""

    step: int | None = None
    epoch: int | None = None

    def __str__(self) -> str:
        named = {"epoch": self.epoch, "step": self.step}
        return ", ".join(f"{name} {number}" for name, number in named.items() if number is not None)


@dataclass(frozen=True)
class BadLoss:
    """The first loss that is not finite."""

    line: str
    position: Position
    had_grown: bool


class Progress:
    def __init__(self) -> None:
        self.position = Position()
        self.bad_loss: BadLoss | None = None
        self._losses: deque[float] = deque(maxlen=LOSSES_KEPT)

    def feed(self, text: str) -> None:
        if step := STEP.search(text) or BAR.search(text):
            self.position = replace(self.position, step=int(step[1].replace(",", "")))
        if epoch := EPOCH.search(text):
            self.position = replace(self.position, epoch=int(epoch[1]))
        if self.bad_loss:
            return

        losses = [float(number) for number in LOSS.findall(text)]
        if NAN_LOSS.search(text) or not all(map(math.isfinite, losses)):
            self.bad_loss = BadLoss(text.strip(), self.position, self._has_grown())
        elif losses:
            self._losses.append(abs(losses[0]))

    def _has_grown(self) -> bool:
        if not self._losses:
            return False
        return self._losses[-1] > DIVERGENT_GROWTH * max(min(self._losses), 1)
