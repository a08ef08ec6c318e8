"""Training is observed wherever the program does it, and the report says where it could not be."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from harness import CRASHING, FIXED, PRELUDE, judge_of, repair, write
from waiting import processes_naming, wait_for

from safegrad.verification.running.runs import Horizon, Program, Setup


def defining_train(text, steps=4):
    body = text.removeprefix(PRELUDE).replace("randn(4,", f"randn({steps},")
    imports = "import _thread, ctypes, multiprocessing as mp, os, subprocess, sys, threading\n"
    return f"{PRELUDE}{imports}def train(*_):\n{textwrap.indent(body, '    ')}"


def program(text, start, steps=4):
    return f"{defining_train(text, steps)}{WORKERS}if __name__ == '__main__':\n{textwrap.indent(start, '    ')}\n"


WORKERS = """\
class Worker(mp.Process):
    def run(self):
        train()
class Thread(threading.Thread):
    def run(self):
        train()
def report(queue):
    train()
    queue.put(None)
"""
STARTS = {
    "Thread subclass": "Thread().start()",
    "bare thread": (
        "done = threading.Event()\ndef work():\n    try:\n        train()\n    finally:\n        done.set()\n"
        "_thread.start_new_thread(work, ())\ndone.wait()"
    ),
    "Process subclass": "Worker().start()",
    "two workers": "Worker().start()\nWorker().start()",
    "forkserver": "mp.set_start_method('forkserver')\nWorker().start()",
    "spawn": "mp.set_start_method('spawn')\nWorker().start()",
    "pool": "with mp.Pool(1) as pool:\n    pool.map(train, [1])",
    "a parent that waits for a result": (
        "queue = mp.Queue()\nmp.Process(target=report, args=(queue,)).start()\nqueue.get()"
    ),
    "os.fork": "if not os.fork():\n    train()\n    os._exit(0)\nos.wait()",
    "os._exit": "train()\nos._exit(0)",
    "an environment of its own": (
        "if sys.argv[1:]:\n    train()\nelse:\n    subprocess.run([sys.executable, __file__, 'child'], env={})"
    ),
}
# As nn.DataParallel does it.
REPLICAS = """\
from concurrent.futures import ThreadPoolExecutor
net = mlp(3, 3)
opt = sgd(net)
def forward(x):
    h = net(x).tanh()
    h.data.mul_(0.5)
    return h
for x in torch.randn(4, 2, 5, 3):
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(forward, x))
    opt.zero_grad()
    torch.cat(outputs).square().mean().backward()
    opt.step()
"""
UNOBSERVED = {
    "isolated interpreter": (
        "train()\nif not sys.argv[1:]:\n    subprocess.run([sys.executable, '-I', __file__, 'child'])",
        "child` loads torch, and was started without the probe",
    ),
    "killed worker": (
        "train()\nif not os.fork():\n    train()\n    os.kill(os.getpid(), 9)\nos.wait()",
        "a process that trained was killed before it could report",
    ),
    "native thread": (
        "libc, thread = ctypes.CDLL(None), ctypes.c_ulong()\n"
        "def make():\n    global loss\n    loss = torch.ones(1, requires_grad=True).exp()\n"
        "function = ctypes.CFUNCTYPE(None)(make)\n"
        "libc.pthread_create(ctypes.byref(thread), None, function, None)\nlibc.pthread_join(thread, None)\n"
        "loss.backward()\ntrain()",
        "it trains on a thread that Python did not start",
    ),
}


@pytest.mark.parametrize("name", STARTS)
def test_a_fault_is_repaired_wherever_training_runs(name, runner, tmp_path):
    result, patched = repair(runner, tmp_path, program(CRASHING, STARTS[name]))
    assert (result.status, patched) == ("verified", program(FIXED, STARTS[name])), result


def test_a_silent_fault_in_replicas_on_threads_is_found(runner, tmp_path):
    result, _ = repair(runner, tmp_path, PRELUDE + REPLICAS)
    assert [finding.code for finding in result.findings] == ["SG102"]
    result, _ = repair(runner, tmp_path, PRELUDE + REPLICAS.replace("h.data.mul_(0.5)", "h = h * 0.5"))
    assert result.summary.startswith("no fault in 4 steps")


def test_models_that_train_side_by_side_on_threads_raise_no_alarm(runner, tmp_path):
    start = "sys.setswitchinterval(1e-5)\nfor _ in range(3):\n    Thread().start()"
    result, _ = repair(runner, tmp_path, program(FIXED, start, steps=15))
    assert (result.status, result.findings) == ("clean", ()), result


def test_a_run_ends_though_the_parent_waits_for_a_worker_that_was_stopped(runner, tmp_path):
    write(tmp_path, {"main.py": program(FIXED, STARTS["a parent that waits for a result"])})
    run = runner.run(Program(("python", "main.py"), tmp_path), {}, Setup(Horizon(2)))
    assert (run.succeeded, run.stopped, run.iterations) == (True, True, 2)


def test_forked_workers_draw_other_numbers_than_each_other_and_the_same_in_every_run(runner, tmp_path):
    text = "import os, random\nfor _ in range(2):\n    if not os.fork():\n        print(random.random())\n"
    write(tmp_path, {"main.py": text + "        os._exit(0)\n    os.wait()\n"})
    first, second = (runner.run(Program(("python", "main.py"), tmp_path), {}, Setup(Horizon())) for _ in range(2))
    assert first.output == second.output
    assert len(set(first.output.split())) == 2


@pytest.mark.parametrize("name", UNOBSERVED)
def test_what_could_not_be_observed_is_never_free_of_faults(name, runner, tmp_path):
    start, reason = UNOBSERVED[name]
    result, _ = repair(runner, tmp_path, program(FIXED, start))
    assert (result.status, reason in result.summary) == ("failed", True), result


@pytest.mark.parametrize("name", ["killed worker", "native thread"])
def test_nor_is_a_patch_for_it_verified(name, runner, tmp_path):
    start, reason = UNOBSERVED[name]
    verdict = judge_of(runner, tmp_path, program(CRASHING, start))(program(FIXED, start))
    assert (verdict.status, reason in verdict.reason) == ("unverified", True), verdict


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("generations", [1, 2], ids=["slot", "server"])
def test_the_runs_end_when_the_fork_server_dies(generations, tmp_path):
    marker = f"600.{os.getpid()}{generations}"
    text = (
        f"import subprocess, time\nsubprocess.Popen(['sleep', '{marker}'], start_new_session=True)\ntime.sleep(600)\n"
    )
    write(tmp_path, {"main.py": text + FIXED})
    command = [sys.executable, "-m", "safegrad", "fix", "."]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: processes_naming(marker))
        [pid] = processes_naming(marker)
        # The parent of `sleep` is the run.
        for _ in range(generations + 1):
            pid = int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(pid)]))
        os.kill(pid, signal.SIGKILL)
        assert "fork server was killed" in process.communicate()[1]
    assert process.returncode == 2
    wait_for(lambda: not processes_naming(marker))
