"""Reports what `disorders` finds in the log, each with the interventions that would put it right."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...probe import places
from ...probe.observer import Observer, Trace
from ...probe.tracing.fault_log import PROVEN, Suspicion
from ...probe.vocabulary import MOVED, Aimed, Fact, aimed
from .disorders import FOR_ANOTHER_USE, Disorder, disorders, scaled_clips, uncleared, unfinished
from .interventions import Reordering, lines_of
from .oddities import oddities
from .rule import (
    ACCUMULATE,
    CLEAR_LATE,
    CLIP_FIRST,
    DISCARDED,
    EARLY_STEP,
    IDLE_CLIP,
    LEFT_OVER,
    NO_STEP,
    SCALED_CLIP,
    STEP_EACH,
    UNCLEARED,
)
from .turns import turns_of

GROWTH = 1.25  # of the log, from one look at it to the next


class Order(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.log = trace.log
        self.log.reviewers.append(lambda: self._report(disorders(self.log.events, is_whole_run=False)))
        self.glanced_at = 0  # the log's length
        self.reviewed_at = 0

    def after_step(self, parameters: Any) -> None:
        """Tracing of real training may end at any moment, and two steps are enough to show these."""
        if self.trace.is_live and len(self.log.events) >= GROWTH * self.glanced_at:
            self.glanced_at = len(self.log.events)
            turns = turns_of(self.log.events)
            self._report([*uncleared(turns, is_whole_run=False), *scaled_clips(turns)])

    def review(self, is_last: bool) -> None:
        if is_last or len(self.log.events) >= GROWTH * self.reviewed_at:
            self.reviewed_at = len(self.log.events)
            self._report(disorders(self.log.events, is_whole_run=False))

    def finish(self) -> None:
        is_whole_run = not self.faults.record["stopped"]
        turns = turns_of(self.log.events)
        found = disorders(self.log.events, is_whole_run, turns)
        self._report(found)
        # A fault of order makes a loop odd too. The run that puts it right shows what is left.
        if all(disorder.doubt == FOR_ANOTHER_USE for disorder in found):
            for call, place, what in dict.fromkeys(oddities(turns)):
                self.faults.doubt(f"the {call} at {places.describe(place)} {what}, which may be a slip too", MOVED)
            # An optimizer may have stepped while tracing slept.
            counts = self.trace.recorder.step_counts
            lacking = unfinished(turns, is_whole_run)
            self._report(each for each in lacking if each.kind != NO_STEP or not counts[each.optimizer])

    def _report(self, found: Iterable[Disorder]) -> None:
        for disorder in found:
            intervention = _intervention(disorder)
            if self.violations.has(disorder.kind, intervention):
                continue
            facts: dict[Fact, Any] = {
                "readings": {name: _other_intervention(disorder, name) for name in disorder.others}
            }
            if disorder.kind == UNCLEARED:
                weight = self.ledger.name_of_first(disorder.weights)
                facts["detail"] = f"`{weight}` still has the gradient of the step before"
            if disorder.clip and disorder.clip.is_spent:
                facts |= {"exhausted": True, "detail": "it is given an iterator that is used up"}
            suspicion = PROVEN
            if disorder.doubt:
                suspicion = Suspicion("noted" if disorder.kind == DISCARDED else "open", disorder.doubt)
            self.violations.add(disorder.kind, intervention, disorder.places, None, facts, suspicion, disorder.when)


def _intervention(disorder: Disorder) -> tuple[Any, ...]:
    """It names lines by their text, so that it also names the same fault in a patched program."""
    intervention = (disorder.kind, disorder.optimizer)
    clip = disorder.clip
    if disorder.kind == DISCARDED:
        return *intervention, places.name_of_line(disorder.places["cleared"])
    if disorder.kind == LEFT_OVER:
        return CLEAR_LATE, disorder.optimizer, lines_of(disorder.places["backward"])
    if disorder.kind == NO_STEP:
        return STEP_EACH, disorder.optimizer, lines_of(disorder.ready), False
    if disorder.kind == EARLY_STEP:
        return *intervention, disorder.backwards
    if clip and disorder.kind == SCALED_CLIP:
        return *intervention, places.name_of_line(clip.place)
    if clip and disorder.kind == IDLE_CLIP:
        call = (clip.function, clip.positions[disorder.optimizer], clip.arguments, clip.keywords)
        return *intervention, places.name_of_line(clip.place), *call
    return intervention


def _other_intervention(disorder: Disorder, reading: str) -> Aimed | None:
    arguments = disorder.others[reading]
    if arguments is None:
        return None
    if reading == ACCUMULATE:
        return aimed(reading, disorder.optimizer, *arguments)
    if reading == CLIP_FIRST:
        return aimed(reading, *arguments, *_intervention(disorder)[1:])
    place, *rest = arguments
    if reading == CLEAR_LATE and disorder.kind == DISCARDED:
        rest = [places.name_of_line(disorder.places["cleared"])]
    return aimed(reading, disorder.optimizer, lines_of(place), *rest)


OBSERVERS = (Order, Reordering)
