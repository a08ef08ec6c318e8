"""Splits the loop's events into each optimizer's turns, and finds the calls that are out of order. Needs no torch.

In a right loop, each backward's gradients are unscaled, then clipped, then consumed by one step, and then cleared.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...probe.log.events import Backward, Clear, Clip, Event, Read, Step, Unscale, Update, When, Write
from ...probe.vocabulary import Kind, Role
from .rule import (
    ACCUMULATE,
    CLEAR_LATE,
    CLIP_FIRST,
    DISCARDED,
    EARLY_STEP,
    IDLE_CLIP,
    NO_OPTIMIZER,
    OTHER_OPTIMIZER,
    SCALED_CLIP,
    STEP_EACH,
    UNCLEARED,
)


class Discard(NamedTuple):
    """Gradients that a `zero_grad` threw away, and that nobody had looked at."""

    backward: Backward
    clear: Clear
    ready: Event  # the last backward or clipping before it, after which a step could have stood


@dataclass(eq=False)
class Turn:
    """What has become of one optimizer's gradients since its last step."""

    backwards: list[Backward] = field(default_factory=list)
    held: list[Backward] = field(default_factory=list)  # those of them that the gradients consist of
    clears: list[Clear] = field(default_factory=list)
    discards: list[Discard] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)  # of the gradients that are held
    is_scaled: bool = False  # whether a GradScaler has unscaled them
    is_changed_by_hand: bool = False  # whether the program has written to those
    served: set[Backward] = field(default_factory=set)  # those that were put to another use before the next one
    # The rest is known at its step.
    spent: int = 0  # the weights that still have a gradient that an earlier step consumed
    is_set_by_hand: bool = False  # whether the program has replaced every gradient of the last backward


class Turns:
    """Follows the events one by one."""

    def __init__(self) -> None:
        self.open: dict[int, Turn] = defaultdict(Turn)  # by optimizer
        self.done: dict[int, list[tuple[Turn, Step]]] = defaultdict(list)
        self.consumed: set[Backward] = set()  # by any optimizer
        self.clipped: set[int] = set()  # the optimizers that have ever stepped on clipped gradients
        self.idle_clips: dict[int, dict[Any, Clip]] = defaultdict(dict)  # the first at each place that saw none
        self.misaddressed: set[Any] = set()  # the places of those that stand before another optimizer's step
        self.scaled_clips: list[tuple[int, Clip, Unscale]] = []
        self.spent = 0
        self.replaced = 0  # the weights whose gradients are no longer those that a backward left
        self.last_read = 0  # a clock

    def add(self, event: Event) -> None:
        if isinstance(event, Read):
            self.last_read = event.clock
        elif isinstance(event, (Write, Clear)):
            self._note_change(event)
            if isinstance(event, Clear) or event.effect == "replaces":
                self.replaced |= event.weights
        elif isinstance(event, Backward):
            self.replaced &= ~event.weights
        for optimizer in event.optimizers:
            self._add_to_turn(optimizer, event)

    def _note_change(self, event: Write | Clear) -> None:
        """A decay between a step and the next backward is a kind of clearing. A clamp before the step is none."""
        waiting = [turn for turn in self.open.values() if any(each.weights & event.weights for each in turn.held)]
        is_by_hand = isinstance(event, Write) and not event.is_inferred
        for turn in waiting:
            turn.is_changed_by_hand |= is_by_hand
        if not (waiting and isinstance(event, Write) and event.effect == "changes"):
            self.spent &= ~event.weights

    def _add_to_turn(self, optimizer: int, event: Event) -> None:
        turn = self.open[optimizer]
        if isinstance(event, Backward):
            turn.served.update(each for each in turn.backwards[-1:] if self._has_served(each))
            turn.backwards.append(event)
            turn.held.append(event)
        elif isinstance(event, Clear):
            turn.clears.append(event)
            # To clear only a part is a way to freeze it.
            if optimizer not in event.in_part:
                self._discard(optimizer, event)
        elif isinstance(event, Clip) and turn.held and not event.is_spent:
            turn.clips.append(event)
        elif isinstance(event, Clip):
            self._note_idle(optimizer, event)
        elif isinstance(event, Unscale):
            turn.is_scaled = True
            self.scaled_clips += [(optimizer, clip, event) for clip in turn.clips if clip.is_scaled]
        elif isinstance(event, Step):
            self._close(self.open.pop(optimizer), event)

    def _has_served(self, backward: Backward) -> bool:
        return backward in self.consumed or backward.clock < self.last_read

    def _note_idle(self, optimizer: int, clip: Clip) -> None:
        self.idle_clips[optimizer].setdefault(clip.place, clip)
        others = (turn for other, turn in self.open.items() if other not in clip.optimizers and not turn.clips)
        if any(not self.consumed.issuperset(turn.held) for turn in others):
            self.misaddressed.add(clip.place)

    def _discard(self, optimizer: int, clear: Clear) -> None:
        turn = self.open[optimizer]
        if not turn.held:
            return
        ready = max((turn.held[-1], *turn.clips[-1:]), key=lambda event: event.clock)
        # A gradient that the program has read, be it an input's, has had its use.
        turn.discards += [Discard(each, clear, ready) for each in turn.held if each.clock > self.last_read]
        for clip in turn.clips:
            if clip.optimizers == {optimizer}:
                self._note_idle(optimizer, clip)
        turn.held = []
        turn.clips = []

    def _close(self, turn: Turn, step: Step) -> None:
        turn.discards = [discard for discard in turn.discards if discard.backward not in self.consumed]
        if turn.held and not step.has_closure:
            turn.spent = self.spent & step.weights
            reached = turn.held[-1].weights & step.weights
            turn.is_set_by_hand = bool(reached) and not reached & ~self.replaced
            # The optimizer's own backward comes first, if another optimizer's has left gradients here too.
            turn.held.sort(key=lambda backward: backward in self.consumed)
            self.spent |= step.weights
        if turn.clips:
            self.clipped.add(step.optimizer)
        self.consumed.update(turn.held)
        self.done[step.optimizer].append((turn, step))


