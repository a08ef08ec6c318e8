"""Runs a program as a system would that has only some of the means to confine it."""

from functools import cache

import pytest
from harness import write

from safegrad.probe.isolation import confinement
from safegrad.verification.running.runs import Program, Setup

SYSTEMS = {"monitor": ["monitor"], "namespaces": ["mounts", "loopback"], "landlock": ["landlock"], "none": []}


def on(*systems):
    return pytest.mark.parametrize("system", systems, indirect=True)


@cache
def is_possible(name, runner):
    if all(means in runner.confinement for means in SYSTEMS[name]):
        return True
    return name == "namespaces" and bool(confinement.first_that_works(str(runner.scratch), SYSTEMS[name]))


def use_system(name, runner, monkeypatch):
    runner.wait_until_ready()
    if not is_possible(name, runner):
        pytest.skip(f"this system offers no {name}")
    monkeypatch.setattr(runner, "confinement", SYSTEMS[name])


def run_main(runner, folder, code, command=("python", "main.py")):
    write(folder, {"main.py": code})
    return runner.run(Program(command, folder), {}, Setup(runner.horizon))
