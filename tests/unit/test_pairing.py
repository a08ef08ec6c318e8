"""What docs/reference/verified.md says is compared with what, on records that are built by hand."""

import pytest

from safegrad.probe.protocol import blank_record
from safegrad.verification.comparing.compare import compare
from safegrad.verification.running.runs import Run

MEAN = "buffer running_mean of BatchNorm1d 1"


def sketch(norm):
    return None if norm is None else [norm, norm] + [0.0] * 7


def tensor(name, value=1.0, grad=None, shape=(3,)):
    described = {"name": name, "shape": list(shape), "epsilon": 2.0**-23, "is_frozen": False}
    return {**described, "value": sketch(value), "grad": sketch(grad)}


def step(count, grad=1.0, optimizer=0, value=None, **fields):
    """Of an optimizer with one parameter, which moves at every step unless `value` says otherwise."""
    parameters = [tensor(f"w{optimizer}", value or float(count), grad)]
    when = {"step": count, "iteration": count, "optimizer": optimizer}
    return {**when, "settings": {}, "parameters": parameters, "state": [], **fields}


def backward(iteration, *leaves, **fields):
    usual = {"accumulates": True, "consumed": False, "continues": False, "loss": 1.0}
    return {**usual, "iteration": iteration, "leaves": list(leaves), **fields}


def record(steps=(), backwards=(), **fields):
    iterations = max((event["iteration"] for event in (*steps, *backwards)), default=0)
    events = {"steps": list(steps), "backwards": list(backwards), "iterations": iterations}
    return {**blank_record(), **events, **fields}


def run(steps=(), backwards=(), **fields):
    return Run({"main": record(steps, backwards, **fields)})


def stepping(count, **fields):
    return run([step(number) for number in range(1, count + 1)], **fields)


def ranks(*steps):
    """One step in each rank."""
    return Run({f"rank {rank}": record([each]) for rank, each in enumerate(steps)})


def ending_with(*state):
    return stepping(1, state=list(state), state_names=[each["name"] for each in state])


def first_difference(reference, patched):
    difference = compare(reference, patched).difference
    return difference and (difference.aspect, difference.text)


def test_optimizers_may_take_turns_in_another_order():
    reference = run([step(1, 1.0), step(1, 5.0, optimizer=1), step(2, 2.0), step(2, 6.0, optimizer=1)])
    patched = run([step(1, 5.0, optimizer=1), step(1, 1.0), step(2, 6.0, optimizer=1), step(2, 2.0)])
    comparison = compare(reference, patched)
    assert comparison.difference is None
    assert len(comparison.informative) == 4


def test_optimizers_may_not_exchange_their_gradients():
    reference = run([step(1, 1.0), step(1, 2.0, optimizer=1)])
    patched = run([step(1, 2.0), step(1, 1.0, optimizer=1)])
    assert first_difference(reference, patched) == ("gradient", "at step 1, the gradient of `w0` differs by about 100%")


def test_a_step_is_numbered_by_its_own_optimizer():
    def with_rare_step(grad):
        return run([step(1), step(2), step(3), step(1, grad, optimizer=1, iteration=3)])

    _, text = first_difference(with_rare_step(1.0), with_rare_step(1.5))
    assert text == "at step 1, the gradient of `w1` differs by about 50%"


def test_an_optimizer_has_to_hold_the_same_parameters():
    patched = run([step(1, parameters=[tensor("w0", grad=1.0, shape=(4,))])])
    expected = ("accounting", "an optimizer holds other parameters than expected")
    assert first_difference(stepping(1), patched) == expected


def test_equal_gradients_do_not_excuse_other_weights():
    expected = ("state", "at step 1, the updated `w0` differs by about 50%")
    assert first_difference(stepping(1), run([step(1, value=1.5)])) == expected


def test_a_setting_holds_until_a_step_changes_it():
    first = step(1, settings={"learning rate": 0.1})
    decayed = run([first, step(2, settings={"learning rate": 0.05})])
    expected = ("state", "at step 2, the learning rate differs by about 100%")
    assert first_difference(decayed, run([first, step(2)])) == expected


@pytest.mark.parametrize("count", [0, 2, 4])
def test_a_patch_has_to_take_the_steps_of_the_reference(count):
    patched = stepping(count, backwards=[backward(1, consumed=True)])
    assert first_difference(stepping(3), patched) == ("accounting", f"an optimizer takes {count} steps, not 3")


def test_an_optimizer_that_never_steps_is_missed():
    both = run([step(1), step(1, optimizer=1)])
    assert first_difference(both, stepping(1)) == ("accounting", "an optimizer takes 0 steps, not 1")


def test_a_run_that_was_cut_short_is_compared_for_as_far_as_it_went():
    comparison = compare(stepping(2, stopped=True), stepping(5))
    assert comparison.difference is None
    assert [pair.step for pair in comparison.informative] == [1, 2]


def test_a_patch_may_not_end_before_the_reference_was_cut_short():
    expected = ("accounting", "an optimizer takes 2 steps, not 3")
    assert first_difference(stepping(3, stopped=True), stepping(2)) == expected


def test_a_step_without_a_gradient_counts_only_if_it_moves_the_weights():
    assert first_difference(stepping(1), run([step(1), step(2, 0.0, value=1.0)])) is None
    moved = run([step(1), step(2, 0.0, value=0.9)])
    assert first_difference(stepping(1), moved) == ("accounting", "an optimizer takes 2 steps, not 1")


def test_gradients_are_compared_in_each_rank():
    reference = ranks(step(1, 1.0), step(1, 2.0))
    expected = ("gradient", "at step 1, the gradient of `w0` in rank 1 differs by about 50%")
    assert first_difference(reference, ranks(step(1, 1.0), step(1, 1.0))) == expected


