"""Each check withholds the verdict by itself, and says that it did."""

import pytest
from harness import CRASHING, FIXED, cases, judge_of

from safegrad.probe.protocol import blank_record
from safegrad.verification.checks import CHECKS
from safegrad.verification.checks.evidence import ALL_ZERO, too_little_compared
from safegrad.verification.checks.reading import removed_stops
from safegrad.verification.checks.unchanged import changed_compiler, cut_aliases, growing_graph, lost_compilation
from safegrad.verification.comparing.compare import Comparison
from safegrad.verification.comparing.pairs import FLOAT32, Pair
from safegrad.verification.running.runs import Run


def run_with(**fields):
    return Run({"main": {**blank_record(), **fields}})


def gradient(optimizer, step, norm, index=0):
    sketch = [norm] + [0.0] * 8
    parameter = ("main", optimizer, index)
    return Pair((parameter, step), step, step, f"gradient {index}", sketch, sketch, FLOAT32, 0, "gradient", parameter)


def lacking(gradients, is_stopped=False):
    """For a fault that reaches two parameters of the second optimizer at its third step."""
    faulty = run_with(reaches=[{"optimizer": 1, "step": 3, "parameters": [0, 1]}])
    return list(too_little_compared(Comparison(None, (), tuple(gradients)), [faulty], is_stopped))


@pytest.mark.parametrize("case", cases("judged.txt"))
def test_the_verdict_names_the_obligation(case, runner, tmp_path):
    verdict = judge_of(runner, tmp_path, case.written)(case.meant)
    assert f"{verdict.status}, {verdict.obligation}" == case.expected, verdict.reason
    assert (verdict.obligation is None) == verdict.is_accepted


@pytest.mark.parametrize("obligation", CHECKS, ids=lambda obligation: obligation.name)
def test_the_manual_states_each_obligation(obligation, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "reference" / "verified.md").read_text()
    assert f"`{obligation.name}`: {obligation.text}" in " ".join(manual.split())


def test_evidence_comes_from_the_optimizer_and_the_steps_that_the_fault_reaches():
    assert lacking([gradient(1, 3, 1.0)]) == []
    assert lacking([gradient(0, 3, 1.0)]) == [ALL_ZERO]
    assert lacking([gradient(1, 2, 1.0), gradient(1, 3, 0.0)]) == [ALL_ZERO]


def test_evidence_is_finite():
    assert "not finite at step 3" in lacking([gradient(1, 3, float("nan")), gradient(1, 4, 1.0)])[0]


def test_a_run_that_was_stopped_needs_evidence_for_each_parameter():
    gradients = [gradient(1, 3, 1.0), gradient(1, 3, 0.0, index=1)]
    assert lacking(gradients) == []
    assert lacking(gradients, is_stopped=True)[0].startswith("gradient 1 is zero for as far as the run went")


def test_accounting_holds_for_a_chosen_reading_too(runner, tmp_path):
    [case] = (case.values[0] for case in cases("judged.txt") if case.id == "a loss that is counted twice")
    verdict = judge_of(runner, tmp_path, case.written, chosen="snapshot")(case.meant)
    assert not verdict.is_accepted


def test_accounting_counts_the_steps(runner, tmp_path):
    verdict = judge_of(runner, tmp_path, CRASHING)(FIXED.replace("4, 5, 3)", "4, 5, 3)[:3]").replace("show(net)", ""))
    assert (verdict.obligation, verdict.reason.partition(" (")[0]) == (
        "accounting",
        "an optimizer takes 3 steps, not 4",
    )


def test_one_removed_stop_has_no_rival_and_two_have():
    assert list(removed_stops(run_with(stops=1), run_with())) == []
    assert "may be meant for a target" in next(removed_stops(run_with(stops=2), run_with()))


def test_a_check_whose_own_run_failed_is_not_passed():
    failed = Run({}, code=1)
    assert "failed" in next(removed_stops(run_with(), failed))
    assert "exits with status 1" in next(cut_aliases(run_with(), failed))


def test_what_is_compiled_stays_compiled():
    def compiling(eager_lines=(), **lines):
        return run_with(compilation={"lines": lines, "eager_lines": list(eager_lines), "weights": 2})

    both = compiling(f="inductor", g="inductor")
    assert [*lost_compilation(both, both), *changed_compiler(both, both)] == []
    assert "switches compilation off" in next(lost_compilation(both, compiling()))
    assert list(changed_compiler(both, compiling(["g"], f="inductor"))) == ["`g` is no longer compiled"]


def test_the_graph_may_grow_only_where_the_program_itself_lets_it():
    def keeping(*counts):
        place = ("main.py", 7, 0, 7, 1)
        return run_with(graphs=[{"place": place, "iteration": i, "kept": n, "alive": 9} for i, n in enumerate(counts)])

    flat, growing = keeping(0, 4, 4, 4), keeping(0, 4, 8, 12)
    assert list(growing_graph(flat, flat, is_retained=True)) == []
    assert list(growing_graph(growing, growing, is_retained=False)) == []
    assert "line 7 grows" in next(growing_graph(growing, growing, is_retained=True))


def test_numbers_that_leave_torch_sooner_have_to_be_printed_in_their_places(runner, tmp_path):
    leaking = FIXED.replace("for x in", "fit, size = 0, 0\nfor x in").replace(
        "show(net)", "    fit += loss\n    size += 3 * loss\nprint(f'{fit:.4f}')\nprint(f'{size:.4f}')"
    )
    verdict = judge_of(runner, tmp_path, leaking)
    right = leaking.replace("+= loss", "+= loss.item()").replace("3 * loss", "3 * loss.item()")
    swapped = right.replace("fit +=", "TO_SIZE").replace("size +=", "fit +=").replace("TO_SIZE", "size +=")
    assert (verdict(right).status, verdict(swapped).status) == ("verified", "refuted")
