"""A verdict follows from what a program does: respelling it changes nothing, and changing its numbers is noticed."""

import random
from itertools import islice

import pytest
from harness import cases, eager_repairs, judge_of, repair
from rewriting import RESPELLINGS, outcome, respelled, wrong_patches

RESPELLED = [
    *random.Random(0).sample(eager_repairs(), 10),
    *random.Random(0).sample(cases("chosen.txt"), 6),
    *random.Random(0).sample(cases("judged.txt"), 6),
]


@pytest.mark.parametrize("case", RESPELLED)
def test_a_neutral_respelling_keeps_the_verdict(case, runner, tmp_path):
    def verdicts(names):
        written, meant = (respelled(text, names) for text in (case.written, case.meant))
        verdict = judge_of(runner, tmp_path, written)(meant)
        return verdict.status, verdict.obligation, repair(runner, tmp_path, written)[0].status

    names = random.Random(case.name).sample(sorted(RESPELLINGS), 3)
    assert outcome(respelled(case.meant, names)) == pytest.approx(outcome(case.meant), rel=1e-4), names
    assert verdicts(names) == verdicts(()), names


@pytest.mark.parametrize("case", random.Random(1).sample(eager_repairs(), 12))
def test_no_mutant_that_changes_the_numbers_is_verified(case, runner, tmp_path):
    judge = judge_of(runner, tmp_path, case.written)
    assert judge(case.meant).is_accepted
    patches = list(islice(wrong_patches(case.meant, random.Random(case.name)), 5))
    assert patches
    assert [patch for patch in patches if judge(patch).is_accepted] == []