def test_ranks_may_start_in_any_order_beside_processes_that_do_not_train():
    patched = Run({"helper": record(), "rank 1": record([step(1, 2.0)]), "rank 0": record([step(1, 1.0)])})
    assert first_difference(ranks(step(1, 1.0), step(1, 2.0)), patched) is None


def test_the_same_ranks_have_to_train():
    one = ranks(step(1))
    two = ranks(step(1), step(1))
    assert first_difference(two, one) == ("accounting", "no gradient is computed in rank 1")
    assert first_difference(one, two) == ("accounting", "more processes compute gradients than expected")


def test_without_an_optimizer_the_leaves_are_compared_after_each_backward():
    def by_hand(*grads):
        return run(backwards=[backward(count, tensor("x", grad=grad)) for count, grad in enumerate(grads, 1)])

    expected = ("gradient", "at step 2, the gradient of `x` differs by about 50%")
    assert first_difference(by_hand(1.0, 2.0), by_hand(1.0, 3.0)) == expected
    expected = ("accounting", "there are 1 backward passes that no optimizer consumes, not 2")
    assert first_difference(by_hand(1.0, 2.0), by_hand(1.0)) == expected


def test_leaves_are_told_apart_by_their_values_and_not_their_order_or_names():
    reference = run(backwards=[backward(1, tensor("x", 1.0, 3.0), tensor("y", 2.0, 4.0))])
    reordered = run(backwards=[backward(1, tensor("a", 2.0, 4.0), tensor("b", 1.0, 3.0))])
    exchanged = run(backwards=[backward(1, tensor("x", 1.0, 4.0), tensor("y", 2.0, 3.0))])
    assert first_difference(reference, reordered) is None
    assert first_difference(reference, exchanged) == ("gradient", "at step 1, the gradient of `x` differs by about 33%")


def test_a_leaf_that_the_backward_no_longer_reaches_is_missed():
    reference = run(backwards=[backward(1, tensor("x", 1.0, 3.0), tensor("y", 2.0, 3.0))])
    patched = run(backwards=[backward(1, tensor("x", 1.0, 3.0))])
    assert "`y` is zero or missing" in first_difference(reference, patched)[1]


def test_two_backward_passes_that_add_up_equal_the_backward_of_the_sum():
    only_in_first = tensor("y", 2.0, 4.0)
    first = backward(1, tensor("x", 1.0, 1.0), only_in_first)
    second = backward(1, tensor("x", 1.0, 3.0), continues=True)
    of_the_sum = backward(1, tensor("x", 1.0, 3.0), only_in_first)

    comparison = compare(run(backwards=[first, second]), run(backwards=[of_the_sum]))
    assert comparison.difference is None
    assert [pair.expected[0] for pair in comparison.informative] == [3.0, 4.0]


def test_backward_passes_that_an_optimizer_consumes_count_only_by_its_step():
    consumed = backward(1, consumed=True)
    assert first_difference(run([step(1)], [consumed, consumed]), run([step(1)], [consumed])) is None


def test_what_autograd_grad_returns_is_compared_beside_the_steps():
    def returning(grad):
        return run([step(1)], [backward(1, tensor("result", grad=grad), accumulates=False)])

    expected = ("gradient", "at step 1, the gradient of `result` differs by about 100%")
    assert first_difference(returning(1.0), returning(2.0)) == expected
    expected = ("accounting", "there are 0 calls of autograd.grad, not 1")
    assert first_difference(returning(1.0), stepping(1)) == expected


def test_buffers_are_compared_at_each_step():
    def with_means(first, second):
        return run([step(1, state=[tensor(MEAN, first)]), step(2, state=[tensor(MEAN, second)])])

    expected = ("state", f"at step 1, the {MEAN} differs by about 50%")
    assert first_difference(with_means(1.0, 2.0), with_means(1.5, 2.0)) == expected


@pytest.mark.parametrize("name", [MEAN, "parameter weight of Linear 2", "state `exp_avg` of optimizer 1: parameter 1"])
def test_buffers_other_weights_and_optimizer_state_are_compared_at_the_end(name):
    expected = ("state", f"at step 1, the final {name} differs by about 50%")
    assert first_difference(ending_with(tensor(name, 1.0)), ending_with(tensor(name, 1.5))) == expected


def test_only_the_buffers_of_rank_0_count():
    same = step(1, state=[tensor(MEAN, 1.0)])
    other = step(1, state=[tensor(MEAN, 2.0)])
    assert first_difference(ranks(same, same), ranks(same, other)) is None
    assert first_difference(ranks(same, same), ranks(other, same))[0] == "state"


def test_buffers_have_to_agree_at_the_step_of_one_of_the_optimizers():
    def seeing(first, second):
        return run([step(1, state=[tensor(MEAN, first)]), step(1, optimizer=1, state=[tensor(MEAN, second)])])

    assert first_difference(seeing(1.0, 2.0), seeing(2.0, 2.0)) is None
    assert first_difference(seeing(1.0, 2.0), seeing(3.0, 3.0))[0] == "state"


def test_a_renamed_buffer_is_still_compared():
    reference = ending_with(tensor(MEAN, 1.0))
    comparison = compare(reference, ending_with(tensor("buffer mean of Norm 1", 1.0)))
    assert (comparison.difference, comparison.gaps) == (None, ())
    assert first_difference(reference, ending_with(tensor("buffer mean of Norm 1", 2.0)))[0] == "state"


def test_a_buffer_that_is_gone_refutes_nothing_but_leaves_a_gap():
    comparison = compare(ending_with(tensor(MEAN)), ending_with())
    assert (comparison.difference, comparison.gaps) == (None, (f"the {MEAN} is gone",))
