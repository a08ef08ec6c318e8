"""What counts as a difference in what two runs print and save."""

import argparse
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from safegrad.probe.protocol import blank_record
from safegrad.verification.comparing.output import Manner, Variation, first_difference
from safegrad.verification.running import saved_files
from safegrad.verification.running.runs import Run


def record(*texts, call="print(...)", **fields):
    """A process that prints one line in each iteration."""
    printed = [{"text": text, "call": call, "iteration": count} for count, text in enumerate(texts, 1)]
    return {**blank_record(), "backwards": [{}], "printed": printed, "iterations": len(texts), **fields}


def printing(*texts, **fields):
    return Run({"main": record(*texts, **fields)})


def difference(expected, found, repeat=None, **manner):
    variation = Variation()
    if repeat:
        variation.learn(expected, repeat)
    return first_difference(expected, found, variation, Manner(**manner))


@pytest.fixture
def saving(tmp_path):
    """A run that has called the function in its folder, `/project`."""
    numbers = itertools.count()

    def run(save, **fields):
        scratch = tmp_path / str(next(numbers))
        folder = scratch / "files" / "project"
        folder.mkdir(parents=True)
        save(folder)
        return Run({"main": record(**fields)}, files=saved_files.read(scratch, Path("/project")))

    return run


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        ("loss 0.1234", "loss 0.1235"),
        ("loss 41.53130340576172", "loss 41.531302481889725"),
        ("tensor(2.5312, grad_fn=<AddBackward0>)", "tensor(2.5312)"),
        ("tensor(0.0012, device='cuda:0', grad_fn=<DivBackward0>)", "0.00123456"),
        ("[tensor(3., grad_fn=<SumBackward0>)]", "[3.0]"),
        ("tensor([1.5, 2.5],\n       requires_grad=True)", "tensor([1.5, 2.5])"),
        ("(1): ReLU(inplace=True)", "(1): ReLU()"),
        ("12:00:59,120 [train.py:31] took 0.1s", "12:01:00,007 [train.py:32] took 0.2s"),
        ("INFO | __main__:train:31 - done", "INFO | __main__:train:32 - done"),
    ],
)
def test_lines_that_say_the_same(expected, found):
    assert difference(printing(expected), printing(found)) is None


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        ("loss 0.1234", "loss 0.1237"),
        ("accuracy 0.5", "accuracy 0.6"),
        ("seen 100000", "seen 100001"),
        ("epoch=3,best=2", "epoch=3,best=3"),
        ("loss 0.5", "loss -0.5"),
        ("loss 0.5", "loss nan"),
        ("fit 1.25 penalty 2.5", "fit 2.5 penalty 1.25"),
        ("improved", "worse"),
        ("loss 0.5 seconds 3", "loss 0.7 seconds 3"),
    ],
)
def test_lines_that_differ(expected, found):
    assert difference(printing(expected), printing(found)) == f"it prints `{found}`, where `{expected}` was expected"


def test_a_line_that_asks_autograd_about_a_tensor_does_not_count():
    call = "print(hidden.requires_grad)"
    assert difference(printing("True", call=call), printing("False", call=call)) is None


def test_lines_keep_their_order_and_their_number():
    assert "`b`, where `a`" in difference(printing("a", "b"), printing("b", "a"))
    assert difference(printing("a", "b"), printing("a")) == "it prints nothing more, where `b` was expected"
    assert difference(printing("a"), printing("a", "b")) == "it prints `b`, where nothing more was expected"


def test_a_run_that_was_stopped_may_lack_only_its_last_lines():
    expected = printing("a", "b", "c", "d", stopped=True)
    assert difference(expected, printing("a", "b", "c", stopped=True, iterations=4)) is None
    assert "`b` was expected" in difference(expected, printing("a", stopped=True, iterations=4))


def test_each_rank_is_compared_with_itself():
    def ranks(*texts):
        return Run({f"rank {rank}": record(text) for rank, text in enumerate(texts)})

    assert difference(ranks("a", "b"), ranks("a", "c")) == "it prints in rank 1 `c`, where `b` was expected"


def test_a_field_that_varies_once_counts_nowhere_and_its_neighbours_still_do():
    expected = printing("loss 0.5 speed 10", "loss 0.4 speed 10")
    repeat = printing("loss 0.5 speed 11", "loss 0.4 speed 10")
    assert difference(expected, printing("loss 0.5 speed 10", "loss 0.4 speed 12"), repeat) is None
    assert "loss 0.3" in difference(expected, printing("loss 0.5 speed 10", "loss 0.3 speed 12"), repeat)


def test_rounding_that_has_grown_is_allowed_in_proportion():
    expected = printing("loss 0.50000")
    variation = Variation()
    variation.learn(expected, printing("loss 0.50010"), is_rounding=True)
    assert first_difference(expected, printing("loss 0.50100"), variation, Manner()) is None
    assert first_difference(expected, printing("loss 0.51000"), variation, Manner())


