"""The programs of the field benchmark, their labels, and the releases that they train with.

    python bench/field/programs.py FILE...

checks the labels of those programs without safegrad: a healthy program runs and repeats itself, and a faulty release
gives another result than the release that fixed it.
"""

import contextlib
import csv
import fnmatch
import hashlib
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
INSTALLED = HERE.parents[1] / "build" / "field"
REPORTS = INSTALLED / "reports"
HEADER = re.compile(r"^# /// script\n(.*?)^# ///$", re.M | re.S)
RESULT = re.compile(r"^result .*", re.M)
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "NO_COLOR": "1"}


@dataclass(frozen=True)
class Fault:
    release: str
    fixed: str  # the first release with the maintainers' fix
    rule: str
    places: dict[
        str, list[int]
    ]  # by file of the faulty release, the lines that cause the fault or that the fix changed
    source: str
    tolerance: float = 1e-4  # relative; a guard at a singular point may differ from the maintainers' by more


@dataclass(frozen=True)
class Program:
    path: Path
    dependencies: tuple[str, ...]
    batch: int
    fault: Fault | None

    @property
    def name(self) -> str:
        return self.path.stem


def metadata(path: Path) -> dict[str, Any]:
    (block,) = HEADER.findall(path.read_text())
    return tomllib.loads(re.sub(r"^# ?", "", block, flags=re.M))


def load(path: Path) -> Program:
    """Reads the label from the program's inline script metadata."""
    header = metadata(path)
    label = header["tool"]["field"]
    batch = label.pop("batch")
    return Program(path.resolve(), tuple(header["dependencies"]), batch, Fault(**label) if label else None)


def is_chosen(program: Program, patterns: list[str]) -> bool:
    words = (program.name, program.path.parent.name, f"batch-{program.batch}")
    return all(fnmatch.filter(words, pattern) for pattern in patterns)


def record_if_first(first_results: Path, row: Sequence[object]) -> None:
    """A row starts with the name of its program."""
    with first_results.open("r+", newline="") as table:
        recorded = {line[0] for line in csv.reader(table, delimiter="\t")}
        if row[0] not in recorded:
            commit = subprocess.check_output(("git", "rev-parse", "--short", "HEAD"), cwd=HERE, text=True).strip()
            csv.writer(table, delimiter="\t", lineterminator="\n").writerow((*row, commit))


def _install(python: Path | str, folder: Path, *arguments: str) -> None:
    command = (sys.executable, "-m", "pip", "--python", str(python), "install", "--quiet", *arguments)
    subprocess.run(command, check=True, env={**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1"})
    (folder / ".ready").touch()


def interpreter(program: Program) -> Path:
    """An environment with the program's dependencies, on top of this one, which supplies torch."""
    wanted = sorted(program.dependencies)
    if not wanted:
        return Path(sys.executable)
    folder = INSTALLED / hashlib.sha256(" ".join(wanted).encode()).hexdigest()[:12]
    python = folder / "bin" / "python"
    if not (folder / ".ready").exists():
        venv.create(folder, symlinks=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "base.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        _install(python, folder, "torch==2.13.0", *wanted)
    return python


@contextlib.contextmanager
def project(program: Program, release: str | None = None) -> Iterator[Path]:
    """A folder with the program as `train.py`, beside a copy of `release`, as in a checkout of that package."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        if release is not None:
            kept = INSTALLED / release
            if not (kept / ".ready").exists():
                _install(sys.executable, kept, "--no-deps", "--upgrade", "--target", str(kept), release)
            shutil.copytree(kept, folder, dirs_exist_ok=True)
        shutil.copy(program.path, folder / "train.py")
        yield folder


def train(program: Program, folder: Path) -> subprocess.CompletedProcess[str]:
    command = (interpreter(program), "train.py")
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)


def results(output: str) -> list[float]:
    """The numbers on the lines that start with `result`."""
    return [float(word) for line in RESULT.findall(output) for word in line.split()[1:]]


def agree(found: list[float], expected: list[float], tolerance: float) -> bool:
    if len(found) != len(expected):
        return False
    return all(math.isclose(*pair, rel_tol=tolerance, abs_tol=1e-8) for pair in zip(found, expected, strict=True))


def check_label(program: Program) -> str | None:
    """What is wrong with the label, if anything is."""
    fault = program.fault
    with project(program, fault and fault.fixed) as folder:
        first, second = train(program, folder), train(program, folder)
    expected = results(first.stdout)
    if first.returncode or not expected or not all(map(math.isfinite, expected)):
        return f"the correct program gives no finite result:\n{first.stdout[-500:]}{first.stderr[-2000:]}"
    if results(second.stdout) != expected:
        return "two runs of the correct program differ"
    if fault is None:
        return None
    with project(program, fault.release) as folder:
        missing = [file for file in fault.places if not (folder / file).exists()]
        faulty = train(program, folder)
    if missing:
        return f"the faulty release has no {missing[0]}"
    if faulty.returncode == 0 and agree(results(faulty.stdout), expected, fault.tolerance):
        return "the faulty release gives the same result"
    print("  faulty:", faulty.stderr.strip().splitlines()[-1][:200] if faulty.returncode else results(faulty.stdout))
    print("  fixed: ", expected)
    return None


if __name__ == "__main__":
    problems = {argument: check_label(load(Path(argument))) for argument in sys.argv[1:]}
    for argument, problem in problems.items():
        print(f"{argument}: {problem or 'the label holds'}")
    sys.exit(any(problems.values()))
