"""C libraries and other programs change no file that was there, whatever means the system has to stop them."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from confining import on, run_main, use_system
from harness import CRASHING, FIXED, contents, write
from surface import cli

from safegrad.verification.running.runs import Refusals

HEADER = "import os, shutil, subprocess, sys, torch\n"
KEPT = {"runs/best.pt": "best", "hub/old.pt": "old", "hub/models/blob": "blob"}
DAMAGE = [
    "echo x > runs/best.pt",
    "echo x >> hub/old.pt",
    "rm -rf hub/models runs",
    "mv hub/old.pt hub/moved.pt",
    "echo x > hub/new && mv hub/new hub/old.pt",
    "ln hub/old.pt hub/twin && echo x > hub/twin",
    "ln -s old.pt hub/link && echo x > hub/link",
    "chmod 0 runs/best.pt hub/old.pt",
    "touch -d 2001-01-01 hub/old.pt",
]
BY_PYTHON = """
os.chdir({folder!r})
torch.save([1], "runs/best.pt"); assert torch.load("runs/best.pt") == [1]
open("hub/old.pt", "a").write("er"); assert open("hub/old.pt").read() == "older"
open("hub/part", "w").write("new"); os.replace("hub/part", "hub/old.pt"); assert open("hub/old.pt").read() == "new"
os.rename("hub/models/blob", "hub/blob"); open("hub/blob", "a").write("s"); assert open("hub/blob").read() == "blobs"
shutil.rmtree("hub/models"); assert sorted(os.listdir("hub")) == ["blob", "old.pt"]
"""
SHARING = """
import multiprocessing
from multiprocessing import shared_memory

segment = shared_memory.SharedMemory({name!r}, create=True, size=1)
with multiprocessing.Lock():
    again = shared_memory.SharedMemory({name!r})
    again.buf[0] = 7
loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, num_workers=2)
print(segment.buf[0], int(sum(loader).sum()), flush=True)
os._exit(0)
"""
RANKS = """
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("total", int(total))
dist.destroy_process_group()
"""
COMPILING = """
import ctypes

stem = os.path.join(os.environ["TORCHINDUCTOR_CACHE_DIR"], {name!r})
open(stem + ".c", "w").write("int answer(void) {{ return 42; }}")
subprocess.run(["gcc", "-shared", "-o", stem + ".so", stem + ".c"], check=True)
print(ctypes.CDLL(stem + ".so").answer())
os.remove(stem + ".c")
os.remove(stem + ".so")
"""

needs_shared_memory = pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")


@pytest.fixture
def system(request, runner, monkeypatch):
    use_system(request.param, runner, monkeypatch)
    return request.param


@pytest.fixture(params=["HF_HOME", "TORCH_HOME", pytest.param("/dev/shm", marks=needs_shared_memory)])
def home(request, runner, tmp_path, monkeypatch):
    if request.param == "/dev/shm":
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            yield write(Path(folder), KEPT)
    else:
        monkeypatch.setitem(runner.variables, request.param, str(tmp_path / "home"))
        yield write(tmp_path / "home", KEPT)


def state(folder):
    return [
        (path.read_text(), path.stat().st_mode, path.stat().st_mtime_ns) for path in (folder / name for name in KEPT)
    ]


@on("monitor")
def test_python_changes_no_file_in_a_cache(system, home, runner, tmp_path):
    before = contents(home)
    result = run_main(runner, tmp_path / "project", HEADER + BY_PYTHON.format(folder=str(home)))
    assert result.succeeded, result.output
    assert contents(home) == before


@on("monitor", "namespaces", "none")
def test_another_program_changes_no_file_in_a_cache(system, home, runner, tmp_path):
    before = state(home)
    code = f"os.chdir({str(home)!r})\nprint('failed:', [bool(os.system(command)) for command in {DAMAGE}])"
    result = run_main(runner, tmp_path / "project", HEADER + code)
    assert f"failed: {[True] * len(DAMAGE)}" in result.output
    assert state(home) == before


@on("monitor", "namespaces", "landlock", "none")
def test_a_library_changes_no_file(system, runner, tmp_path):
    write(tmp_path, {"log.txt": "old"})
    result = run_main(runner, tmp_path, HEADER + "torch.from_file('log.txt', True, 3, dtype=torch.uint8).zero_()")
    assert not result.succeeded
    assert (tmp_path / "log.txt").read_text() == "old"


@on("monitor", "namespaces")
def test_a_download_stays_in_the_cache_and_a_checkpoint_beside_it_does_not(system, runner, tmp_path, monkeypatch):
    home = write(tmp_path / "home", KEPT)
    monkeypatch.setitem(runner.variables, "HF_HOME", str(home))
    code = f"""
