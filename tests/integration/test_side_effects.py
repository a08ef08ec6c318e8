"""A run sees its own writes, the user's files stay as they were, and no process is left behind."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CRASHING, FIXED, contents, repair, write
from surface import cli
from waiting import processes_naming, wait_for

from safegrad.verification.running.environment import TRACKERS_OFF
from safegrad.verification.running.runs import Program, Setup

HEADER = """\
import glob, logging, os, pathlib, pickle, shutil, sqlite3, subprocess, sys, tarfile, tempfile, zipfile
import numpy as np
import torch

def text(name):
    return open(name).read()

outside = os.path.abspath("../elsewhere")
"""
FILES = {"project/log.txt": "old", "project/runs/1/best.pt": "weights", "elsewhere/notes.txt": "mine"}
REDIRECTED = {
    "overwrite": "open('log.txt', 'w').write('new'); assert text('log.txt') == 'new'",
    "append": "open('log.txt', 'a').write('er'); assert text('log.txt') == 'older'",
    "update": "f = open('log.txt', 'r+'); f.write('b'); f.close(); assert text('log.txt') == 'bld'",
    "absolute path": "open(outside + '/notes.txt', 'w').write('x'); assert text(outside + '/notes.txt') == 'x'",
    "through a link": "open('link/notes.txt', 'w').write('x'); assert text(outside + '/notes.txt') == 'x'",
    "pathlib": "p = pathlib.Path('a/b'); p.mkdir(parents=True); (p / 'c').write_text('x'); assert text('a/b/c') == 'x'",
    "descriptor": "os.write(os.open('log.txt', os.O_WRONLY | os.O_TRUNC), b'x'); assert text('log.txt') == 'x'",
    "torch.save": "torch.save(torch.ones(1), 'runs/1/best.pt'); assert torch.load('runs/1/best.pt') == 1",
    "TorchScript": "torch.jit.script(torch.nn.ReLU()).save('m.pt'); assert torch.jit.load('m.pt')(-torch.ones(1)) == 0",
    "numpy": "np.save('a', [1]); np.savez('b', x=[2]); assert np.load('a.npy') + np.load('b.npz')['x'] == 3",
    "memmap": "m = np.memmap('log.txt', mode='r+'); m[0] = 98; m.flush(); assert text('log.txt') == 'bld'",
    "logging": "logging.basicConfig(filename='log.txt'); logging.error('x'); assert 'ERROR' in text('log.txt')",
    "sqlite": "c = sqlite3.connect('db'); c.execute('create table t (x)'); c.commit(); assert os.path.getsize('db')",
    "archive": "shutil.make_archive('z', 'zip', 'runs'); shutil.unpack_archive('z.zip', 'u'); text('u/1/best.pt')",
    "remove": "os.remove('log.txt'); assert not os.path.exists('log.txt') and 'log.txt' not in os.listdir()",
    "rmtree": "shutil.rmtree('runs'); os.makedirs('runs/2'); assert os.listdir('runs') == ['2']",
    "rename": "os.replace('log.txt', 'runs/log'); assert text('runs/log') == 'old' and not glob.glob('*.txt')",
    "move a folder": "shutil.move('runs', 'kept'); assert glob.glob('*/1/*') == ['kept/1/best.pt']",
    "copy": "shutil.copytree('runs', 'copy'); shutil.copy2('log.txt', 'copy/1/best.pt'); text('copy/1/best.pt')",
    "chdir": "os.mkdir('out'); os.chdir('out'); open('x', 'w').close(); assert text('../log.txt') == 'old'",
    "temporary file": "os.replace(tempfile.mkstemp(dir='.')[1], 'log.txt'); assert not text('log.txt')",
    "symlink": "os.symlink('runs/1', 'latest'); assert text('latest/best.pt') == 'weights'",
    "chmod": "os.chmod('log.txt', 0o600); assert os.stat('log.txt').st_mode & 0o777 == 0o600",
    "numpy's text": "np.savetxt('log.txt', [2]); assert np.loadtxt('log.txt') == np.genfromtxt('log.txt') == 2",
    "numpy's raw bytes": "np.arange(2.).tofile('log.txt'); assert np.fromfile('log.txt').tolist() == [0, 1]",
    "atomic checkpoint": (
        "with tempfile.NamedTemporaryFile(dir='runs', delete=False) as f:\n    torch.save([2], f)\n"
        "os.replace(f.name, 'runs/1/best.pt'); assert torch.load('runs/1/best.pt') == [2]"
    ),
    "temporary folder": "with tempfile.TemporaryDirectory(dir='.') as d:\n    open(d + '/x', 'w').close()",
    "compression": (
        "import bz2, gzip, lzma\nfor kind in (bz2, gzip, lzma):\n"
        "    with kind.open('log.txt', 'wt') as f:\n        f.write('x')\n"
        "    assert kind.open('log.txt', 'rt').read() == 'x'"
    ),
    "tar": "shutil.make_archive('t', 'bztar', 'runs'); shutil.unpack_archive('t.tar.bz2', 'u'); text('u/1/best.pt')",
    "torch.export": (
        "torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), 'm.pt2')\n"
        "assert torch.export.load('m.pt2').module()(-torch.ones(1)) == 0"
    ),
    "torch.save by a wide name": "torch.save([2], 'gewicht-\u00e4.pt'); assert torch.load('gewicht-\u00e4.pt') == [2]",
    "mapped checkpoint": "torch.save(torch.ones(1), 'm.pt'); assert torch.load('m.pt', mmap=True) == 1",
    "sqlite with a WAL": (
        "c = sqlite3.connect('db'); c.executescript('pragma journal_mode=wal; create table t as select 2')\n"
        "assert sqlite3.connect('file:db?mode=ro', uri=True).execute('select * from t').fetchall() == [(2,)]"
    ),
    "a module": "open('made.py', 'w').write('x = 2'); import made; assert made.x == 2",
    "a package": "os.mkdir('made'); open('made/inner.py', 'w').write('x = 2'); from made.inner import x",
    "relative to a descriptor": "os.remove('log.txt', dir_fd=os.open('.', os.O_RDONLY)); assert not glob.glob('*.txt')",
    "FileIO": "import io; io.FileIO('log.txt', 'w').write(b'x'); assert text('log.txt') == 'x'",
    "Python child": "subprocess.run([sys.executable, '-c', 'open(\"log.txt\", \"w\")']); assert not text('log.txt')",
}
# The class that `open` itself uses has no gate before it.
UNREDIRECTED = "type(open(__file__, 'rb', buffering=0))('log.txt', 'w')"


def run(runner, tmp_path, code):
    write(tmp_path, {**FILES, "project/main.py": HEADER + code})
    (tmp_path / "project" / "link").symlink_to(tmp_path / "elsewhere")
    before, names = contents(tmp_path), set(tmp_path.rglob("*"))
    runs = [
        runner.run(Program(("python", "main.py"), tmp_path / "project"), {}, Setup(runner.horizon)) for _ in range(2)
    ]
    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == (before, names)
    assert runs[0].succeeded == runs[1].succeeded
    return runs[1]


@pytest.mark.parametrize("name", REDIRECTED)
def test_a_write_goes_to_scratch_space(name, runner, tmp_path):
    result = run(runner, tmp_path, REDIRECTED[name])
    assert result.succeeded, result.output


def test_a_write_that_cannot_be_redirected_is_refused(runner, tmp_path):
    result = run(runner, tmp_path, UNREDIRECTED)
    assert "cannot send this write to scratch space" in result.problem


def test_a_refused_write_is_named_though_the_program_gets_over_it(runner, tmp_path):
    write(tmp_path, {"main.py": f"try:\n    {UNREDIRECTED}\nexcept OSError:\n    pass\n{FIXED}"})
    done = cli("fix", ".", cwd=tmp_path, runner=runner)
    assert f"safegrad refused a write to {tmp_path / 'log.txt'}" in done.stdout


def test_a_database_is_read_with_the_commits_in_its_wal(runner, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        database.executescript("pragma journal_mode=wal; create table t as select 2")
        code = "c = sqlite3.connect('../db'); c.execute('insert into t values (3)'); c.commit(); c.close()\n"
        result = run(runner, tmp_path, code + "print(*sqlite3.connect('../db').execute('select * from t'))")
    assert result.output == "(2,) (3,)\n"


def test_trackers_are_switched_off(runner, tmp_path):
    result = run(runner, tmp_path, f"print([os.environ[name] for name in {list(TRACKERS_OFF)}])")
    assert result.output.strip() == str(list(TRACKERS_OFF.values()))


def test_a_program_that_resumes_from_its_checkpoint_starts_afresh_in_every_run(runner, tmp_path):
    def resuming(text):
        load = "import os\nif os.path.exists('last.pt'):\n    net.load_state_dict(torch.load('last.pt'))\n"
        return text.replace("opt = sgd(net)\n", f"opt = sgd(net)\n{load}") + "torch.save(net.state_dict(), 'last.pt')\n"

    result, patched = repair(runner, tmp_path, resuming(CRASHING))
    assert (result.status, patched) == ("verified", resuming(FIXED))
    assert list(contents(tmp_path)) == ["main.py"]


def test_an_unseeded_program_is_seeded(runner, tmp_path):
    draws = "random.random() * np.random.rand() * np.random.default_rng().random()"
    text = CRASHING.replace("torch.manual_seed(0)", "import random").replace("net(x)", f"net(x).mul({draws})")
    assert repair(runner, tmp_path, text)[0].status == "verified"


@pytest.mark.parametrize("ending", ["timeout", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(ending, tmp_path):
    marker = f"600.{os.getpid()}{abs(hash(str(tmp_path)))}"
    children = f"for apart in (False, True):\n    subprocess.Popen(['sleep', '{marker}'], start_new_session=apart)\n"
    write(tmp_path, {"main.py": f"import subprocess, time\n{children}time.sleep(600)\n{FIXED}"})
    command = [sys.executable, "-m", "safegrad", "fix", ".", "--timeout", "5" if ending == "timeout" else "600"]
    environment = {**os.environ, "TMPDIR": str(write(tmp_path, {"tmp/.keep": ""}) / "tmp")}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(processes_naming(marker)) == 2)
        if ending != "timeout":
            process.send_signal(ending)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode
    wait_for(lambda: not processes_naming(marker))
    wait_for(lambda: not list(Path(environment["TMPDIR"]).glob("safegrad-*")))
