"""Each kind of fault in several spellings. A patched program must print what the program that was meant prints."""

import pytest
from harness import PRELUDE, cases, look_alikes, printed, questions, repair, repairs, sample_of

REPAIRED = repairs()
# `fix` has itself looked for faults in the patched program, so `make test` repeats that only for a sample.
RECHECKED = {case.id for case in sample_of(40, REPAIRED)}


@pytest.mark.parametrize("case", REPAIRED)
def test_the_patch_trains_as_was_meant(case, runner, tmp_path, capsys):
    result, patched = repair(runner, tmp_path, case.written)
    assert result.status in ("verified", "choice"), (result.summary, result.details)
    assert case.expected in {finding.code for finding in result.findings}
    assert printed(patched, capsys) == pytest.approx(printed(case.meant, capsys), rel=1e-5), patched
    assert patched.count("fullgraph=True") == case.written.count("fullgraph=True")
    if case.name in RECHECKED:
        assert repair(runner, tmp_path, patched)[0].status == "clean"


@pytest.mark.outcomes
@pytest.mark.parametrize("case", [case for case in REPAIRED if case.id not in RECHECKED])
def test_a_second_fix_finds_nothing(case, runner, tmp_path):
    _, patched = repair(runner, tmp_path, case.written)
    assert repair(runner, tmp_path, patched)[0].status == "clean"


def patched_case(name, runner, folder):
    [case] = (case.values[0] for case in REPAIRED if case.id == name)
    return repair(runner, folder, case.written)[1]


def test_state_behind_the_stale_value_keeps_no_graph(runner, tmp_path):
    variables = {}
    exec(patched_case("a codebook behind a moving average", runner, tmp_path), variables)
    assert [name for name, buffer in variables["vq"].named_buffers() if buffer.requires_grad] == []


@pytest.mark.parametrize("case", cases("idioms.txt"))
def test_of_the_patches_that_train_alike_the_idiomatic_one_is_written(case, runner, tmp_path):
    chosen = None if case.expected == "unasked" else case.expected
    assert repair(runner, tmp_path, case.written, chosen=chosen)[1] == case.meant


def test_a_needless_edit_beside_a_needed_one_is_taken_back(runner, tmp_path):
    assert "row[:2] *= scale" in patched_case("rows that a loop scales", runner, tmp_path)


@pytest.mark.parametrize("case", cases("declined.txt"))
def test_doubt_is_explained_and_nothing_is_patched(case, runner, tmp_path):
    result, patched = repair(runner, tmp_path, case.written)
    assert patched == case.written
    assert result.findings
    assert not result.is_settled
    assert case.expected in "\n".join([result.summary, *result.details])


@pytest.mark.parametrize("case", cases("named.txt"))
def test_a_fault_without_a_patch_is_named_at_its_line(case, runner, tmp_path):
    result, patched = repair(runner, tmp_path, case.written)
    line = case.written[: case.written.index("# here")].count("\n") + 1
    assert (patched, result.is_settled) == (case.written, False)
    assert [(finding.code, finding.span.line) for finding in result.findings] == [(case.expected, line)]


@pytest.mark.parametrize("case", questions())
def test_a_reading_is_offered_and_then_taken(case, runner, tmp_path, capsys):
    offer, patched = repair(runner, tmp_path, case.written)
    assert (patched, offer.verdict.obligation) == (case.written, "no rival")
    assert f"   --prefer {case.expected} writes this patch" in offer.details, offer.details
    result, patched = repair(runner, tmp_path, case.written, chosen=case.expected)
    assert (result.status, result.verdict.reference) == ("choice", case.expected)
    assert printed(patched, capsys) == pytest.approx(printed(case.meant, capsys), rel=1e-5), patched
    assert {f"   + {line}" for line in set(patched.splitlines()) - set(case.written.splitlines())} <= set(offer.details)


OWN_INPUTS = """\
class Batch(dict):
    __getattr__ = dict.get

def project(batch):
    {store}
    return batch.x

net = mlp(3, 3)
opt = sgd(net)
batch = Batch(x=torch.randn(5, 3))
for target in torch.randn(5, 5, 3):
    opt.zero_grad()
    (project(batch) - target).square().mean().backward()
    opt.step()
"""


@pytest.mark.parametrize("store", ["batch.x = net(batch.x).tanh()", "batch.update(x=net(batch.x).tanh())"])
def test_results_in_the_callers_container_are_not_taken_for_state(store, runner, tmp_path):
    result, _ = repair(runner, tmp_path, PRELUDE + OWN_INPUTS.format(store=store))
    assert not result.after and "writes into the caller's `batch`" in "\n".join(result.details)


@pytest.mark.parametrize("case", look_alikes())
def test_a_look_alike_raises_no_alarm(case, runner, tmp_path):
    result, _ = repair(runner, tmp_path, case.written)
    assert (result.status, result.summary[:8]) == ("clean", case.expected), (result.summary, result.findings)


@pytest.mark.parametrize("case", cases("clean.txt"))
def test_a_correct_program_is_left_alone(case, runner, tmp_path):
    result, _ = repair(runner, tmp_path, case.written)
    assert result.status == "clean"
    assert [detail[:21] for detail in result.details] == ["the run was cut short"] * ("never ends" in case.name)
    assert case.expected in result.summary