@dataclass(frozen=True)
class Disorder:
    kind: Kind
    optimizer: int
    places: dict[Role, Any]
    when: When
    weights: int = 0  # those that show it
    clip: Clip | None = None
    backwards: int = 0  # that an early step has to wait for
    doubt: str | None = None  # why the program may be right as it is
    # The readings beside the usual one, each with what it takes to follow it. None for one that no run can follow.
    others: dict[str, tuple[Any, ...] | None] = field(default_factory=dict)


FOR_ANOTHER_USE = "that backward may be there for another purpose than training"
IRREGULAR = "the number of backward passes differs from turn to turn, so it is not known which the step should follow"
FOR_OTHER_WEIGHTS = "it stands between another optimizer's backward and step, and may be meant for those weights"
CHANGED_BY_HAND = "the program changes the gradients by hand before each step, which may take the place of clearing"
LIMIT_IS_SCALED = "the limit is so large that it may be meant for scaled gradients"


def disorders(events: Sequence[Event], is_whole_run: bool = True) -> list[Disorder]:
    turns = turns_of(events)
    by_optimizers = [*uncleared(turns, is_whole_run), *discarded(turns), *idle_clips(turns), *scaled_clips(turns)]
    return [*by_optimizers, *uncleared_by_hand(events)]


def turns_of(events: Iterable[Event]) -> Turns:
    turns = Turns()
    for event in events:
        turns.add(event)
    return turns


