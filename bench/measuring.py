"""Measures the time and the memory of a command, and of `safegrad fix` beside a plain run. Linux only."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SAMPLING = 0.25  # seconds
START_UP = "import torch\n\ntorch.optim.SGD([torch.ones(1, requires_grad=True)])\n"
START_UPS = 3  # of which the quickest counts


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: float  # MiB: the peak, over time, of the sum over all its processes


def _memory(process: int) -> float:
    """Proportional set sizes count the pages that a fork shares with its parent once."""
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{process}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
        lists = Path(f"/proc/{process}/task").glob("*/children")
        children = [int(child) for path in lists for child in path.read_text().split()]
        return own + sum(map(_memory, children))
    return 0.0


def measure(folder: Path, *arguments: str, codes: tuple[int, ...] = (0,)) -> tuple[Cost, str]:
    """`arguments` follow `python`."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        peak = 0.0
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=output, stderr=output)
        while process.poll() is None:
            peak = max(peak, _memory(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SAMPLING)
        cost = Cost(time.perf_counter() - start, peak)
        output.seek(0)
        text = output.read()
    if process.returncode not in codes:
        sys.exit(f"{arguments} failed:\n{text}")
    return cost, text


@contextlib.contextmanager
def project(text: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(text)
        yield Path(folder).resolve()


def fix(folder: Path, *arguments: object) -> Cost:
    """The actor-critic gets a question, whose answer is to do its forward again."""
    command = (sys.executable, "train.py", *map(str, arguments))
    chosen = ("--prefer", "replay,cut") if "critic" in (folder / "train.py").read_text() else ()
    cost, report = measure(folder, "-m", "safegrad", "fix", ".", *chosen, "--", *command)
    if "\nverified on" not in report and "\nchoice on" not in report:
        sys.exit(f"no verified fix:\n{report}")
    return cost


def fix_and_run(folder: Path, *arguments: object) -> tuple[Cost, Cost]:
    """The plain run is that of the fixed program."""
    fixing = fix(folder, *arguments)
    plain, _ = measure(folder, "train.py", *map(str, arguments))
    return fixing, plain


@functools.cache
def start_up() -> tuple[float, float]:
    """The seconds that `fix` and a plain run take for a program that only imports torch and builds an optimizer."""
    fixing = ("-m", "safegrad", "fix", ".", "--", sys.executable, "train.py")
    with project(START_UP) as folder:
        # A command that runs no backward makes `fix` exit 1.
        of_fix = min(measure(folder, *fixing, codes=(1,))[0].seconds for _ in range(START_UPS))
        of_plain = min(measure(folder, "train.py")[0].seconds for _ in range(START_UPS))
    return of_fix, of_plain
