"""`check` ends, however little memory it has."""

import pytest
from harness import python, write
from surface import FAULTY

TABLE = "T = [" + "1," * 2_400_000 + "]\n"
# Checks the current folder with two workers, after the lines that a test puts in.
CHECK = """\
import os, resource, signal, sys
from safegrad.cli.app import main
from safegrad.repair import check
from safegrad.source import parsing

def leave(spare):
    def syntax_errors(files):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))
        return parsing.syntax_errors(files)

    check.syntax_errors = syntax_errors

signal.alarm(300)
parsing.CHARACTERS_PER_WORKER = 1
parsing._usable_cores = lambda: 2
sys.argv[1:] = ["check", "."]
{}
main()
"""
DIE_ON_B = """\
parse = parsing._syntax_error
parsing._syntax_error = lambda file: os._exit(9) if file.path.name == "b.py" else parse(file)
"""


def test_a_literal_that_cannot_fit_is_refused_and_other_files_are_checked(tmp_path):
    write(tmp_path, {"table.py": TABLE, "text.py": f"'''{TABLE}'''", "train.py": FAULTY})
    done = python("-c", CHECK.format("leave(500_000_000)"), cwd=tmp_path)
    assert done.returncode == 2 and "SG101 train.py" in done.stdout and "in 2 files" in done.stdout
    assert done.stderr.startswith("error: table.py: too large to parse within the limit on memory")


@pytest.mark.parametrize("spare", [6_000_000, 14_000_000])
def test_a_limit_with_no_room_for_threads_does_not_stall_it(spare, tmp_path):
    write(tmp_path, {"a.py": FAULTY, "b.py": "def ("})
    done = python("-c", CHECK.format(f"leave({spare})"), cwd=tmp_path)
    assert done.returncode == 2 and "b.py:1: syntax error" in done.stderr and "SG101 a.py" in done.stdout


def test_a_file_that_ends_its_worker_is_named_and_the_rest_of_the_share_is_parsed(tmp_path):
    write(tmp_path, {"a.py": "", "b.py": "b\n", "c.py": "c = 1\n", "d.py": "def (" + " " * 9, "e.py": FAULTY})
    done = python("-c", CHECK.format(DIE_ON_B), cwd=tmp_path)
    assert done.returncode == 2 and "SG101 e.py" in done.stdout and "in 3 files" in done.stdout
    assert "b.py: Python's parser died on it" in done.stderr and "d.py:1: syntax error" in done.stderr
