"""A verdict follows from what a program does: neither its spelling nor the codemods at hand change it.

`make test` takes a sample of the cases, and `make outcomes` the rest.
"""

import random
from dataclasses import replace
from itertools import islice

import pytest
from harness import cases, eager_repairs, judge_for, judge_of, questions, sample_of, verdict_on, with_sample
from rewriting import RESPELLINGS, outcome, respelled, wrong_patches

from safegrad.faults.registry import SYMPTOMS
from safegrad.repair.programs.examine import findings_of
from safegrad.repair.search.choice import Repair
from safegrad.repair.settings import Settings

RESPELLED = [*with_sample(5, eager_repairs()), *with_sample(5, questions()), *with_sample(2, cases("judged.txt"))]


@pytest.mark.parametrize("case", RESPELLED)
def test_a_neutral_respelling_keeps_the_verdict_and_the_question(case, runner, tmp_path):
    def verdicts(names):
        judge = judge_for(runner, tmp_path, respelled(case.written, names))
        verdict = verdict_on(judge, respelled(case.meant, names))
        readings = {each.name: each.is_sound for each in judge.examination.references if each.flaw is None}
        return verdict.status, verdict.obligation, readings

    names = random.Random(case.name).sample(sorted(RESPELLINGS), 6)
    assert outcome(respelled(case.meant, names)) == pytest.approx(outcome(case.meant), rel=1e-4), names
    assert verdicts(names) == verdicts(()), names


@pytest.mark.parametrize("case", with_sample(4, questions()))
def test_a_question_stays_one_without_any_one_codemod(case, runner, tmp_path, monkeypatch):
    judge = judge_for(runner, tmp_path, case.written)
    kinds = {finding.kind for finding in findings_of(judge.examination)}
    codemods = {name for kind in kinds for name in SYMPTOMS[kind].codemods}
    assert codemods
    for removed in sorted(codemods):
        with monkeypatch.context() as patches:
            for kind, symptom in SYMPTOMS.items():
                left = tuple(name for name in symptom.codemods if name != removed)
                patches.setitem(SYMPTOMS, kind, replace(symptom, codemods=left))
            repair = Repair(judge, judge.examination.sources, Settings(), lambda _: None, lambda _: None, None)
            assert repair.result().status == "not fixed", removed


@pytest.mark.parametrize("case", with_sample(6, sample_of(12, eager_repairs())))
def test_no_mutant_that_changes_the_numbers_is_verified(case, runner, tmp_path):
    judge = judge_of(runner, tmp_path, case.written)
    assert judge(case.meant).is_accepted
    patches = list(islice(wrong_patches(case.meant, random.Random(case.name)), 5))
    assert patches
    assert [patch for patch in patches if judge(patch).is_accepted] == []
