"""Builds small projects, runs safegrad on them, and runs them plainly."""

import random
import re
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from safegrad.faults.registry import FOLDERS
from safegrad.repair.programs.examine import examine
from safegrad.repair.search.project import repair_programs
from safegrad.repair.settings import Settings
from safegrad.source.discovery import load
from safegrad.source.text import SourceFile
from safegrad.verification.judge import Judge
from safegrad.verification.running.runs import Program

ROOT = Path(__file__).resolve().parent.parent
PRELUDE = """\
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def mlp(*sizes):
    return nn.Sequential(nn.Linear(sizes[0], 6), nn.Tanh(), nn.Linear(6, sizes[-1]))


def sgd(*modules, **options):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.1, **options)


def show(*modules):
    print(*(p.detach().abs().sum().item() for module in modules for p in module.state_dict().values()))


"""
# Some families only ever ask.
REPAIRED = [name for family in FOLDERS if (ROOT / "tests" / "cases" / (name := f"{family}/repaired.txt")).exists()]
# A case is one text for two programs: <<what is written|what is meant>>.
ALTERNATIVES = re.compile(r"<<(.*?)\|(.*?)>>", re.DOTALL)
CRASHING = PRELUDE + textwrap.dedent("""\
    net = mlp(3, 3)
    opt = sgd(net)
    for x in torch.randn(4, 5, 3):
        loss = net(x).square().mean()
        x.mul_(2)
        opt.zero_grad()
        loss.backward()
        opt.step()
    show(net)
    """)
FIXED = CRASHING.replace("net(x).square()", "net(x.clone()).square()")


@dataclass(frozen=True)
class Case:
    name: str
    expected: str  # a rule's code, or what the report must say when it declines
    written: str
    meant: str


def cases(name):
    """The cases of a file in tests/cases, each under a line `=== name: expectation`."""
    _, *parts = re.split(r"^=== (.+?): (.+)\n", (ROOT / "tests" / "cases" / name).read_text(), flags=re.MULTILINE)
    found = [
        Case(title, expected, *(PRELUDE + ALTERNATIVES.sub(side, text) for side in (r"\1", r"\2")))
        for title, expected, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    ]
    return [pytest.param(case, id=case.name) for case in found]


def repairs():
    return [case for name in REPAIRED for case in cases(name)]


def questions():
    """The programs that are repaired once the user has chosen a reading."""
    return [case for path in sorted(ROOT.glob("tests/cases/**/chosen.txt")) for case in cases(path)]


def look_alikes():
    return [case for path in sorted(ROOT.glob("tests/cases/*/look-alikes.txt")) for case in cases(path)]


def eager_repairs():
    """Those that compile nothing, and so run in a moment."""
    return [case for case in repairs() if not re.search("compile|aot_|distributed", case.values[0].written)]


def sample_of(size, every):
    """Each case has a lot of its own, so a new case displaces one other at most."""
    return sorted(every, key=lambda case: random.Random(f"{size} {case.id}").random())[:size]


def with_sample(size, every):
    """`make test` runs a sample of these cases, and `make outcomes` the others."""
    sample = {case.id for case in sample_of(size, every)}
    marks = (() if case.id in sample else pytest.mark.outcomes for case in every)
    return [pytest.param(*case.values, id=case.id, marks=mark) for case, mark in zip(every, marks, strict=True)]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def repair(runner, folder, text, **settings):
    """The result for a one-file program, and its patched text."""
    sources, _ = load([write(folder, {"main.py": text})])
    program = Program(("python", "main.py"), folder)
    said = []
    [(_, result)] = repair_programs(runner, [program], sources, Settings(**settings), said.append)
    assert sum(line.startswith("trying") for line in said) <= 12
    return result, (result.after or sources)[folder / "main.py"].text


def judge_for(runner, folder, text, chosen=None):
    sources, _ = load([write(folder, {"main.py": text})])
    program = Program(("python", "main.py"), folder)
    return Judge(examine(runner, program, sources, settings=Settings(chosen=chosen)), chosen)


def verdict_on(judge, patched):
    [path] = judge.examination.sources
    return judge.verdict_on_the_whole({path: SourceFile(path, patched)})


def judge_of(runner, folder, text, chosen=None):
    """A function from a patched text to its verdict."""
    return partial(verdict_on, judge_for(runner, folder, text, chosen))


def numbers(output):
    lines = (line for line in output.splitlines() if not line.startswith("[Gloo]"))
    return [float(number) for line in lines for number in re.findall(r"-?\d+\.\d*(?:e[-+]?\d+)?", line)]


def printed(text, capsys):
    """The numbers that a program prints when it runs here, without safegrad."""
    if "multiprocessing" in text:
        found = printed_by_ranks(text)
    else:
        capsys.readouterr()
        exec(compile(text, "main.py", "exec"), {"__name__": "__main__"})
        found = numbers(capsys.readouterr().out)
    assert found
    return found


def printed_by_ranks(text):
    """Each rank imports the program from its file. Gloo may abort a rank that has already printed its result."""
    with tempfile.TemporaryDirectory() as folder:
        done = python("main.py", cwd=write(Path(folder), {"main.py": text}))
    return numbers(done.stdout) if done.returncode == 0 or "SIGABRT" in done.stderr else None


def python(*arguments, cwd, **options):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=900, **options)


def safegrad(*arguments, cwd, **options):
    result = python("-m", "safegrad", *arguments, cwd=cwd, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result
