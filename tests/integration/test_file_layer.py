"""A program sees the same files with the isolation as without it."""

import subprocess

import pytest
from harness import ROOT, contents, write

from safegrad.verification.running import logs
from safegrad.verification.running.runs import Program, Setup

PROGRAM = str(ROOT / "tests" / "programs" / "file_operations.py")
FILES = {"a/a/a": "deep", "a/b": "inner", "b": "outer", "c/c": "other"}


@pytest.mark.parametrize("seed", range(20))
def test_a_random_sequence_of_file_operations(seed, runner, tmp_path, monkeypatch):
    folder = write(tmp_path / "project", FILES)
    (folder / "link").symlink_to("a")
    before = contents(folder), set(folder.rglob("*"))
    tail = logs.tail
    monkeypatch.setattr(logs, "tail", lambda log, size=0: tail(log, logs.LOGGED_BYTES))

    isolated = runner.run(Program(("python", PROGRAM, str(seed)), folder), {}, Setup(runner.horizon))
    assert (contents(folder), set(folder.rglob("*"))) == before
    plain = subprocess.run([runner.python, PROGRAM, str(seed)], cwd=folder, capture_output=True, text=True, check=True)
    assert isolated.output.splitlines() == plain.stdout.splitlines()
    assert contents(folder) != before[0]
