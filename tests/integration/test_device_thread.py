"""A sample of every family, with backward on autograd's own thread, as on a GPU."""

import os
import sys

import pytest
from harness import PRELUDE, ROOT, eager_repairs, look_alikes, printed, repair, write
from watching import in_a_fork

from safegrad.verification.running.runner import Runner
from safegrad.verification.running.runs import Horizon, Program, Setup

IMITATION = ROOT / "tests" / "programs" / "device_thread"
# `DEVICE_THREAD_STRIDE=1` runs them all.
STRIDE = int(os.environ.get("DEVICE_THREAD_STRIDE", 14))
CORRECT = [case for case in look_alikes() if "distributed" not in case.values[0].written]
WHICH_THREAD = """\
import threading
weight = torch.ones(1, requires_grad=True)
weight.register_hook(lambda _: print(threading.current_thread() is threading.main_thread()))
weight.sum().backward()
"""


@pytest.fixture(scope="module")
def pooled_runner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(IMITATION))
        runner = Runner({}, sys.executable, "cpu", Horizon(), timeout=300)
    with runner:
        yield runner


def watched(folder, text):
    write(folder, {"main.py": text, "setup.py": (IMITATION / "sitecustomize.py").read_text()})
    return in_a_fork(folder, {}, True)


def test_the_imitation_moves_the_backward(pooled_runner, tmp_path):
    assert watched(tmp_path, PRELUDE + WHICH_THREAD)[0] == "False\n"
    run = pooled_runner.run(Program(("python", "main.py"), tmp_path), {}, Setup(Horizon()))
    assert run.output.split()[-1] == "False"


@pytest.mark.parametrize("case", eager_repairs()[::STRIDE])
def test_a_fault_is_repaired(case, pooled_runner, tmp_path, capsys):
    result, patched = repair(pooled_runner, tmp_path, case.written)
    assert result.status in ("verified", "choice"), (result.summary, result.details)
    assert case.expected in {finding.code for finding in result.findings}
    assert printed(patched, capsys) == pytest.approx(printed(case.meant, capsys), rel=1e-5), patched


@pytest.mark.parametrize("case", CORRECT[::STRIDE])
def test_a_watch_says_the_same_of_a_correct_program(case, tmp_path):
    output, warnings, raised, _ = watched(tmp_path, case.written)
    usual_output, usual_warnings, _, _ = in_a_fork(tmp_path, {}, "")
    assert (output, warnings.count("SG"), raised) == (usual_output, usual_warnings.count("SG"), "")
