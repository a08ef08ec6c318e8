"""What `safegrad fix` costs, as ratios to one plain run of the fixed program. Linux only. Takes names of sections."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safegrad.verification.running.runner import Runner
from safegrad.verification.running.runs import Horizon, Program, Setup

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
os.environ.setdefault("OMP_NUM_THREADS", "1")
SAMPLING = 0.05  # seconds
REPEATS = 5


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: float  # MiB: the peak, over time, of the sum over all its processes


def _memory(process: int) -> float:
    """Proportional set sizes count the pages that a fork shares with its parent once."""
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{process}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
        children = (
            pid for path in Path(f"/proc/{process}/task").glob("*/children") for pid in path.read_text().split()
        )
        return own + sum(_memory(int(child)) for child in children)
    return 0.0


def measure(folder: Path, *arguments: str) -> tuple[Cost, str]:
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0.0
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=output, stderr=output)
        while process.poll() is None:
            peak = max(peak, _memory(process.pid))
            time.sleep(SAMPLING)
        cost = Cost(time.perf_counter() - start, peak)
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{arguments} failed:\n{text}")
    return cost, text


@contextlib.contextmanager
def project(text: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(text)
        yield Path(folder).resolve()


def fix_and_run(folder: Path, *arguments: object) -> tuple[Cost, Cost]:
    command = ("train.py", *map(str, arguments))
    fixing, report = measure(folder, "-m", "safegrad", "fix", ".", "--", sys.executable, *command)
    if "\nverified on" not in report:
        sys.exit(f"no verified fix:\n{report}")
    return fixing, measure(folder, *command)[0]


def large(label: str, name: str, *arguments: object) -> float:
    with project((ROOT / "bench" / "programs" / name).read_text()) as folder:
        fixing, plain = fix_and_run(folder, *arguments)
    print(
        f"{label}: {fixing.seconds / plain.seconds:.1f}x the time ({fixing.seconds:.0f} s), "
        f"{fixing.memory / plain.memory:.2f}x the memory ({fixing.memory:.0f} MiB)"
    )
    return fixing.seconds


def small() -> None:
    from harness import repairs

    ratios = []
    for case in repairs()[::4]:
        with project(case.values[0].written) as folder:
            fixing, plain = fix_and_run(folder)
        ratios.append(fixing.seconds / plain.seconds)
    print(f"{len(ratios)} small programs: median {statistics.median(ratios):.1f}x the time, at most {max(ratios):.1f}x")


def transformer() -> None:
    large("100M-parameter Transformer, 4 steps", "transformer.py", 768, 14, 4)


def surface() -> None:
    large("surface recurrence, batch 16", "surface.py", 16)
    if subprocess.run([sys.executable, "-c", "import torch; exit(torch.cuda.is_available())"]).returncode:
        large("surface recurrence, batch 5120", "surface.py", 5120)


def scaling() -> None:
    sizes = {"base": (128, 3, 5), "10x the steps": (128, 3, 50), "10x the parameters": (464, 3, 5)}
    seconds = {label: large(label, "transformer.py", *size) for label, size in sizes.items()}
    fixed = (ROOT / "bench" / "programs" / "transformer.py").read_text().replace("hidden +=", "hidden = hidden +")
    with project(fixed) as folder, Runner({}, sys.executable, "auto", Horizon(), 600) as runner:
        programs = (Program(("python", "train.py", *map(str, size)), folder) for size in sizes.values())
        runs = (runner.run(program, {}, Setup(Horizon())) for program in programs)
        records = dict(zip(sizes, (len(json.dumps(run.records)) for run in runs), strict=True))
    for label in list(sizes)[1:]:
        print(f"{label}: {seconds[label] / seconds['base']:.1f}x the time of the base, ", end="")
        print(f"{records[label] / records['base']:.1f}x its record")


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
    sections = {section.__name__: section for section in (small, transformer, surface, scaling, patched)}
    for wanted in sys.argv[1:] or sections:
        sections[wanted]()
