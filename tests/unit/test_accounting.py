"""The ledger: each backward's gradient is consumed once, by the optimizer that it was meant for."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from safegrad.probe.protocol import live_plan
from safegrad.probe.session import Session
from safegrad.probe.vocabulary import MOVED

STEPS = 3
LINES = Path(__file__).read_text().splitlines()


@pytest.fixture
def observe(tmp_path):
    """Runs a function under the probe, with every graph retained, and gives the record."""

    def run(program):
        plan = {**live_plan(), "folder": str(tmp_path), "interventions": ["snapshot", "retain"]}
        session = Session(plan, lambda: None)
        session.start()
        try:
            program()
        finally:
            record = session.stop()
        return record

    def run_on_a_fresh_stack(program):
        # At each backward the probe searches its callers' variables for tensors, and pytest's are vast.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(run, program).result()

    return run_on_a_fresh_stack


def doubts(record):
    """Each one's kind, other reading and reason. In the reason, a place is replaced by the code at it."""

    def quoted(place):
        return f"<{LINES[int(place[1]) - 1].strip()}>"

    found = []
    for doubt in record["doubts"]:
        reason = re.sub(r"test_accounting\.py:(\d+)", quoted, doubt["reason"])
        # That a statement may be misplaced is for the loop's order to say, and not for the ledger.
        if doubt["other_reading"] != MOVED:
            found.append((doubt["kind"], doubt["other_reading"], reason))
    return found


def unused(record):
    """The innermost line of each backward whose gradients no step consumed."""
    return [key.splitlines()[0] for key in record["unused"]]


def layer():
    linear = torch.nn.Linear(3, 3, bias=False)
    return linear, torch.optim.SGD(linear.parameters(), lr=0.1)


def batches():
    return torch.randn(STEPS, 4, 3, generator=torch.Generator().manual_seed(0))


def adversaries(clears_between=False, shares_the_graph=True):
    generator, generator_optimizer = layer()
    critic, critic_optimizer = layer()
    for noise in batches():
        generator_optimizer.zero_grad()
        critic_optimizer.zero_grad()
        fake = generator(noise).tanh()
        critic_loss = critic(fake).mean()
        critic_loss.backward()
        critic_optimizer.step()

        if clears_between:
            generator_optimizer.zero_grad()
        if not shares_the_graph:
            fake = generator(noise).tanh()
        generator_loss = -critic(fake).mean()
        generator_loss.backward()
        generator_optimizer.step()


def test_a_gradient_that_leaks_into_another_optimizer_is_named(observe):
    record = observe(adversaries)
    reason = (
        "the backward at <critic_loss.backward()> belongs to another optimizer, "
        "yet its gradient leaks into `generator.weight`"
    )
    assert doubts(record) == [("accounting", "restrict", reason)]
    # The backward that a repair has to restrict.
    [leaking] = record["faults"][0]["sites"]["leaking"]
    line = leaking["place"][1]
    assert LINES[line - 1].strip() == "critic_loss.backward()"


def test_a_gradient_that_is_cleared_before_the_other_step_is_no_leak(observe):
    record = observe(lambda: adversaries(clears_between=True))
    assert record["faults"]
    assert doubts(record) == []
    assert unused(record) == []


def test_a_sum_of_gradients_that_torch_accepts_is_taken_as_meant(observe):
    record = observe(lambda: adversaries(shares_the_graph=False))
    assert record["faults"] == []
    assert doubts(record) == []


def test_one_backward_may_serve_two_optimizers(observe):
    def program():
        body, body_optimizer = layer()
        head, head_optimizer = layer()
        for batch in batches():
            output = head(body(batch)).tanh()
            output.mean().backward()
            output.square().mean().backward()
            for optimizer in (body_optimizer, head_optimizer):
                optimizer.step()
                optimizer.zero_grad()

    record = observe(program)
    assert record["faults"]
    assert doubts(record) == []


def loss_and_then_total(between):
    model, optimizer = layer()
    for batch in batches():
        optimizer.zero_grad()
        output = model(batch).tanh()
        first = output.square().mean()
        first.backward()
        between(model, optimizer)
        total = first + output.abs().mean()
        total.backward()
        optimizer.step()


def test_a_loss_that_is_counted_twice_is_named(observe):
    record = observe(lambda: loss_and_then_total(lambda model, optimizer: None))
    reason = "the loss of the backward at <first.backward()> would be counted again by that at <total.backward()>"
    assert doubts(record) == [("accounting", "once", reason)]


CLEARINGS = {
    "by the optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "by the module": lambda model, optimizer: model.zero_grad(),
    "by assignment": lambda model, optimizer: setattr(model.weight, "grad", None),
    "in place": lambda model, optimizer: model.weight.grad.zero_(),
}