def uncleared(turns: Turns, is_whole_run: bool) -> Iterator[Disorder]:
    """A step consumes what the step before it has consumed.

    Either a clearing is missing, or the steps are meant to wait for the clearings that there are:

        for i, x in enumerate(batches):
            loss(x).backward()
            opt.step()
            if i % 4 == 3:
                opt.zero_grad()
    """
    for optimizer, done in turns.done.items():
        trained = [(turn, step) for turn, step in done if turn.held]
        first = next((index for index, (turn, _) in enumerate(trained) if turn.spent), None)
        if first is None:
            continue
        turn, step = trained[first]
        places: dict[Role, Any] = {"step": step.place, "backward": turn.held[0].place}
        # The last clearing before it, or else the first after it.
        nearest = [*reversed(trained[: first + 1]), *trained[first + 1 :]]
        if clears := next((each.clears for each, _ in nearest if each.clears), None):
            places["cleared"] = clears[-1].place

        others = _other_optimizer(turns, turn, step) | _clear_late(trained, places)
        before, step_before = trained[max(first - 1, 0)]
        afresh = [later.when.step for each, later in trained[first:] if not each.spent & turn.spent]
        if afresh:
            others[ACCUMULATE] = _rhythm([step_before.when.step, *afresh])
        elif not is_whole_run and any(optimizer not in clear.in_part for clear in before.clears):
            # The next clearing may lie beyond the end of this run.
            others[ACCUMULATE] = None
        doubt = CHANGED_BY_HAND if turn.is_changed_by_hand else None
        yield Disorder(UNCLEARED, optimizer, places, step.when, turn.spent, doubt=doubt, others=others)


def uncleared_by_hand(events: Iterable[Event]) -> Iterator[Disorder]:
    """`w.data -= 0.1 * w.grad` takes a gradient that it has taken before, and to which a backward has added."""
    read = spent = piled = 0
    backward = None
    for event in events:
        if isinstance(event, (Clear, Write)):
            spent &= ~event.weights
            piled &= ~event.weights
        elif isinstance(event, Backward):
            backward = event.place
            read &= ~event.weights
            piled |= spent & event.weights
        elif isinstance(event, Read):
            read |= event.weights
        elif isinstance(event, Update):
            if again := event.weights & read & piled:
                places: dict[Role, Any] = {"step": event.place, "backward": backward}
                yield Disorder(UNCLEARED, NO_OPTIMIZER, places, event.when, again)
                return
            spent |= event.weights & read


def _clear_late(done: list[tuple[Turn, Step]], places: dict[Role, Any]) -> dict[str, tuple[Any, ...] | None]:
    """A backward that has served another optimizer, or an attack, may not be meant for this step too.

    The finding then points to the backward after it, before which the clearing would stand.
    """
    for turn, _ in done:
        for earlier, later in reversed(list(zip(turn.backwards, turn.backwards[1:]))):
            if earlier in turn.served and earlier.place != later.place:
                places["backward"] = later.place
                return {CLEAR_LATE: (later.place,)}
    return {}


def _rhythm(afresh: list[int]) -> tuple[int, int] | None:
    """Given the steps that follow a clearing: the period of those that precede one, and their remainder by it."""
    periods = {later - earlier for earlier, later in zip(afresh, afresh[1:])}
    if len(periods) > 1:
        return None
    [period] = periods
    return period, (afresh[0] - 1) % period


def _other_optimizer(turns: Turns, turn: Turn, step: Step) -> dict[str, tuple[Any, ...] | None]:
    """The step may be meant for an optimizer that this turn's gradients reach too, and that never steps."""
    reached = {optimizer for backward in turn.backwards for optimizer in backward.optimizers}
    never_stepping = sorted(reached - turns.done.keys())
    if not never_stepping:
        return {}
    return {OTHER_OPTIMIZER: (step.place, never_stepping[0]) if len(never_stepping) == 1 else None}


def discarded(turns: Turns) -> Iterator[Disorder]:
    """In every turn, a `zero_grad` throws away what one line's backward has left.

    Either the clearing comes too often, or the step too seldom:

        for batches in epochs:
            for x in batches:
                opt.zero_grad()
                loss(x).backward()
            opt.step()
    """
    for optimizer, done in turns.done.items():
        busy = [(turn, step) for turn, step in done if turn.backwards]
        has_trained = any(turn.held for turn, _ in busy)
        first_turn, first_step = done[0]
        alike: dict[tuple[Any, Any, bool], list[tuple[Turn, Step]]] = defaultdict(list)
        for turn, step in busy:
            for key in _losses(turn, step):
                alike[key].append((turn, step))

        for (backward, clear, is_meant_to_count), losing in alike.items():
            # Gradients that are dropped only now and then are a warm-up's, or a bad batch's.
            if len(losing) < len(busy) - has_trained or (has_trained and len(losing) < 2):
                continue
            turn, step = losing[0]
            places: dict[Role, Any] = {"backward": backward, "cleared": clear, "step": step.place}
            if not has_trained and not first_turn.backwards and first_step.place == step.place:
                yield _early_step(turns, losing, places)
            elif not is_meant_to_count:
                yield Disorder(DISCARDED, optimizer, places, step.when, doubt=FOR_ANOTHER_USE)
            else:
                others = _step_each(losing, clear) | _other_optimizer(turns, turn, step) | _clear_late(losing, places)
                yield Disorder(DISCARDED, optimizer, places, step.when, others=others)


