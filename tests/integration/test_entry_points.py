"""Which scripts `fix` runs when it is given no command, and how."""

import pytest
from harness import contents, write
from surface import FAULTY, MENDED, cli, commit_all

from safegrad.repair.programs.entry_points import MOST_UNASKED, entry_points
from safegrad.repair.settings import Settings
from safegrad.source.discovery import load

GUARD = "if __name__ == '__main__':\n    solve(1)\n"
SOLVER = "import torch\ndef solve(x):\n    x.backward()\n"
REGISTERED = "import logging, torch\nlog = logging.getLogger()\n@registered\ndef solve(x):\n    x.backward()\n"
PACKAGE = {"lab/__init__.py": "", "lab/solver.py": SOLVER}
RELATIVE = "from .solver import solve\n" + GUARD
ABSOLUTE = "from lab.solver import solve\n" + GUARD
MANY = {f"{number}.py": FAULTY for number in range(MOST_UNASKED + 1)}


def below(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


LAYOUTS = {
    "a decorated function in a package": ({**PACKAGE, "lab/more.py": REGISTERED}, ".", []),
    "a module that registers itself": ({**PACKAGE, "lab/more.py": REGISTERED + "announce()\n"}, ".", []),
    "a tool in a plain folder of a library": (
        {**PACKAGE, "lab/tools/convert.py": ABSOLUTE, "train.py": ABSOLUTE},
        ".",
        [".: train.py"],
    ),
    "a decorated function in a folder": ({"lab/more.py": REGISTERED}, ".", []),
    "a registered command": ({"a.py": REGISTERED + "app()\n"}, ".", [".: a.py"]),
    "sacred": ({"a.py": REGISTERED.replace("registered", "ex.automain")}, ".", [".: a.py"]),
    "a library's table": ({**PACKAGE, "lab/all.py": "from .solver import solve\nALL = dict(a=solve)\n"}, ".", []),
    "relative imports": ({**PACKAGE, "lab/train.py": RELATIVE}, ".", [".: -m lab.train"]),
    "absolute imports": ({**PACKAGE, "lab/train.py": ABSOLUTE}, ".", [".: -m lab.train"]),
    "no guard": ({**PACKAGE, "lab/train.py": FAULTY}, ".", [".: -m lab.train"]),
    "a main module": ({**PACKAGE, "lab/__main__.py": "from .solver import solve\nsolve(1)\n"}, ".", [".: -m lab"]),
    "a namespace package": ({"lab/solver.py": SOLVER, "lab/train.py": RELATIVE}, ".", [".: -m lab.train"]),
    "bare imports": ({**PACKAGE, "lab/train.py": "from solver import solve\n" + GUARD}, ".", [".: lab/train.py"]),
    "a marker at the top": ({"__init__.py": "", "train.py": FAULTY}, ".", [".: train.py"]),
    "the package is given": ({**PACKAGE, "lab/train.py": RELATIVE}, "lab", [".: -m lab.train"]),
    "a named file": ({**PACKAGE, "lab/train.py": FAULTY}, "lab/train.py", ["lab: train.py"]),
    "a named module": (
        {**PACKAGE, "lab/train.py": "from . import solver\n" + FAULTY},
        "lab/train.py",
        [".: -m lab.train"],
    ),
    "a tool beside a script": ({**PACKAGE, "lab/tool.py": RELATIVE, "train.py": ABSOLUTE}, ".", [".: train.py"]),
    "a trainer and an example": (
        {**PACKAGE, "lab/train.py": RELATIVE, "examples/demo.py": ABSOLUTE},
        ".",
        [".: examples/demo.py", ".: -m lab.train"],
    ),
    "many are named": (MANY, " ".join(MANY), [f".: {name}" for name in MANY]),
    "one of many is named": (MANY, ". 2.py", [".: 2.py"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_is_run(layout, tmp_path):
    files, given, expected = LAYOUTS[layout]
    paths = [write(tmp_path, files) / name for name in given.split()]
    entries, _ = entry_points(paths, load(paths)[0], Settings())
    programs = [entry.ways[0] for entry in entries]
    assert [f"{each.folder.relative_to(tmp_path)}: {' '.join(each.command[1:])}" for each in programs] == expected


def test_a_librarys_tool_is_named_and_not_run(tmp_path, runner):
    write(tmp_path, {**PACKAGE, "lab/tool.py": RELATIVE, "train.py": MENDED})
    done = cli("fix", ".", cwd=tmp_path, runner=runner)
    assert done.returncode == 0 and "note: not run: lab/tool.py;" in done.stdout and "tool" not in done.stderr


@pytest.mark.parametrize(
    ("folder", "first_lines", "command"),
    [
        (".", "from . import solver", "-m lab.train"),
        ("src", "from lab import solver", "-m lab.train"),
        ("src", "from . import solver; open('data').close()", "-m src.lab.train"),
        ("src", "open('data').close()", "src/lab/train.py"),
    ],
)
def test_a_packages_script_is_repaired(folder, first_lines, command, tmp_path, runner):
    write(tmp_path, {"data": "", **below(folder, {**PACKAGE, "lab/train.py": f"{first_lines}\n{FAULTY}"})})
    done = cli("fix", ".", cwd=tmp_path, runner=runner)
    assert done.returncode == 0 and f"`python {command}`" in done.stderr and "verified on" in done.stdout
    assert (tmp_path / folder / "lab/train.py").read_text() == f"{first_lines}\n{MENDED}"


@pytest.mark.parametrize("arguments", ["fix .", "verify . ."])
def test_many_scripts_are_listed_and_none_is_run(arguments, tmp_path):
    before = contents(write(tmp_path, MANY))
    done = cli(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, contents(tmp_path)) == (2, before) and "after `--`" in done.stderr
    assert all(f"`python {name}`" in done.stderr for name in MANY)


@pytest.mark.parametrize(
    "start",
    [
        "import a_missing_module",
        "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('data'); parser.parse_args()",
        "import sys; data = sys.argv[1]",
        "import os; rank = os.environ['A_MISSING_RANK']",
    ],
)
def test_a_script_that_cannot_start_is_a_note_only_if_it_was_found_and_another_ran(start, tmp_path, runner):
    write(tmp_path, {"tool.py": f"{start}\n{MENDED}"})
    assert cli("fix", ".", cwd=tmp_path, runner=runner).returncode == 1
    done = cli("fix", ".", cwd=write(tmp_path, {"train.py": MENDED}), runner=runner)
    assert done.returncode == 0 and "note: `python tool.py` cannot start" in done.stdout
    assert cli("fix", "train.py", "tool.py", cwd=tmp_path, runner=runner).returncode == 1


def test_a_script_that_fails_once_it_has_trained_is_no_note(tmp_path, runner):
    write(tmp_path, {"tool.py": MENDED + "import a_missing_module\n", "train.py": MENDED})
    assert "cannot start" not in cli("fix", ".", cwd=tmp_path, runner=runner).stdout


def test_a_patch_to_a_script_that_cannot_start_is_not_verified(tmp_path, runner):
    tool = "import a_missing_module\n" + MENDED
    commit_all(write(tmp_path, {"tool.py": tool, "train.py": FAULTY}))
    arguments = ("verify", "--against", "HEAD", ".")
    assert cli(*arguments, cwd=write(tmp_path, {"train.py": MENDED}), runner=runner).returncode == 0
    write(tmp_path, {"tool.py": tool.replace("w * x", "w + x")})
    assert cli(*arguments, cwd=tmp_path, runner=runner).returncode == 1