@pytest.mark.parametrize("clearing", CLEARINGS)
def test_a_loss_whose_first_gradient_is_cleared_counts_once(observe, clearing):
    record = observe(lambda: loss_and_then_total(CLEARINGS[clearing]))
    assert doubts(record) == []
    assert unused(record) == ["first.backward()"]


def test_a_step_that_gets_no_gradient_is_named(observe):
    def program():
        actor, actor_optimizer = layer()
        critic, critic_optimizer = layer()
        for batch in batches():
            critic_loss = critic(batch).tanh().mean()
            critic_optimizer.zero_grad()
            critic_loss.backward()
            critic_optimizer.step()

            mistaken_loss = critic_loss
            actor_optimizer.zero_grad()
            mistaken_loss.backward()
            actor_optimizer.step()

    record = observe(program)
    reason = (
        "the step at <actor_optimizer.step()> gets no gradient, "
        "so the backward at <mistaken_loss.backward()> may have the wrong loss"
    )
    assert ("accounting", None, reason) in doubts(record)
    assert unused(record) == ["mistaken_loss.backward()"]


def test_a_gradient_through_outdated_weights_counts_only_if_a_step_consumes_it(observe):
    def program(clears):
        model, optimizer = layer()
        output = model(batches()[0]).tanh()
        output.mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        head, head_optimizer = layer()
        late_loss = head(output).mean()
        late_loss.backward()
        head_optimizer.step()
        if clears:
            optimizer.zero_grad()
        optimizer.step()

    reason = (
        "the backward at <late_loss.backward()> sends `model.weight` a gradient "
        "through a graph older than its last step"
    )
    assert doubts(observe(lambda: program(clears=False))) == [("accounting", None, reason)]
    assert doubts(observe(lambda: program(clears=True))) == []


def test_an_idle_optimizer_in_a_program_without_a_fault_is_no_doubt(observe):
    def program():
        model, _ = layer()
        _, idle_optimizer = layer()
        for batch in batches():
            loss = model(batch).mean()
            loss.backward()
            idle_optimizer.step()

    record = observe(program)
    assert doubts(record) == []
    assert unused(record) == ["loss.backward()"]


def saliency(inspect):
    model, optimizer = layer()
    for batch in batches():
        optimizer.zero_grad()
        batch = batch.clone().requires_grad_()
        output = model(batch).tanh()
        score = output[:, 0].sum()
        score.backward()
        inspect(model, batch)
        output.square().mean().backward()
        optimizer.step()


def test_a_backward_whose_input_gradient_is_read_may_not_be_meant_to_train(observe):
    record = observe(lambda: saliency(lambda model, batch: batch.grad))
    reason = "the backward at <score.backward()> may be meant only for its input's gradient, yet it trains the weights"
    assert doubts(record) == [("other_reading", "restrict", reason)]


@pytest.mark.parametrize(
    "inspect",
    [lambda model, batch: None, lambda model, batch: model.weight.grad],
    ids=["nothing is read", "a weight's gradient is read"],
)
def test_two_losses_that_share_a_graph_both_train_it(observe, inspect):
    record = observe(lambda: saliency(inspect))
    assert record["faults"]
    assert doubts(record) == []
    assert unused(record) == []


def test_micro_batches_accumulate_into_one_step(observe):
    def program():
        model, optimizer = layer()
        for batch in batches():
            for part in batch.chunk(2):
                model(part).tanh().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    record = observe(program)
    assert (len(record["backwards"]), len(record["steps"])) == (2 * STEPS, STEPS)
    assert record["faults"] == []
    assert doubts(record) == []
    assert unused(record) == []


def subtract_in_place(weight):
    with torch.no_grad():
        weight -= 0.1 * weight.grad


def subtract_through_data(weight):
    weight.data.sub_(0.1 * weight.grad)


def assign_to_data(weight):
    weight.data = weight.data - 0.1 * weight.grad


def train_by_hand(update):
    weight = torch.ones(3, requires_grad=True)
    for batch in batches():
        loss = (batch @ weight).tanh().mean()
        loss.backward()
        update(weight)
        weight.grad = None


@pytest.mark.parametrize("update", [subtract_in_place, subtract_through_data, assign_to_data])
def test_an_update_by_hand_consumes_the_gradient(observe, update):
    record = observe(lambda: train_by_hand(update))
    assert record["faults"] == []
    assert doubts(record) == []
    assert unused(record) == []


def test_a_gradient_that_no_update_follows_is_unused(observe):
    record = observe(lambda: train_by_hand(lambda weight: None))
    assert doubts(record) == []
    assert unused(record) == ["loss.backward()"]
