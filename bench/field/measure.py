"""Runs safegrad on real faults in released packages, and on healthy programs that train with real libraries.

    python bench/field/measure.py [PATTERN...]

A pattern is `faults`, `healthy`, `pairs`, `batch-N` or a glob of names, and a program has to match them all. The first
result of each program is added to first-results.tsv, and is never replaced. The pairs are for `safegrad compare`, and
have that table in their own folder. It needs Linux and a C++ compiler.

`run` has named a fault if any place that it prints, a caller too, is among the labelled lines. The cost of `fix` is its
CPU time with all its descendants, over that of the program on the fixed release.
"""

import collections
import contextlib
import ctypes
import dataclasses
import os
import re
import resource
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from comparing import chosen_pairs, measure_pairs
from programs import (
    ENVIRONMENT,
    HERE,
    REPORTS,
    Fault,
    Program,
    agree,
    interpreter,
    is_chosen,
    load,
    project,
    record_if_first,
    results,
)

FIRST_RESULTS = HERE / "first-results.tsv"
PAIRS = HERE / "pairs"
FINDING = re.compile(r"^SG\d{3} .*", re.M)
PLACE = re.compile(r"([\w/.-]+\.py):(\d+)")
OFFER = re.compile(r"--prefer[ =]([\w,-]*\w)")
PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Run:
    code: int
    stdout: str
    stderr: str
    seconds: float  # of CPU time, with all its descendants


@dataclass(frozen=True)
class Row:
    """An outcome in capitals is never acceptable. A BROKEN program fails without safegrad, which is then not run."""

    program: str
    batch: int
    run: str
    fix: str = ""
    cost: float | str = ""  # of `fix`, in plain runs


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def execute(folder: Path, *command: str | Path) -> Run:
    before = _cpu_seconds()
    done = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    # Descendants whose parent did not wait for them have become this process's children, and count once it has waited.
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return Run(done.returncode, done.stdout, done.stderr, _cpu_seconds() - before)


def train(program: Program, folder: Path) -> Run:
    return execute(folder, interpreter(program), "train.py")


def safegrad(program: Program, folder: Path, *arguments: str) -> Run:
    run = execute(folder, sys.executable, "-m", "safegrad", *arguments, "--", interpreter(program), "train.py")
    with (REPORTS / f"{program.name}.txt").open("a") as report:
        report.write(f"$ safegrad {' '.join(arguments)}\n{run.stdout}{run.stderr}\n")
    return run


def measure_healthy(program: Program) -> Row:
    with project(program) as folder:
        plain = train(program, folder)
    if plain.code:
        return Row(program.name, program.batch, "BROKEN")
    with project(program) as folder:
        # `--stop` ends a run at a certain warning, and at no other.
        watched = safegrad(program, folder, "run", "--stop")
    warned = FINDING.search(watched.stderr)
    if "safegrad itself" in watched.stderr:
        outcome = "ERROR"
    elif warned and watched.code:
        outcome = "ALARM"
    elif watched.code or results(watched.stdout) != results(plain.stdout):
        outcome = "CHANGED"
    else:
        outcome = "possible" if warned else "quiet"
    return Row(program.name, program.batch, outcome)


def locate(program: Program, fault: Fault) -> str:
    with project(program, fault.release) as folder:
        report = safegrad(program, folder, "run").stderr
    finding = FINDING.search(report)
    if finding is None:
        return "missed"
    named = PLACE.findall(report[finding.start() :])
    return "named" if any(int(line) in fault.places.get(file, ()) for file, line in named) else "elsewhere"


def repair(program: Program, fault: Fault, expected: list[float], *flags: str) -> tuple[str, Run]:
    """A patch is right if the patched release prints what the maintainers' fixed release does."""
    with project(program, fault.release) as folder:
        before = {path: path.read_bytes() for path in folder.rglob("*.py")}
        fixing = safegrad(program, folder, "fix", ".", *flags)
        if fixing.code not in (0, 1):
            return "ERROR", fixing
        if all(path.read_bytes() == content for path, content in before.items()):
            return "declined" if fixing.code else "missed", fixing
        patched = train(program, folder)
    if patched.code and fixing.code:
        return "partial", fixing
    right = patched.code == 0 and agree(results(patched.stdout), expected, fault.tolerance)
    return "repaired" if right else "WRONG", fixing


def measure_fault(program: Program, fault: Fault) -> Row:
    with project(program, fault.fixed) as folder:
        plain = train(program, folder)
    if plain.code:
        return Row(program.name, program.batch, "BROKEN")
    expected = results(plain.stdout)
    located = locate(program, fault)
    outcome, fixing = repair(program, fault, expected)
    if outcome == "declined":
        offers = dict.fromkeys(OFFER.findall(fixing.stdout + fixing.stderr))
        if any(repair(program, fault, expected, "--prefer", offer)[0] == "repaired" for offer in offers):
            outcome = "offered"
    return Row(program.name, program.batch, located, outcome, round(fixing.seconds / plain.seconds, 1))


def measure(program: Program) -> Row:
    (REPORTS / f"{program.name}.txt").write_text("")
    interpreter(program)  # so that no install counts as the time of a run
    return measure_healthy(program) if program.fault is None else measure_fault(program, program.fault)


def measure_programs(programs: list[Program]) -> bool:
    """Whether any outcome is unacceptable."""
    rows = []
    for program in programs:
        row = measure(program)
        if row.run != "BROKEN":
            record_if_first(FIRST_RESULTS, dataclasses.astuple(row))
        print(f"{row.program:52} {row.batch}  {row.run:10} {row.fix:9} {row.cost}", flush=True)
        rows.append(row)
    print("run:", dict(collections.Counter(row.run for row in rows)))
    if costs := [float(row.cost) for row in rows if row.cost]:
        print("fix:", dict(collections.Counter(row.fix for row in rows if row.fix)))
        print(f"fix costs a median of {statistics.median(costs):.1f} plain runs, and at most {max(costs)}")
    print(f"safegrad's reports are in {REPORTS}")
    return any(row.run.isupper() or row.fix.isupper() for row in rows)


def main() -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    REPORTS.mkdir(parents=True, exist_ok=True)
    patterns = sys.argv[1:]
    paths = sorted([*HERE.glob("faults/*.py"), *HERE.glob("healthy/*.py")])
    programs = [program for program in map(load, paths) if is_chosen(program, patterns)]
    pairs = chosen_pairs(PAIRS, patterns)
    if not programs and not pairs:
        sys.exit(f"no program matches {' '.join(patterns)}")
    failed = bool(programs) and measure_programs(programs)
    misjudged = bool(pairs) and measure_pairs(pairs, PAIRS / "first-results.tsv")
    return failed or misjudged


if __name__ == "__main__":
    sys.exit(main())