def _early_step(turns: Turns, losing: list[tuple[Turn, Step]], places: dict[Role, Any]) -> Disorder:
    """The step belongs after the last backward of its turn."""
    turn, step = losing[0]
    count = len(turn.backwards)
    is_regular = all(len(each.backwards) == count for each, _ in losing)
    places = {**places, "backward": turn.backwards[-1].place}
    doubt = None if is_regular else IRREGULAR
    others = _other_optimizer(turns, turn, step)
    return Disorder(EARLY_STEP, step.optimizer, places, step.when, backwards=count, doubt=doubt, others=others)


def _losses(turn: Turn, step: Step) -> dict[tuple[Any, Any, bool], None]:
    """The places of each lost backward and its clearing, and whether the step shows that it was meant to count.

    Private training collects each sample's gradient in hooks, clears `.grad` after each pass, and sets it for the step.
    """
    if not turn.discards or step.has_closure or turn.is_set_by_hand or (not turn.held and step.has_own_gradient):
        return {}
    consumed = [backward.place for backward in turn.held]
    losses = {}
    for backward, clear, _ in turn.discards:
        is_alike = backward.place in consumed and clear.place == turn.clears[-1].place
        losses[backward.place, clear.place, is_alike or not turn.held] = None
    return losses


def _step_each(losing: list[tuple[Turn, Step]], clear: Any) -> dict[str, tuple[Any, ...] | None]:
    """Where a turn has only one lot of gradients, it is all the same whether the step or the clearing moves."""
    for turn, _ in losing:
        lots = {discard.clear: discard.ready for discard in turn.discards if discard.clear.place == clear}
        if len(lots) + bool(turn.held) > 1:
            return {STEP_EACH: (next(iter(lots.values())).place, turn.is_scaled)}
    return {}


def idle_clips(turns: Turns) -> Iterator[Disorder]:
    """An optimizer trains, and every clipping of its weights comes before the backward or after the step.

    Or a clipping is given no weights at all.
    """
    for optimizer, clips in turns.idle_clips.items():
        trained = [(turn, step) for turn, step in turns.done.get(optimizer, ()) if turn.held and not step.has_closure]
        # An iterator may have served one clipping before it was used up.
        idle = [clip for clip in clips.values() if clip.is_spent or optimizer not in turns.clipped]
        for clip in idle if trained else ():
            turn, step = trained[-1]
            places: dict[Role, Any] = {"clipped": clip.place, "backward": turn.held[0].place, "step": step.place}
            doubt = FOR_OTHER_WEIGHTS if clip.place in turns.misaddressed else None
            others: dict[str, tuple[Any, ...] | None] = {}
            # Noise or a mask may be meant to come before the clipping, or after it.
            if turn.is_changed_by_hand:
                others[CLIP_FIRST] = None if turn.is_scaled else (len(turn.held),)
            yield Disorder(IDLE_CLIP, optimizer, places, clip.when, clip=clip, doubt=doubt, others=others)


def scaled_clips(turns: Turns) -> Iterator[Disorder]:
    """Gradients are clipped, and then unscaled. That is right if the limit carries the scale too."""
    seen = set()
    for optimizer, clip, unscale in turns.scaled_clips:
        if (optimizer, clip.place) in seen:
            continue
        seen.add((optimizer, clip.place))
        # True limits lie around 1, and scaled ones around the scale.
        is_large = clip.scale is not None and isinstance(clip.limit, (int, float)) and clip.limit**2 > clip.scale
        places: dict[Role, Any] = {"clipped": clip.place, "step": unscale.place}
        yield Disorder(
            SCALED_CLIP, optimizer, places, clip.when, clip=clip, doubt=LIMIT_IS_SCALED if is_large else None
        )
