"""Data that a run only reads is not copied, and a run that writes to it after all sees its own writes."""

import contextlib
import os
import sqlite3

import pytest
from confining import run_main
from harness import contents, write

from safegrad.verification.running.runner import MOST_UPDATED
from safegrad.verification.running.runs import Program, Setup

# Above the size up to which a map is compared with its file.
SIZE = 5_000_000
# A copy would pass the limit, and fail.
HEADER = "import mmap, os, resource, shutil, sqlite3, zipfile\nimport numpy as np\n"
LIMIT = "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
READING = {
    "read-only database": "sqlite3.connect('file:data/db?mode=ro', uri=True).execute('select n from t').fetchone()[0]",
    "database": "sqlite3.connect('data/db').execute('select n from t').fetchone()[0]",
    "database that is set up again": (
        "sqlite3.connect('data/wal').executescript('pragma journal_mode=wal; create table if not exists t (n, b); "
        "create temp table u as select n from t').execute('select n from u').fetchone()[0]"
    ),
    "memmap": "np.memmap('data/bytes')[-1]",
    "mmap": "(lambda f: mmap.mmap(f.fileno(), 0)[0])(open('data/bytes', 'r+b'))",
    "file": "ord(open('data/bytes', 'r+', encoding='ascii').read(1))",
    "renamed folder": "os.rename('data', 'moved') or np.memmap('moved/bytes')[0]",
}
WRITING = {
    "database": (
        "c = sqlite3.connect('data/db')\ntry:\n    c.execute('update t set n = 8'); c.commit()\nexcept: pass\n"
        "print(*sqlite3.connect('data/db').execute('select n from t').fetchone())"
    ),
    "vacuum": "sqlite3.connect('data/db').execute('vacuum'); print(8)",
    "memmap": "m = np.memmap('data/bytes'); m[0] = 8; print(open('data/bytes', 'rb').read(1)[0])",
    "memmap that is dropped": "np.memmap('data/bytes', shape=9)[0] = 8; print(np.memmap('data/bytes')[0])",
    "memmap in a fork": (
        "m = np.memmap('data/bytes')\nif os.fork() == 0:\n    m[0] = 8; os._exit(0)\nos.wait(); print(m[0])"
    ),
    "file under a map": "m = np.memmap('data/bytes'); open('data/bytes', 'r+b', 0).write(bytes([8])); print(m[0])",
    "descriptor": "f = open('data/bytes', 'r+b'); np.uint8([8]).tofile(f); print(np.memmap('data/bytes')[0])",
    "renamed file": "os.rename('data/bytes', 'b'); open('b', 'ab').write(bytes([8])); print(np.memmap('b')[-1])",
}


@pytest.fixture
def project(tmp_path):
    write(tmp_path, {"data/bytes": bytes([7]) * SIZE})
    for name, mode in (("db", "delete"), ("wal", "wal")):
        with contextlib.closing(sqlite3.connect(tmp_path / "data" / name)) as database:
            database.executescript(f"pragma journal_mode={mode}; create table t as select 7 n, zeroblob(200000) b")
    return tmp_path


@pytest.mark.parametrize("name", READING)
def test_data_that_is_only_read_is_not_copied(name, runner, project):
    before, runs = contents(project / "data"), runner.count
    result = run_main(runner, project, f"{HEADER}{LIMIT}print({READING[name]})")
    assert (result.output, result.refusals.writes, runner.count - runs) == ("7\n", (), 1)
    assert contents(project / "data") == before


def test_a_database_that_another_program_has_open_is_not_copied(runner, project):
    with contextlib.closing(sqlite3.connect(project / "data" / "wal")) as database:
        database.executescript("update t set n = 9")
        code = "print(*sqlite3.connect('data/wal').execute('select n from t').fetchone())"
        assert run_main(runner, project, HEADER + LIMIT + code).output == "9\n"


@pytest.mark.parametrize("name", WRITING)
def test_a_write_to_it_is_seen_by_the_run_alone(name, runner, project):
    before = contents(project / "data")
    assert run_main(runner, project, HEADER + WRITING[name]).output == "8\n"
    assert contents(project / "data") == before


def test_many_updated_files_cost_few_runs(runner, tmp_path):
    write(tmp_path, {f"shards/{number}": "old" for number in range(20)})
    runs = runner.count
    code = "for name in os.listdir('shards'):\n    open('shards/' + name, 'r+b', 0).write(b'n')"
    assert run_main(runner, tmp_path, HEADER + code).succeeded
    assert runner.count - runs == MOST_UPDATED + 2


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_a_segment_that_another_program_has_filled_is_read_and_kept(runner, tmp_path):
    from multiprocessing.shared_memory import SharedMemory

    segment = SharedMemory(create=True, size=2)
    segment.buf[0] = 7
    code = f"from multiprocessing.shared_memory import SharedMemory\ns = SharedMemory({segment.name!r})\n"
    try:
        result = run_main(runner, tmp_path, code + "s.buf[1] = 8; print(*s.buf); s.unlink()")
        assert (result.output, list(segment.buf)) == ("7 8\n", [7, 0])
    finally:
        segment.close()
        segment.unlink()


def test_the_data_of_another_version_is_read_where_it_is(runner, tmp_path):
    code = "print(open('data').read(), os.path.samefile('data', '../new'), os.path.islink('data'))"
    write(tmp_path, {"old/data": "old", "new": "new", "old/main.py": HEADER + code})
    program = Program(("python", "main.py"), tmp_path / "old", layered=((tmp_path / "old" / "data", tmp_path / "new"),))
    assert runner.run(program, {}, Setup(runner.horizon)).output == "new True False\n"
