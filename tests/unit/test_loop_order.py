"""The log of a loop's events, and the faults of order that it shows. Nothing here runs torch."""

import subprocess
import sys
from collections import Counter

import pytest

from safegrad.faults.loop_order.disorders import (
    CHANGED_BY_HAND,
    FOR_ANOTHER_USE,
    FOR_OTHER_WEIGHTS,
    IRREGULAR,
    LIMIT_IS_SCALED,
    disorders,
)
from safegrad.faults.loop_order.oddities import oddities
from safegrad.faults.loop_order.turns import turns_of
from safegrad.probe.log.events import Backward, Clear, Clip, Log, Read, Step, Unscale, Update, When, Write

WEIGHTS = {"a": 0b0011, "b": 0b1100}
HALF_OF_A = 0b0001


def loop(turn, times=4, before=""):
    """Each word is a call, and its own place. After a colon come its optimizers, where that is not just `a`."""
    events = []
    steps = Counter()
    for word in before.split() + turn.split() * times:
        call, _, names = word.partition(":")
        names = names or "a"
        weights = sum(WEIGHTS[name] for name in names)
        optimizers = frozenset("ab".index(name) for name in names)
        event = CALLS[call.rstrip("2")](word, weights, optimizers)
        if isinstance(event, Step):
            steps[names] += 1
            [event.optimizer] = optimizers
            event.when = When(steps[names], steps[names])
        events.append(event)
    return events


CALLS = {
    "zero": Clear,
    "zero-half": lambda place, _, optimizers: Clear(place, HALF_OF_A, optimizers, in_part=optimizers),
    "back": Backward,
    "clip": lambda *common: Clip(*common, arguments=(1.0,)),
    "clip-scaled": lambda *common: Clip(*common, arguments=(1.0,), is_scaled=True, scale=65536.0),
    "clip-at-scale": lambda *common: Clip(*common, keywords={"max_norm": 65536.0}, is_scaled=True, scale=65536.0),
    "unscale": Unscale,
    "step": Step,
    "step-closure": lambda *common: Step(*common, has_closure=True),
    "step-own": lambda *common: Step(*common, has_own_gradient=True),
    "read": lambda place, weights, _: Read(place, weights),
    "update": lambda place, weights, _: Update(place, weights),
    "decay": lambda place, weights, _: Write(place, weights),
    "set": lambda place, weights, _: Write(place, weights, effect="replaces"),
}


@pytest.mark.parametrize(
    "turn",
    [
        "zero back step",
        "back step zero",
        "zero back back back unscale clip step",
        "step zero back",
        "back back unscale zero back back unscale step zero",
        "back step set",
        "back step decay",
        "zero back read zero back2 step",
        "zero back zero back set step",
        "back zero step-own",
        "back step-closure",
        "zero back zero-half step",
        "zero back clip step clip2",
        "zero:a back:a step:a zero:b back:ab clip:ab step:b zero:a back:a clip:ab step:a",
        "back read update set",
        "zero:a back:a step:a zero:b back:ab step:b",
        "zero:ab back:ab step:a back:ab step:b zero:ab",
    ],
)
def test_a_right_loop(turn):
    assert disorders(loop(turn)) == []


def test_gradients_that_are_dropped_now_and_then():
    assert disorders(loop("back zero back step zero back step zero back step zero")) == []


