"""What `safegrad fix` costs, as ratios to one plain run of the fixed program. Takes names of sections.

Time is wall time. Start-up is what each side takes for a program that only imports torch and builds an optimizer.
Two ranks can cost less than a plain run, in which each rank imports torch. Memory can pass 2 where two runs go side by
side. The small programs are repair cases of the tests, to which safegrad is tuned.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import Cost, fix, fix_and_run, measure, project, start_up

from safegrad.repair.report import Result
from safegrad.repair.search.project import repair_programs
from safegrad.repair.settings import Settings
from safegrad.source.discovery import load
from safegrad.verification.running.runner import Runner
from safegrad.verification.running.runs import Horizon, Program

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
os.environ.setdefault("OMP_NUM_THREADS", "1")
REPEATS = 5
ACTING = 150_000  # steps, which take over ten seconds

GROWING = """\
import torch

torch.manual_seed(0)
weights = [torch.randn(16, requires_grad=True) for _ in range({tensors})]
optimizer = torch.optim.SGD(weights, 0.01)
for h in torch.randn(10, 16):
    h = h * torch.stack(weights).mean(0)
    for _ in range({operations}):
        h = h + 0.001 * h.sin()
{sites}    optimizer.zero_grad()
    h.sum().backward()
    optimizer.step()
"""
FAULTY_SITE = "    h = h.tanh()\n    h *= 1.{:03}\n"


def program(name: str) -> str:
    return (ROOT / "bench" / "programs" / name).read_text()


def large(label: str, name: str, *arguments: object) -> Cost:
    with project(program(name)) as folder:
        fixing, plain = fix_and_run(folder, *arguments)
    of_fix, of_plain = start_up()
    runs = (fixing.seconds - of_fix) / (plain.seconds - of_plain)
    with_start_up = f"{fixing.seconds / plain.seconds:.1f} with start-up, {fixing.seconds:.0f} s"
    memory = f"{fixing.memory / plain.memory:.2f}x the memory ({fixing.memory:.0f} MiB)"
    print(f"{label}: {runs:.1f} plain runs ({with_start_up}), {memory}")
    return fixing


def small() -> None:
    from harness import repairs

    ratios = []
    for case in repairs()[::8]:
        with project(case.values[0].written) as folder:
            fixing, plain = fix_and_run(folder)
        ratios.append(fixing.seconds / plain.seconds)
    print(f"{len(ratios)} small programs: median {statistics.median(ratios):.1f}x the time, at most {max(ratios):.1f}x")


def candidates() -> None:
    from harness import cases, eager_repairs

    with Runner({}, sys.executable, "auto", Horizon(), 600) as runner:
        repaired = [_candidates(runner, case.values[0].written) for case in eager_repairs()]
        others = [_candidates(runner, case.values[0].written) for case in cases("chosen.txt") + cases("declined.txt")]
    median = statistics.median(repaired)
    print(f"candidates for {len(repaired)} repaired cases: median {median:g}, at most {max(repaired)}")
    print(f"candidates for {len(others)} declined cases: at most {max(others)}")


def _candidates(runner: Runner, text: str) -> int:
    _, said = _repaired(runner, text)
    return sum(line.startswith("trying") for line in said)


def _repaired(runner: Runner, text: str) -> tuple[Result, list[str]]:
    """With the lines of progress."""
    said: list[str] = []
    with project(text) as folder:
        sources, _ = load([folder])
        program = Program(("python", "train.py"), folder)
        [(_, result)] = repair_programs(runner, [program], sources, Settings(), said.append)
    return result, said


def actor_critic() -> None:
    large(f"actor-critic with two faults, after {ACTING:,} steps of acting", "actor_critic.py", ACTING, 10)


def late() -> None:
    at_5000 = large("a fault at step 5,000", "late.py", 5000)
    with project(program("late.py")) as folder:
        at_500 = fix(folder, 500)
    print(f"against a fault at step 500: {at_5000.memory / at_500.memory:.2f}x the memory")


def from_saved() -> None:
    """The plain run is that of the program as it is, up to its crash."""
    command = ("--", sys.executable, "train.py", "5000")
    with project(program("late.py")) as folder, tempfile.TemporaryDirectory() as saved:
        measure(folder, "-m", "safegrad", "run", "--save-to", saved, *command, codes=(1,))
        plain, _ = measure(folder, "train.py", "5000", codes=(1,))
        [step] = Path(saved).iterdir()
        fixing, report = measure(folder, "-m", "safegrad", "fix", ".", "--from", str(step), *command)
    if "that covers steps 5000 to" not in report:
        sys.exit(f"no verified fix:\n{report}")
    of_fix, of_plain = start_up()
    runs = (fixing.seconds - of_fix) / (plain.seconds - of_plain)
    seconds = f"{fixing.seconds:.1f} s against {plain.seconds:.1f} s with start-up"
    print(f"a fault at step 5,000, from its saved step: {runs:.2f} plain runs ({seconds})")


def transformer() -> None:
    large("100M-parameter Transformer, 4 steps", "transformer.py", 768, 14, 4)


def ranks() -> None:
    with project(program("ranks.py")) as folder:
        fixing, plain = fix_and_run(folder)
    print(f"two ranks, with start-up: {fixing.seconds / plain.seconds:.1f} plain runs ({fixing.seconds:.0f} s)")


def surface() -> None:
    large("surface recurrence, batch 16", "surface.py", 16)
    if subprocess.run([sys.executable, "-c", "import torch; exit(torch.cuda.is_available())"]).returncode:
        large("surface recurrence, batch 5120", "surface.py", 5120)


def scaling() -> None:
    """One server does all the runs, so that no start-up is in the times."""
    with Runner({}, sys.executable, "auto", Horizon(), 600) as runner:
        _growing(runner)  # imports libcst
        for what, size in {"operations": 100, "sites": 5, "tensors": 50}.items():
            ratio = _growing(runner, **{what: 10 * size}) / _growing(runner, **{what: size})
            print(f"ten times the {what}: {ratio:.1f}x the time")


def _growing(runner: Runner, operations: int = 1, sites: int = 1, tensors: int = 1) -> float:
    faulty = "".join(FAULTY_SITE.format(number + 1) for number in range(sites))
    start = time.perf_counter()
    result, _ = _repaired(runner, GROWING.format(operations=operations, sites=faulty, tensors=tensors))
    if result.status != "verified":
        sys.exit(f"no verified fix: {result.summary}")
    return time.perf_counter() - start


def patched() -> None:
    """The runs alternate, and the quickest of each counts. Identical programs are not timed."""
    for fixture in sorted(path.parent for path in ROOT.glob("fixtures/*/train.py")):
        with project((fixture / "train.py").read_text()) as ours, project("") as right:
            shutil.copy(fixture / "train.py", right)
            subprocess.run(["git", "apply", fixture / "right.diff"], cwd=right, check=True)
            fix_and_run(ours)
            if (ours / "train.py").read_text() == (right / "train.py").read_text():
                print(f"{fixture.name}: the same program as its right patch")
                continue
            times = [[measure(folder, "train.py")[0].seconds for folder in (ours, right)] for _ in range(REPEATS)]
        best = [min(column) for column in zip(*times, strict=True)]
        print(f"{fixture.name}: {best[0] / best[1]:.2f}x the time of its right patch")


if __name__ == "__main__":
    in_order = (small, candidates, actor_critic, late, from_saved, transformer, ranks, surface, scaling, patched)
    sections = {section.__name__: section for section in in_order}
    for wanted in sys.argv[1:] or sections:
        sections[wanted]()
