"""Runs that go beside each other, and ranks that are forked."""

import sys

import pytest
from harness import write

from safegrad.source.discovery import load
from safegrad.verification.running import room
from safegrad.verification.running.runner import Order, Runner
from safegrad.verification.running.runs import Allowances, Horizon, Program, Setup

GIB = 2**30
# Meets another run at a socket in the abstract namespace, which is named after the test's folder.
MEETING = """\
import os, socket, sys, time
name = "\\0" + os.getcwd()[-80:]
with socket.socket(socket.AF_UNIX) as end:
    if sys.argv[1] == "waits":
        end.bind(name)
        end.listen()
        end.accept()
    else:
        while end.connect_ex(name):
            time.sleep(0.05)
print("met")
"""
SPAWNING = """\
import os, sys
# Only a fork of the server has that module.
IS_FORK = "safegrad_probe.probe.hosts.server" in sys.modules
import torch.multiprocessing

def rank(number, queue):
    queue.put((IS_FORK, os.getppid(), os.environ["GREETING"]))
    sys.exit(3)

if __name__ == "__main__":
    os.environ["GREETING"] = "hello"
    os.environ.update(dict.fromkeys(sys.argv[1:], "1"))
    context = torch.multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    child = context.Process(target=rank, args=(0, queue))
    child.start()
    is_fork, parent, greeting = queue.get()
    child.join()
    print(is_fork, parent == os.getpid(), greeting, child.exitcode)
"""


def order(folder, text, *arguments):
    sources, _ = load([write(folder, {"main.py": text})])
    return Order(Program(("python", "main.py", *arguments), folder), sources, Setup(Horizon()))


@pytest.fixture
def room_for_two(runner, monkeypatch):
    # To one run, the other is a stranger that it may not connect to.
    monkeypatch.setattr(runner, "allowances", Allowances(network=True))
    monkeypatch.setattr(room, "runs_side_by_side", lambda *_: 2)


def test_an_anticipated_run_goes_beside_the_one_that_is_asked_for(runner, tmp_path, room_for_two):
    waiting, calling = order(tmp_path, MEETING, "waits"), order(tmp_path, MEETING, "calls")
    before = runner.count
    with runner.anticipating([calling]):
        outputs = [runner.run(*each).output for each in (waiting, calling)]
    assert (outputs, runner.count - before) == (["met\n", "met\n"], 2)


def test_an_anticipated_run_that_nobody_asks_for_is_ended(runner, tmp_path, room_for_two):
    text = "import sys, time\ntime.sleep(float(sys.argv[1]))\n"
    with runner.anticipating([order(tmp_path, text, "10000")]):
        assert runner.run(*order(tmp_path, text, "0")).succeeded
        assert runner.slots
    assert not runner.slots


def test_a_run_that_fails_beside_another_is_repeated_alone(runner, tmp_path, room_for_two):
    text = "import sys, time\ntime.sleep(float(sys.argv[1]))\nraise OSError('Address already in use')\n"
    before = runner.count
    with runner.anticipating([order(tmp_path, text, "10000")]):
        runner.run(*order(tmp_path, text, "0"))
        assert (runner.count - before, runner.slots) == (3, {})


@pytest.mark.parametrize(
    ("footprint", "cores", "memory", "expected"),
    [
        (room.Footprint(10, 10, GIB, False), 2, 16 * GIB, 2),
        (room.Footprint(10, 10, GIB, False), 64, 64 * GIB, 4),
        (room.Footprint(10, 19, GIB, False), 2, 16 * GIB, 1),
        (room.Footprint(10, 10, GIB, False), 2, 3 * GIB, 1),
        (room.Footprint(10, 10, GIB, True), 2, 16 * GIB, 1),
        (room.Footprint(0.1, 0.1, GIB, False), 2, 16 * GIB, 1),
    ],
    ids=["room", "a large machine", "its own threads", "memory", "ranks or a GPU", "short"],
)
def test_runs_go_side_by_side_only_where_there_is_room(footprint, cores, memory, expected):
    assert room.runs_side_by_side([footprint], cores, memory) == expected


def test_a_spawned_process_is_forked_and_is_the_programs_child(runner, tmp_path):
    assert runner.run(*order(tmp_path, SPAWNING)).output == "True True hello 3\n"


def test_the_options_of_the_interpreter_do_not_keep_a_process_from_being_forked(runner, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    with Runner({}, runner.python, "cpu", Horizon(), timeout=300) as with_options:
        assert with_options.run(*order(tmp_path, SPAWNING)).output == "True True hello 3\n"


def test_a_process_starts_afresh_if_it_is_given_a_variable_that_torch_reads_at_import(runner, tmp_path):
    assert runner.run(*order(tmp_path, SPAWNING, "TORCH_SHOW_CPP_STACKTRACES")).output.endswith("False True hello 3\n")


IMPORTING = "import os\n{}\nimport pandas\nprint(pandas.IMPORTER == os.getpid())\n"
LIBRARY = "import os\nimport numpy\nIMPORTER = os.getpid()\n"


@pytest.mark.parametrize(
    ("library", "preparation", "is_spared"),
    [
        (LIBRARY, "", True),
        (LIBRARY, "os.environ['PANDAS_COPY_ON_WRITE'] = '1'", False),
        (LIBRARY + "numpy.float\n", "import numpy\nnumpy.float = float", False),
    ],
    ids=["as usual", "with a setting", "with a shim"],
)
def test_a_second_run_is_spared_the_import_of_a_large_library(library, preparation, is_spared, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write(tmp_path / "installed", {"pandas/__init__.py": library})))
    program = Program(("python", "main.py"), write(tmp_path / "project", {"main.py": IMPORTING.format(preparation)}))
    with Runner({}, sys.executable, "cpu", Horizon(), timeout=300) as runner:
        imported_itself = [runner.run(program, {}, Setup(Horizon())).output.split()[-1] for _ in range(2)]
    assert imported_itself == ["True", str(not is_spared)]
