"""What the run records of a stale graph leads straight to the patch."""

import pytest
from harness import cases, write

from safegrad.repair.search.project import repair_programs
from safegrad.repair.settings import Settings
from safegrad.source.discovery import load
from safegrad.verification.running.runs import Program

CASES = {case.id: case.values[0] for name in ("repaired", "chosen") for case in cases(f"stale_graph/{name}.txt")}


@pytest.mark.parametrize(
    "name",
    ["a forward that two methods train on", "a sample that enters the critic's loss twice", "state inside a generator"],
)
def test_the_first_candidate_is_the_patch(name, runner, tmp_path):
    sources, _ = load([write(tmp_path, {"main.py": CASES[name].written})])
    program, messages = Program(("python", "main.py"), tmp_path), []
    chosen = None if CASES[name].expected.startswith("SG") else CASES[name].expected
    [(_, result)] = repair_programs(runner, [program], sources, Settings(chosen=chosen), messages.append)
    assert result.status == ("choice" if chosen else "verified")
    assert sum(message.startswith("trying") for message in messages) == 1
