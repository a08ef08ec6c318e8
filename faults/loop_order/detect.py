"""Keeps an account for each optimizer: every backward's gradients should be clipped and consumed once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.log.history import between, tick
from ...probe.observer import BackwardCall, Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.recording.state import gradient_of, parameters_of
from ...probe.tracing.violation_log import PROVEN, Judgement, When
from ...probe.vocabulary import Role
from .account import Account, Backward, Clip, Loss
from .clipping import Scalers, watch_clipping
from .cures import Cures
from .rule import DISCARDED, EARLY_STEP, IDLE_CLIP, SCALED_CLIP, UNCLEARED

MOST_HELD = 256  # backward passes in one account
FOR_ANOTHER_USE = Judgement("noted", "that backward may be there for another purpose than training")


class Order(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.recorder = trace.recorder
        self.accounts: dict[int, Account] = {}
        self.scalers = Scalers()
        self.cures = Cures(trace)
        self.clippings: set[places.Frames] = set()

    def install(self, patches: Patches) -> None:
        self.cures.install(patches)
        self.scalers.install(patches, self._before_unscaling)
        watch_clipping(patches, self._clip, self.trace.is_live)

    def install_awake(self, patches: Patches) -> None:
        # `on_zero_grad` cannot call one off.
        if self.cures.discarding:
            self._wrap_zero_grad(patches, torch.optim.Optimizer, parameters_of)
            self._wrap_zero_grad(patches, torch.nn.Module, lambda module: module.parameters())

    def install_asleep(self, patches: Patches) -> None:
        if self.trace.sleep.is_before_window:
            self.accounts.clear()

    def _wrap_zero_grad(self, patches: Patches, kind: Any, held_by: Callable[[Any], Iterable[torch.Tensor]]) -> None:
        zero_grad = kind.zero_grad

        @functools.wraps(zero_grad)
        def cured(owner: Any, *args: Any, **kwargs: Any) -> None:
            if not self._is_postponed(list(held_by(owner))):
                zero_grad(owner, *args, **kwargs)

        patches.replace(kind, "zero_grad", cured)

    def _is_postponed(self, weights: list[torch.Tensor]) -> bool:
        return any(self.cures.postpones_clearing(account, places.here()) for account in self._accounts_of(weights))

    def _accounts_of(self, weights: Iterable[torch.Tensor]) -> list[Account]:
        numbers = set(map(self.recorder.owners.get, map(id, weights)))
        return [self._account(number) for number in numbers if number is not None]

    def _account(self, number: int) -> Account:
        if number not in self.accounts:
            self.accounts[number] = Account(number)
        return self.accounts[number]

    def intercept(self, call: Call) -> Callable[[Call], Any] | None:
        return self._backward_and_step if self.cures.postponed and call.operation.name == "backward" else None

    def _backward_and_step(self, backward: Call) -> None:
        backward.run()
        self.cures.take_postponed_steps()

    def before_backward(self, backward: BackwardCall) -> None:
        if not self.cures.to_clear or not backward.accumulates:
            return
        for account in filter(self.cures.must_clear, self._accounts_of(backward.graph.leaves)):
            with torch_api.unobserved():
                for weight in parameters_of(self.recorder.optimizer(account.number)):
                    weight.grad = None
            account.held = []

    def after_backward(self, backward: BackwardCall) -> None:
        if not backward.accumulates:
            return
        this = Backward(places.here(), tick())
        leaves = self.recorder.nested_leaves or ()
        left = {id(leaf): torch_api.weakly(leaf.grad) for leaf in leaves if gradient_of(leaf) is not None}
        for account in self._accounts_of(leaves):
            account.left = left
            account.has_had_backward = True
            account.held.append(this)
            del account.held[:-MOST_HELD]

    def on_zero_grad(self, parameters: list[torch.Tensor]) -> None:
        if self.cures.discarding and self._is_postponed(parameters):
            return
        frames = places.here()
        for account in self._accounts_of(parameters):
            account.clearing = frames
            for weight in parameters:
                account.spent.pop(id(weight), None)
            if account.held and self._is_whole(account, parameters):
                self._discard(account, frames)

    def _is_whole(self, account: Account, cleared: list[torch.Tensor]) -> bool:
        """To clear only a part is a way to freeze it."""
        optimizer = self.recorder.optimizer(account.number)
        return optimizer is not None and set(map(id, parameters_of(optimizer))) <= set(map(id, cleared))

    def _discard(self, account: Account, frames: places.Frames) -> None:
        # A gradient that the program has read, be it an input's, has had its use.
        last_read = max(self.ledger.inspected.values(), default=0)
        unread = [backward for backward in account.held if backward.clock > last_read]
        account.lost += [Loss(backward, frames) for backward in unread]
        del account.lost[:-MOST_HELD]
        account.held = []
        account.clips = []

    def _clip(self, name: str, weights: list[torch.Tensor], args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        frames = places.here()
        self.clippings.add(frames)
        line = places.name_of_line(frames)
        settings = [*args, *kwargs.values()]
        is_plain = all(isinstance(setting, (int, float, str, type(None))) for setting in settings)
        # An infinite limit only measures the norm.
        if self.trace.sleep.is_asleep or not is_plain or math.inf in settings[:1]:
            return run()

        for account in self._accounts_of(weights):
            optimizer = self.recorder.optimizer(account.number)
            if optimizer is None:
                continue
            given = set(map(id, weights))
            positions = [position for position, weight in enumerate(parameters_of(optimizer)) if id(weight) in given]
            clip = Clip(frames, name, positions, list(args), kwargs, self.violations.now())
            if not account.held:
                account.idle_clips.setdefault(frames, clip)
                continue
            account.has_clipped = True
            if (account.number, line) in self.cures.scaled_clips and self.scalers.are_scaled(optimizer):
                self.scalers.unscale_early(optimizer)
            elif self.scalers.are_scaled(optimizer) and not self.scalers.is_read:
                account.clips.append(clip)
        # `clip_grad_value_` raises if there is no gradient at all, and the rest of the loop would go unseen.
        is_refused = name == "clip_grad_value_" and all(weight.grad is None for weight in weights)
        is_refused = is_refused and not self.trace.is_live
        result = None if is_refused else run()
        if self.cures.idle_clips:
            self.cures.norms[line] = result
        return result

    def _before_unscaling(self, optimizer: Any) -> None:
        number = self.recorder.optimizers.get(optimizer)
        account = None if number is None else self.accounts.get(number)
        if account is None:
            return
        for clip in account.clips:
            cure = (SCALED_CLIP, account.number, places.name_of_line(clip.frames))
            self.violations.add(SCALED_CLIP, cure, {"clipped": clip.frames, "step": places.here()}, when=clip.when)
        account.clips = []

    def before_step(self, parameters: list[torch.Tensor]) -> None:
        frames = places.here()
        for account in self._accounts_of(parameters[:1]):
            if not account.has_had_backward and not account.steps:
                account.early_step = frames
            if account.held:
                account.last_places = (account.held[0].frames, frames)
                self._check_for_spent(account, parameters, frames)
            self._note_losses(account, parameters, frames)

    def _check_for_spent(self, account: Account, weights: list[torch.Tensor], step: places.Frames) -> None:
        uncleared = (weight for weight in weights if id(weight) in account.spent and self._is_spent(account, weight))
        weight = next(uncleared, None)
        if weight is None:
            return
        own = [backward for backward in account.held if not backward.is_consumed] or account.held
        stacks: dict[Role, places.Frames] = {"step": step, "backward": own[0].frames, "cleared": account.clearing}
        detail = f"`{self.recorder.name(weight)}` still has the gradient of the step before"
        self.violations.add(
            UNCLEARED, (UNCLEARED, account.number), stacks, facts={"detail": detail}, when=self._this_step(account)
        )

    def _this_step(self, account: Account) -> When:
        return When(self.recorder.step_counts[account.number] + 1, self.recorder.counter.iterations)

    def _is_spent(self, account: Account, weight: torch.Tensor) -> bool:
        """A backward adds to a gradient in place, and no mode sees that write."""
        gradient = weight.grad
        if gradient is None or account.spent[id(weight)]() is not gradient:
            return False
        writes = between(self.history.storage(gradient).writes, account.stepped_at, tick())
        return all(write.frames in self.clippings or "unscale" in write.name for write in writes)

    def _note_losses(self, account: Account, weights: list[torch.Tensor], step: places.Frames) -> None:
        """A loss goes by its backward, its `zero_grad`, and whether this step shows that it was meant to count."""
        lost, account.lost = account.lost, []
        if account.held and _has_made_its_own(account, weights):
            return
        consumed = {backward.frames for backward in account.held}
        is_idle = not consumed and not any(_has_gradient(weight) for weight in weights)
        keys = set()
        for loss in lost:
            if not loss.backward.is_consumed and (is_idle or consumed):
                is_alike = loss.backward.frames in consumed and loss.clearing is account.clearing
                keys.add((loss.backward.frames, loss.clearing, is_idle or is_alike))
        for key in keys:
            account.losses[key] += 1
            account.first_losses.setdefault(key, (self._this_step(account), step))

    def after_step(self, parameters: list[torch.Tensor]) -> None:
        for account in self._accounts_of(parameters[:1]):
            self.cures.after_step(account)
            for backward in account.held:
                backward.is_consumed = True
            account.held = []
            account.steps += 1
            account.stepped_at = tick()
            # What a closure or a sleeping loop has done is not known.
            is_followed = account.last_places[1] is places.here()
            with_gradient = (weight for weight in parameters if is_followed and gradient_of(weight) is not None)
            account.spent = {id(weight): torch_api.weakly(weight.grad) for weight in with_gradient}

    def review(self, is_last: bool) -> None:
        self.finish()

    def finish(self) -> None:
        for account in self.accounts.values():
            self._report_losses(account)
            backward, step = account.last_places
            for clip in self._idle_clips(account):
                line = places.name_of_line(clip.frames)
                cure = (IDLE_CLIP, account.number, line, clip.function, clip.positions, clip.arguments, clip.keywords)
                stacks: dict[Role, places.Frames] = {"clipped": clip.frames, "backward": backward, "step": step}
                self.violations.add(IDLE_CLIP, cure, stacks, when=clip.when)

    def _idle_clips(self, account: Account) -> Iterator[Clip]:
        if not account.has_clipped and account.last_places[0]:
            yield from account.idle_clips.values()

    def _report_losses(self, account: Account) -> None:
        for key, count in account.losses.items():
            backward, clearing, is_meant_to_count = key
            when, step = account.first_losses[key]
            # Gradients that are dropped only now and then are a warm-up's, or a bad batch's.
            steps = account.steps - bool(account.early_step)
            has_trained = bool(account.last_places[0])
            if count < steps - has_trained or (has_trained and count < 2):
                continue
            stacks: dict[Role, places.Frames] = {"backward": backward, "cleared": clearing, "step": step}
            if account.early_step is step and not has_trained:
                self.violations.add(EARLY_STEP, (EARLY_STEP, account.number), stacks, when=when)
                continue
            cure = (DISCARDED, account.number, places.name_of_line(clearing))
            judgement = PROVEN if is_meant_to_count else FOR_ANOTHER_USE
            self.violations.add(DISCARDED, cure, stacks, judgement=judgement, when=when)


def _has_made_its_own(account: Account, weights: list[torch.Tensor]) -> bool:
    """Whether the step takes other gradients than the last backward left, and so may have those of earlier ones.

    Private training collects each sample's in hooks, clears `.grad` after each pass, and sets it for the step.
    """
    reached = [weight for weight in weights if id(weight) in account.left and gradient_of(weight) is not None]
    return bool(reached) and all(account.left[id(weight)]() is not weight.grad for weight in reached)


def _has_gradient(weight: torch.Tensor) -> bool:
    gradient = gradient_of(weight)
    # Asking a DTensor would be a collective, which the other ranks may not be making.
    return gradient is not None and (not torch_api.is_plain(gradient) or bool(gradient.any()))


OBSERVERS = (Order,)
