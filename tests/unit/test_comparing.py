"""The section "Tolerance" of docs/reference/verified.md, on records that are built by hand."""

import contextlib
import math
from pathlib import Path

import pytest

from safegrad.probe.protocol import blank_record
from safegrad.verification.comparing.agreement import agree
from safegrad.verification.comparing.compare import TRAINING, compare, is_identical, measure_noise
from safegrad.verification.running.experiments import Experiment
from safegrad.verification.running.runs import Horizon, Program, Run, Setup

FLOAT16 = 2.0**-10
FLOAT32 = 2.0**-23
FLOAT64 = 2.0**-52
FAILED = Run({}, code=1)


def sketch(norm):
    """Of a tensor along one fixed direction, so that two are as far apart as their norms."""
    return None if norm is None else [norm, norm] + [0.0] * 7


def run_of(*steps, epsilon=FLOAT32, **fields):
    """Each step is the norm of the gradient of `w0`, or a tuple of those of `w0`, `w1` and so on."""
    record = {**blank_record(), "iterations": len(steps), **fields}
    for count, norms in enumerate(steps, 1):
        parameters = [
            {
                "name": f"w{index}",
                "shape": [3],
                "epsilon": epsilon,
                "is_frozen": False,
                # The weights move at every step, so that no step counts as idle.
                "value": sketch(float(count)),
                "grad": sketch(norm),
            }
            for index, norm in enumerate(norms if isinstance(norms, tuple) else (norms,))
        ]
        step = {"step": count, "iteration": count, "optimizer": 0, "settings": {}, "state": []}
        record["steps"].append({**step, "parameters": parameters})
    return Run({"main": record})


def difference(reference, run, **options):
    return compare(reference, run, **options).difference


class CannedRunner:
    """Answers with the run of that name, and notes which ones were asked for."""

    def __init__(self, **runs):
        self.runs = runs
        self.asked = []

    def anticipating(self, orders):
        return contextlib.nullcontext()

    def run(self, program, sources, setup):
        name = program.command[0]
        if "float64" in setup.interventions:
            name += "_wide"
        if setup.jitter:
            name += "_jittered"
        if setup.is_repeat:
            name += "_again"
        self.asked.append(name)
        return self.runs[name]


def agreement_of(**runs):
    """Each run that is given has to be asked for, once, and no other."""
    runner = CannedRunner(**runs)
    reference = Experiment(runner, Program(("reference",), Path()), {}, Setup(Horizon()))
    patched = Experiment(runner, Program(("patched",), Path()), {}, Setup(Horizon()))
    agreement = agree(reference, patched)
    assert sorted(runner.asked) == sorted(runs)
    return agreement