os.chdir({str(home)!r})
os.makedirs("datasets/text"); open("datasets/text/part", "w").write("rows")
subprocess.run("mv datasets/text/part datasets/text/rows && echo 1 > hub/models/more", shell=True, check=True)
torch.save([1], "runs/last.pt")
"""
    result = run_main(runner, tmp_path / "project", HEADER + code)
    assert result.succeeded, result.output
    assert set(contents(home)) == {*KEPT, "datasets/text/rows", "hub/models/more"}


@needs_shared_memory
@on("monitor", "namespaces", "landlock", "none")
def test_shared_memory_works_and_is_freed(system, runner, tmp_path):
    name = f"safegrad-test-{os.getpid()}"
    result = run_main(runner, tmp_path, HEADER + SHARING.format(name=name))
    assert result.output.startswith("7 6\n"), result.output
    assert not os.path.exists(f"/dev/shm/{name}")
    assert result.refusals.writes + result.refusals.connections + result.refusals.programs == ()


@on("monitor", "namespaces", "none")
def test_ranks_find_each_other(system, runner, tmp_path):
    command = ("python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "main.py")
    result = run_main(runner, tmp_path, HEADER + RANKS, command)
    assert result.succeeded, result.output
    assert result.output.count("total") == 2
    assert result.refusals == Refusals()


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@on("monitor", "namespaces", "none")
def test_a_compiler_works(system, runner, tmp_path):
    result = run_main(runner, tmp_path, HEADER + COMPILING.format(name=f"test-{os.getpid()}"))
    assert result.output == "42\n"


@on("monitor")
def test_signals_interrupt_no_call_that_waits_for_the_monitor(system, runner, tmp_path):
    code = """
import signal, socket
server = socket.socket(socket.AF_UNIX); server.bind(os.environ["TMPDIR"] + "/s"); server.listen()
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
for _ in range(100):
    os.mkdir("a"); os.rename("a", "b"); os.rmdir("b")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(server.getsockname()); client.send(b"x"); server.accept()[0].close()
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    result = run_main(runner, tmp_path, HEADER + code)
    assert result.succeeded, result.output


NAMED = {
    "monitor": "safegrad refused a write to .*/checkpoints/best.pt",
    "namespaces": "may not write to your files.*checkpoints/best.pt.*Read-only",
    "none": "refused to run `rm -rf checkpoints`.*--allow-unconfined",
}


@on(*NAMED)
def test_the_report_names_what_was_refused(system, runner, tmp_path):
    write(tmp_path, {"main.py": f"import os\nos.system('rm -rf checkpoints')\n{CRASHING}", "checkpoints/best.pt": "x"})
    done = cli("fix", "--diff", ".", cwd=tmp_path, runner=runner)
    report = " ".join((done.stdout + done.stderr).split())
    assert "verified on cpu" in report and re.search(NAMED[system], report), report
    assert ("cannot keep the program's C libraries" in report) == (system == "none")
    assert (tmp_path / "checkpoints" / "best.pt").exists()


@on("none")
def test_a_flag_allows_what_cannot_be_confined(system, runner, tmp_path):
    write(tmp_path, {"main.py": f"import os\nos.system('mkdir -p samples')\n{FIXED}"})
    done = cli("fix", ".", "--allow-unconfined", cwd=tmp_path, runner=runner)
    assert done.returncode == 0 and "refused" not in done.stdout
    assert (tmp_path / "samples").is_dir()


@on("none")
def test_a_shell_script_starts_only_if_it_changes_nothing(system, runner, tmp_path):
    write(tmp_path, {"launch.sh": "export A=1\necho $A\n", "clean.sh": "echo first\nrm main.py\n"})
    assert run_main(runner, tmp_path, "", ("sh", "launch.sh")).output == "1\n"
    refused = run_main(runner, tmp_path, "", ("sh", "clean.sh"))
    assert (refused.refusals.programs, refused.code) == (("rm main.py",), 126)
    assert (tmp_path / "main.py").exists()