@pytest.mark.parametrize(
    ("turn", "kind", "step", "others"),
    [
        ("back step", "uncleared", 2, {}),
        ("back back step", "uncleared", 2, {}),
        ("zero:b back step", "uncleared", 2, {}),
        ("zero-half back step", "uncleared", 2, {}),
        ("back clip step", "uncleared", 2, {}),
        ("zero back step back step", "uncleared", 2, {"accumulate": (2, 0)}),
        ("back step back step back step zero", "uncleared", 2, {"accumulate": (3, 0)}),
        ("back step back step set", "uncleared", 2, {"accumulate": (2, 0)}),
        ("zero back step back step zero back step", "uncleared", 2, {"accumulate": None}),
        ("zero:b back:ab step", "uncleared", 2, {"other-optimizer": ("step", 1)}),
        ("back zero step", "discarded", 1, {}),
        ("back back zero step", "discarded", 1, {}),
        ("back:ab step:b zero:ab step", "discarded", 1, {}),
        ("zero back zero back step", "discarded", 1, {"step-each": ("back", False)}),
        ("back zero back zero step", "discarded", 1, {"step-each": ("back", False)}),
        ("zero back clip zero back clip step", "discarded", 1, {"step-each": ("clip", False)}),
        ("zero back zero back unscale step", "discarded", 1, {"step-each": ("back", True)}),
        ("zero step back", "early-step", 2, {}),
        ("zero clip back step", "idle-clip", 1, {}),
        ("zero clip back decay step", "idle-clip", 1, {"clip-first": (1,)}),
        ("clip zero back step zero:b back2:ab step:b", "idle-clip", 1, {}),
        ("back read back2 step", "uncleared", 2, {"clear-late": ("back2",)}),
        ("back read back2 zero step", "discarded", 1, {"clear-late": ("back2",)}),
        ("zero:b back:ab step:b back2 step", "uncleared", 2, {"clear-late": ("back2",)}),
        ("back read update", "uncleared", 1, {}),
        ("zero back step clip", "idle-clip", 1, {}),
        ("zero back clip-scaled unscale step", "scaled-clip", 1, {}),
    ],
)
def test_a_fault_and_its_other_readings(turn, kind, step, others):
    [found] = disorders(loop(turn))
    assert (found.kind, found.when.step, found.others, found.doubt) == (kind, step, others, None)


@pytest.mark.parametrize(
    ("turn", "doubt"),
    [
        ("zero step back zero step back back", IRREGULAR),
        ("zero back zero back2 step", FOR_ANOTHER_USE),
        ("back decay step", CHANGED_BY_HAND),
        ("zero back step zero:b back:b clip step:b", FOR_OTHER_WEIGHTS),
        ("zero back clip-at-scale unscale step", LIMIT_IS_SCALED),
    ],
)
def test_what_a_right_program_may_do_too(turn, doubt):
    assert [found.doubt for found in disorders(loop(turn))] == [doubt]


@pytest.mark.parametrize(
    ("turn", "place"),
    [
        ("zero back zero2 back2 step", "zero2"),
        ("zero back zero-half step", "zero-half"),
        ("zero back step step2", "step2"),
        ("zero back clip step clip2", "clip2"),
        ("zero:ab back:ab step", "back:ab"),
    ],
)
def test_what_departs_from_the_plain_loop(turn, place):
    assert {oddity.place for oddity in oddities(turns_of(loop(turn)))} == {place}


@pytest.mark.parametrize(
    "turn",
    [
        "zero back back clip step",
        "zero back read zero back2 step",
        "back step-closure",
        "zero:ab back:ab step:a step:b",
        "zero:a back:a step:a zero:b back:ab step:b",
    ],
)
def test_a_plain_loop_has_nothing_odd(turn):
    assert list(oddities(turns_of(loop(turn)))) == []


def test_one_clearing_at_the_start_may_recur_beyond_the_end_of_a_run():
    events = loop("back step", before="zero")
    assert [found.others for found in disorders(events, is_whole_run=True)] == [{}]
    assert [found.others for found in disorders(events, is_whole_run=False)] == [{"accumulate": None}]


def test_an_early_step_waits_for_the_last_backward_of_its_turn():
    found = disorders(loop("zero step back back2"))
    assert {(each.kind, each.places["backward"], each.backwards) for each in found} == {("early-step", "back2", 2)}


def test_an_uncleared_critic_is_blamed_on_its_own_backward():
    [found] = disorders(loop("back:a step:a zero:b back2:ab step:b"))
    assert (found.optimizer, found.places["backward"]) == (0, "back:a")


def test_a_full_log_is_reviewed_before_it_drops_anything():
    log = Log(most=8)
    found = []
    log.reviewers.append(lambda: found.extend(disorders(log.events)))
    for event in loop("zero back step", times=10, before="back step back step"):
        log.add(event)
        assert len(log.events) <= 8
    assert ([each.kind for each in found], disorders(log.events)) == (["uncleared"], [])


def test_reads_and_writes_of_many_weights_take_one_event_each():
    log = Log()
    followed = []
    log.followers.append(followed.append)
    for index in range(100):
        log.add(Read((), 1 << index))
        log.add(Write((), 1 << index))
    assert [(type(event), event.weights) for event in log.events] == [(Read, 2**100 - 1), (Write, 2**100 - 1)]
    assert len(followed) == 200


def test_the_detectors_need_no_torch():
    code = "import sys, safegrad.faults.loop_order.disorders; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