def test_a_model_with_more_weights_may_report_more_and_nothing_else():
    expected = printing("1.5 2.5")
    assert difference(expected, printing("1.5 7.5 2.5"), has_more_weights=True) is None
    assert difference(expected, printing("1.5 7.5 3.5"), has_more_weights=True)


def test_a_checkpoint_is_compared_by_its_contents(saving):
    weights = torch.arange(40.0).reshape(5, 8)

    def checkpoint(weight, loss, epoch=2, name="best.pt"):
        state = {"weight": weight, "loss": loss, "options": argparse.Namespace(epoch=epoch)}
        return saving(lambda folder: torch.save(state, folder / name))

    expected = checkpoint(weights[1:].T, torch.tensor(0.1, requires_grad=True) * 3)
    assert difference(expected, checkpoint(weights[1:].T.contiguous(), 0.3)) is None
    assert difference(expected, checkpoint(weights[1:].T, np.float64(0.3))) is None
    assert "`weight: 8x4 0.0 " in difference(expected, checkpoint(weights[:4].T, 0.3))
    assert "`options/epoch: 3`" in difference(expected, checkpoint(weights[1:].T, 0.3, epoch=3))
    assert "does not save" in difference(expected, checkpoint(weights[1:].T, 0.3, name="last.pt"))


@pytest.mark.parametrize(
    "save",
    [
        lambda folder, values: np.save(folder / "losses.npy", values),
        lambda folder, values: np.savez_compressed(folder / "losses.npz", losses=values),
        lambda folder, values: (folder / "losses.pkl").write_bytes(pickle.dumps(values.tolist())),
        lambda folder, values: (folder / "losses.pkl").write_bytes(pickle.dumps(values, protocol=5)),
        lambda folder, values: torch.save({"losses": values}, folder / "losses.pt"),
        lambda folder, values: (folder / "losses.csv").write_text(",".join(map(str, values))),
    ],
    ids=["npy", "npz", "pickled list", "pickled array", "checkpoint", "text"],
)
def test_saved_numbers_may_differ_by_rounding_alone(saving, save):
    losses = np.array([0.1, 0.2, 0.3])
    expected = saving(lambda folder: save(folder, losses.astype(np.float32)))
    assert difference(expected, saving(lambda folder: save(folder, losses))) is None
    assert "it writes to" in difference(expected, saving(lambda folder: save(folder, losses[::-1])))


def test_the_bytes_of_another_format_count_where_nothing_was_rounded_otherwise(saving):
    def plot(data):
        return saving(lambda folder: (folder / "plot.png").write_bytes(b"\x89PNG\0" + data))

    assert "saves other contents" in difference(plot(b"a"), plot(b"b"), repeat=plot(b"a"))
    assert difference(plot(b"a"), plot(b"b"), repeat=plot(b"c")) is None
    assert difference(plot(b"a"), plot(b"b"), is_exact=False) is None


def test_a_file_in_a_folder_whose_name_varies_still_counts(saving):
    def result(name, text):
        def save(folder):
            (folder / name).mkdir()
            (folder / name / "result.txt").write_text(text)
            (folder / name / "main.py").write_text(name)

        return saving(save)

    assert difference(result("run-a", "0.5"), result("run-b", "0.5"), repeat=result("run-c", "0.5")) is None
    assert "`0.7`" in difference(result("run-a", "0.5"), result("run-b", "0.7"), repeat=result("run-c", "0.5"))


def test_a_word_that_varies_in_a_file_does_not_count(saving):
    def summary(name, loss):
        return saving(lambda folder: (folder / "summary.txt").write_text(f"name {name}\nloss {loss}\n"))

    expected, repeat = summary("red-fox", 0.5), summary("blue-owl", 0.5)
    assert difference(expected, summary("grey-cat", 0.5), repeat) is None
    assert "`loss 0.7`" in difference(expected, summary("grey-cat", 0.7), repeat)


def test_of_a_long_text_only_the_start_counts(saving, monkeypatch):
    def table(row):
        return saving(lambda folder: (folder / "table.csv").write_text(row * 100))

    monkeypatch.setattr(saved_files, "MOST_BYTES", 100)
    assert difference(table("0.10000000149\n"), table("0.1\n")) is None
    assert difference(table("0.10000000149\n"), table("0.2\n"))


def test_a_text_that_a_stopped_run_leaves_may_end_anywhere(saving):
    def log(text):
        return saving(lambda folder: (folder / "log.txt").write_text(text), stopped=True)

    assert difference(log("0.25\n0.75\n0.1"), log("0.25\n0.7")) is None
    assert difference(log("0.25\n0.75\n0.1"), log("0.35\n0.7"))
