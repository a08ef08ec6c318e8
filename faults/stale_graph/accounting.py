"""Checks, at each step, that the gradients which come through an old graph go where they were meant to go.

    d_loss.backward()   # also reaches the generator, since `fake` is not detached
    d_opt.step()
    g_loss.backward()
    g_opt.step()        # consumes both

Where they do not, it names the interventions that would put that right.
"""

from __future__ import annotations

import torch

from ...probe import places
from ...probe.log.history import Operation
from ...probe.log.ledger import Contribution
from ...probe.observer import Trace
from ...probe.protocol import RecordedSite
from ...probe.tracing.fault_log import extend
from ...probe.vocabulary import EARLY_STEP, SiteRole
from .rule import DEFER, DROP, OLD_GRAPHS, ONE_STEP, RESTRICT


class Accounting:
    def __init__(self, trace: Trace) -> None:
        self.faults = trace.faults
        self.ledger = trace.ledger
        self.recorder = trace.recorder
        self.miscounted: dict[tuple[SiteRole, places.Frames], None] = {}  # the calls of backward in question
        self.ledger.step_listeners.append(self._check)

    def _check(self, leaf: torch.Tensor, summed: list[Contribution], step: Operation, last: Operation | None) -> None:
        """`summed` is what the step consumes of this leaf, and `last` the leaf's step before it."""
        self._check_for_repeat(summed)
        # A sum that torch accepts is taken as meant.
        if id(leaf) not in self.recorder.owners or not any(each.faulty for each in summed):
            return
        self._check_for_leak(leaf, summed, step)
        self._check_for_inspection(summed)
        self._check_for_peers(summed, step)
        if last is not None and last.frames is not step.frames:
            self._check_for_two_steps(summed, step, last)
        elif any(each.is_first_pass and last in each.outdated_by for each in summed):
            # One call of `step` comes between a forward and its backward, and consumes that on its next turn.
            self.faults.suggest("consume", EARLY_STEP, self.recorder.owners[id(leaf)], len(summed))

    def _check_for_repeat(self, summed: list[Contribution]) -> None:
        for later in summed:
            for earlier in later.repeats:
                if earlier in summed:
                    self._report_repeat(earlier.backward.frames, later.backward.frames)

    def _report_repeat(self, earlier: places.Frames, later: places.Frames) -> None:
        first, second = places.describe(earlier), places.describe(later)
        reason = f"the loss of the backward at {first} would be counted again by that at {second}"
        self.faults.misaccount(reason, "once")
        self.miscounted["repeated", earlier] = None
        if earlier is later:
            self.faults.suggest("last-backward", DEFER, places.exact_key(earlier))
        else:
            self.faults.suggest("last-backward", DROP, places.exact_key(earlier))
            self.faults.suggest("first-backward", DROP, places.exact_key(later))

    def _check_for_leak(self, leaf: torch.Tensor, summed: list[Contribution], step: Operation) -> None:
        foreign = [each for each in summed if each.first_step is not step]
        if not 0 < len(foreign) < len(summed):
            return
        frames = foreign[0].backward.frames
        reason = f"the backward at {places.describe(frames)} belongs to another optimizer, yet its gradient leaks into"
        self.faults.misaccount(f"{reason} `{self.recorder.name(leaf)}`", "restrict")
        self.miscounted["leaking", frames] = None
        self.faults.suggest("restrict", RESTRICT, places.exact_key(frames), foreign[0].optimizer)

    def _check_for_inspection(self, summed: list[Contribution]) -> None:
        inspected = [each.backward for each in summed if each.is_inspected]
        if 0 < len(inspected) < len(summed):
            source = f"the backward at {places.describe(inspected[0].frames)}"
            reason = f"{source} may be meant only for its input's gradient, yet it trains the weights"
            self.faults.doubt(reason, "restrict")

    def _check_for_peers(self, summed: list[Contribution], step: Operation) -> None:
        """Where separate models have an optimizer each, and each loss reaches them all, it may be meant for one."""
        if len(summed) < 2 or not any(each.joins_models for each in summed):
            return
        is_second_optimizer = all(each.first_step is not step for each in summed)
        reach_the_same = len({each.leaves for each in summed}) == 1
        if is_second_optimizer and reach_the_same:
            source = f"the backward at {places.describe(summed[-1].backward.frames)}"
            self.faults.doubt(f"{source} trains the weights of two optimizers, and may be meant for one", "restrict")

    def _check_for_two_steps(self, summed: list[Contribution], step: Operation, last: Operation) -> None:
        """One optimizer has stepped, from another line, between a forward and its backward."""
        if any(each.first_step is step and last in each.outdated_by for each in summed):
            self.faults.suggest("sum", ONE_STEP, places.exact_key(last.frames))

    def finish(self) -> None:
        for contribution in self.ledger.contributions:
            if contribution.faulty and contribution.idle_step and not contribution.first_step:
                self._report_idle_step(contribution.idle_step, contribution.backward)
        for fault in self.faults.record["faults"]:
            for role, frames in self.miscounted if fault["kind"] in OLD_GRAPHS else ():
                extend(fault, role, [RecordedSite(place=place, layout="other") for place in places.resolve(frames[:1])])

    def _report_idle_step(self, step: Operation, backward: Operation) -> None:
        idle = f"the step at {places.describe(step.frames)} gets no gradient"
        source = f"the backward at {places.describe(backward.frames)}"
        self.faults.misaccount(f"{idle}, so {source} may have the wrong loss")
