"""Finds the calls of a loop that are out of order. Needs no torch.

In a right loop, each backward's gradients are unscaled, then clipped, then consumed by one step, and then cleared.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...probe.log.events import Backward, Clear, Clip, Event, Step, Update, When, Write
from ...probe.vocabulary import Kind, Role
from .rule import (
    ACCUMULATE,
    CLEAR_LATE,
    CLIP_FIRST,
    DISCARDED,
    EARLY_STEP,
    IDLE_CLIP,
    LEFT_OVER,
    NO_BACKWARD,
    NO_OPTIMIZER,
    NO_STEP,
    OTHER_OPTIMIZER,
    SCALED_CLIP,
    STEP_EACH,
    UNCLEARED,
)
from .turns import Turn, Turns, turns_of


@dataclass(frozen=True)
class Disorder:
    kind: Kind
    optimizer: int
    places: dict[Role, Any]
    when: When
    weights: int = 0  # those that show it
    clip: Clip | None = None
    backwards: int = 0  # that an early step has to wait for
    ready: Any = None  # the place of the backward or clipping that a missing step would follow
    doubt: str | None = None  # why the program may be right as it is
    # The readings beside the usual one, each with what it takes to follow it. None for one that no run can follow.
    others: dict[str, tuple[Any, ...] | None] = field(default_factory=dict)


FOR_ANOTHER_USE = "that backward may be there for another purpose than training"
IRREGULAR = "the number of backward passes differs from turn to turn, so it is not known which the step should follow"
FOR_OTHER_WEIGHTS = "it stands between another optimizer's backward and step, and may be meant for those weights"
CHANGED_BY_HAND = "the program changes the gradients by hand before each step, which may take the place of clearing"
MAY_BE_SHARED = "those weights may be meant to learn from both losses"
MAY_NOT_TRAIN = "the loop may not be meant to train those weights"
FEWEST_TURNS = 3  # without a step or a backward
FEWEST_OF_A_PART = 20  # in a run that was cut short: a program may warm up first
LIMIT_IS_SCALED = "the limit is so large that it may be meant for scaled gradients"


def disorders(events: Sequence[Event], is_whole_run: bool = True, turns: Turns | None = None) -> list[Disorder]:
    """`turns` are those of the events, if the caller has them already."""
    turns = turns or turns_of(events)
    by_optimizers = [*uncleared(turns, is_whole_run), *discarded(turns), *idle_clips(turns), *scaled_clips(turns)]
    # Where a clearing is missing altogether, its readings say where it may stand.
    return [*(by_optimizers or left_over(turns)), *uncleared_by_hand(events)]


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


def left_over(turns: Turns) -> Iterator[Disorder]:
    """In every turn, a step also consumes what another optimizer's loss has left in its weights.

    validation_loss.backward()    # reaches the weights too
    architecture_opt.step()
    training_loss.backward()
    weights_opt.step()
    """
    for optimizer, done in turns.done.items():
        mixed = [(turn, step) for turn, step in done if _has_leftover(turn, step)]
        # The first turn of a loop has no turn of the other optimizer's before it.
        if len(mixed) < max(len(done) - 1, 2):
            continue
        turn, step = mixed[0]
        left, own = turn.leftovers[-1]
        places: dict[Role, Any] = {"spent": left.place, "backward": own.place, "step": step.place}
        yield Disorder(LEFT_OVER, optimizer, places, step.when, doubt=MAY_BE_SHARED)


def unfinished(turns: Turns, is_whole_run: bool) -> Iterator[Disorder]:
    """A loop lacks one of its calls.

    opt.zero_grad()
    loss.backward()
    opt.step          # never called
    """
    fewest = FEWEST_TURNS if is_whole_run else FEWEST_OF_A_PART
    for optimizer, turn in never_stepping(turns):
        unread = [discard for discard in turn.discards if optimizer not in discard.clear.in_part]
        # In a part of a run, another optimizer's steps may be a phase that comes first.
        if len(unread) >= fewest - 1 and not turn.is_scaled and (is_whole_run or not turns.done):
            places: dict[Role, Any] = {"backward": unread[0].backward.place, "cleared": unread[0].clear.place}
            yield Disorder(NO_STEP, optimizer, places, When(1, 1), ready=unread[0].ready.place, doubt=MAY_NOT_TRAIN)

    every = [(turn, step) for done in turns.done.values() for turn, step in done]
    has_gradient = turns.has_backward or any(step.weights or step.has_closure for _, step in every)
    if len(every) >= fewest and not has_gradient:
        _, step = every[0]
        yield Disorder(NO_BACKWARD, step.optimizer, {"step": step.place}, step.when, doubt=MAY_NOT_TRAIN)


def never_stepping(turns: Turns) -> Iterator[tuple[int, Turn]]:
    """The optimizers that get gradients. One for a later phase may hold the same weights as one that steps."""
    stepped = 0
    for done in turns.done.values():
        for _, step in done:
            stepped |= step.weights
    for optimizer, turn in turns.open.items():
        if optimizer not in turns.done and any(each.weights & ~stepped for each in turn.backwards):
            yield optimizer, turn


def _has_leftover(turn: Turn, step: Step) -> bool:
    if step.has_closure or turn.is_changed_by_hand or turn.cleared_in_part:
        return False
    return any(left.weights & own.weights & step.weights for left, own in turn.leftovers)


def uncleared_by_hand(events: Iterable[Event]) -> Iterator[Disorder]:
    """`w.data -= 0.1 * w.grad` takes a gradient that it has taken before, and to which a backward has added."""
    spent = piled = 0
    backward = None
    for event in events:
        if isinstance(event, (Clear, Write)):
            spent &= ~event.weights
            piled &= ~event.weights
        elif isinstance(event, Backward):
            backward = event.place
            piled |= spent & event.weights
        elif isinstance(event, Update):
            if again := event.weights & piled:
                places: dict[Role, Any] = {"step": event.place, "backward": backward}
                yield Disorder(UNCLEARED, NO_OPTIMIZER, places, event.when, again)
                return
            spent |= event.weights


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