@pytest.mark.parametrize("norm", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize(
    ("epsilon", "within", "beyond"),
    [(FLOAT32, 1.3e-5, 1.4e-5), (FLOAT16, 1.3e-5, 1.4e-5), (FLOAT64, 3.6e-12, 4e-12)],
    ids=["float32", "half", "float64"],
)
def test_rounding_is_a_fraction_of_the_norm(epsilon, within, beyond, norm):
    reference = run_of(norm, epsilon=epsilon)
    assert difference(reference, run_of(norm * (1 + within), epsilon=epsilon)) is None
    assert difference(reference, run_of(norm * (1 + beyond), epsilon=epsilon)).aspect == "gradient"


def test_cancellation_is_four_epsilons_of_the_largest_gradient_of_the_step():
    reference = run_of((1000.0, 0.0))
    assert difference(reference, run_of((1000.0, 3.9 * FLOAT32 * 1000))) is None
    assert "`w1`" in difference(reference, run_of((1000.0, 4.1 * FLOAT32 * 1000))).text


def test_a_large_gradient_excuses_nothing_at_another_step():
    assert difference(run_of(1000.0, 1.0), run_of(1000.0, 1.0001)).iteration == 2


def test_compiled_code_can_be_allowed_the_epsilon_of_half_precision():
    assert difference(run_of(1.0), run_of(1.01), epsilon=FLOAT16) is None
    assert difference(run_of(1.0), run_of(1.02), epsilon=FLOAT16).iteration == 1


def test_a_gradient_of_the_same_norm_in_the_other_direction_differs():
    reversed_run = run_of(1.0)
    reversed_run.records["main"]["steps"][0]["parameters"][0]["grad"][1] = -1.0
    assert difference(run_of(1.0), reversed_run).text.endswith("differs by about 200%")


def test_the_first_difference_is_named_with_its_step_and_size():
    found = difference(run_of(1.0, 1.0, 1.0), run_of(1.0, 1.2712, 9.0))
    assert found.text == "at step 2, the gradient of `w0` differs by about 27%"


def test_equal_is_not_identical():
    assert is_identical(run_of(1.0), run_of(1.0))
    assert not is_identical(run_of(1.0), run_of(1 + 1e-7))


def test_a_jump_is_a_hundred_times_the_tolerance():
    assert not difference(run_of(1.0), run_of(1 + 1.3e-3)).is_jump
    assert difference(run_of(1.0), run_of(1 + 1.4e-3)).is_jump


def test_a_jump_in_any_gradient_of_the_step_counts():
    found = difference(run_of((1.0, 1.0)), run_of((1.0001, 2.0)))
    assert "`w0`" in found.text
    assert found.is_sudden


def test_a_jump_after_a_rounding_error_is_not_sudden():
    assert difference(run_of(1.0, 1.0), run_of(1.0, 2.0)).is_sudden
    assert not difference(run_of(1.0, 1.0), run_of(1 + 1e-7, 2.0)).is_sudden


def test_equal_runs_cost_no_further_run():
    assert agreement_of(reference=run_of(1.0), patched=run_of(1 + 1e-6)).is_equal


def test_a_sudden_difference_refutes_if_the_reference_repeats_itself():
    agreement = agreement_of(reference=run_of(1.0), patched=run_of(2.0), reference_again=run_of(1.0))
    assert agreement.proof.text == "at step 1, the gradient of `w0` differs by about 100%"


@pytest.mark.parametrize("again", [run_of(1.5), FAILED], ids=["differs", "fails"])
def test_a_reference_that_does_not_repeat_itself_neither_refutes_nor_verifies(again):
    agreement = agreement_of(reference=run_of(1.0), patched=run_of(2.0), reference_again=again)
    assert agreement.proof is None
    assert not agreement.is_equal


@pytest.mark.parametrize("patched", [run_of(1.0001), run_of(1.01, coarsest=FLOAT16)], ids=["small", "autocast"])
def test_a_difference_that_float64_removes_was_rounding(patched):
    wide = run_of(1.0, epsilon=FLOAT64)
    agreement = agreement_of(reference=run_of(1.0), patched=patched, reference_wide=wide, patched_wide=wide)
    assert agreement.is_equal
    assert agreement.is_widened


def test_a_small_difference_that_float64_keeps_refutes():
    agreement = agreement_of(
        reference=run_of(1.0),
        patched=run_of(1.0001),
        reference_wide=run_of(1.0, epsilon=FLOAT64),
        patched_wide=run_of(1.0001, epsilon=FLOAT64),
        reference_wide_again=run_of(1.0, epsilon=FLOAT64),
    )
    assert agreement.proof.text.endswith("differs by about 0.01%")


@pytest.mark.parametrize(("multiple", "is_equal"), [(16, True), (17, False)])
def test_without_float64_a_difference_may_be_sixteen_times_the_noise(multiple, is_equal):
    noise = 5e-5
    agreement = agreement_of(
        reference=run_of(1.0),
        patched=run_of(1 + multiple * noise),
        reference_wide=FAILED,
        reference_jittered=run_of(1 + noise),
    )
    assert agreement.is_equal == is_equal
    assert agreement.proof is None


@pytest.mark.parametrize(("norm", "is_proven"), [(1.01, False), (2.0, True)])
def test_without_float64_only_a_gross_difference_refutes_in_half_precision(norm, is_proven):
    agreement = agreement_of(
        reference=run_of(1.0),
        patched=run_of(norm, coarsest=FLOAT16),
        reference_wide=FAILED,
        reference_jittered=run_of(1.0),
        **({"reference_again": run_of(1.0)} if is_proven else {}),
    )
    assert (agreement.is_equal, agreement.proof is not None) == (False, is_proven)


def test_noisy_steps_are_no_evidence_but_still_count_against_a_patch():
    reference = run_of(1.0, 1.0, 1.0)
    noise = measure_noise(reference, run_of(1 + 0.9e-4, 1 + 1.1e-4, 1.0), TRAINING)

    comparison = compare(reference, reference, noise=noise)
    assert comparison.noisy_from == 2
    assert [pair.step for pair in comparison.informative] == [1]
    assert difference(reference, run_of(1.0, 1.0, 2.0), noise=noise).iteration == 3


def test_it_is_the_typical_gradient_whose_noise_counts():
    reference = run_of((1.0, 1.0, 1.0))
    assert measure_noise(reference, run_of((1.0, 1.0, 1.5)), TRAINING).unusable_from == math.inf
    assert measure_noise(reference, run_of((1.0, 1.5, 1.5)), TRAINING).unusable_from == 1


def test_noise_that_could_not_be_measured_leaves_no_evidence():
    reference = run_of(1.0, 1.0)
    noise = measure_noise(reference, FAILED, TRAINING)
    assert compare(reference, reference, noise=noise).informative == []


@pytest.mark.parametrize("norm", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_differs_from_one_that_is(norm):
    assert difference(run_of(1.0), run_of(norm)).text.endswith("`w0` is not finite")
    assert difference(run_of(norm), run_of(1.0)).text.endswith("is finite, which was not expected")


@pytest.mark.parametrize("norm", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_excuses_nothing_beside_it(norm):
    assert "`w1`" in difference(run_of((norm, 1.0)), run_of((norm, 2.0))).text


@pytest.mark.parametrize("norm", [math.nan, math.inf, 0.0, 1e-9])
def test_evidence_is_finite_and_more_than_a_rounding_error(norm):
    comparison = compare(run_of((1.0, norm)), run_of((1.0, norm)))
    assert comparison.difference is None
    assert [pair.what for pair in comparison.informative] == ["the gradient of `w0`"]


def test_a_missing_gradient_differs_from_any_but_zero():
    missing = run_of((1.0, None))
    present = run_of((1.0, 0.5))
    assert difference(present, missing).text.endswith("is zero or missing, where a norm of 0.5 was expected")
    assert difference(missing, present).text.endswith("has norm 0.5, where zero was expected")
    assert difference(run_of((1.0, 0.0)), missing) is None


def test_a_gradient_that_the_jitter_makes_infinite_excuses_no_difference():
    reference = run_of((1.0, 1.0, 1.0))
    noise = measure_noise(reference, run_of((math.inf, 1.0, 1.0)), TRAINING)
    assert "`w0` differs" in difference(reference, run_of((99.0, 1.0, 1.0)), noise=noise).text


@pytest.mark.parametrize(("code", "name"), [(-9, "SIGKILL"), (-35, "signal 35")])
def test_a_run_that_was_killed_names_the_signal(code, name):
    assert Run({}, code=code).problem == f"was killed by {name}"
