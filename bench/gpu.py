"""Repairs typical programs on a GPU and holds one against the CPU, within ten minutes. Prints a table for the docs.

`--device cpu` is a rehearsal, with a small batch for the surface recurrence.
Exits 1 unless every patch is verified, and the patched program then runs without safegrad, and `compare`
finds that the GPU trains as the CPU does. In a rehearsal, it has to say that it cannot tell.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from measuring import project

ROOT = Path(__file__).resolve().parent.parent
BUDGET = 570  # seconds, for all programs
SURFACE_BATCH = {"cuda": 5120, "cpu": 4}
HARDWARE = (
    "import platform, torch\n"
    "name = torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'\n"
    "print(f'{name}, Python {platform.python_version()}, torch {torch.__version__}')"
)


class Subject(NamedTuple):
    name: str
    script: Path
    arguments: tuple[str, ...] = ()


class Row(NamedTuple):
    name: str
    verdict: str
    cost: str = ""
    is_right: bool = False


def subjects(device: str) -> Iterator[Subject]:
    """The slowest comes last, and gets the time that is left."""
    for script in sorted(ROOT.glob("fixtures/*/train.py")):
        yield Subject(f"fixture `{script.parent.name}`", script)
    programs = ROOT / "bench" / "programs"
    yield Subject("a mixed-precision Transformer with attention masks", programs / "masked_transformer.py")
    yield Subject("an LSTM with carried state", programs / "lstm.py")
    yield Subject("a model that Inductor compiles", programs / "compiled.py")
    batch = SURFACE_BATCH[device]
    yield Subject(f"the surface recurrence at batch {batch}", programs / "surface.py", (str(batch),))


def timed(folder: Path, deadline: float, *arguments: str) -> tuple[subprocess.CompletedProcess[str], float]:
    """`arguments` follow `python`."""
    start = time.monotonic()
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=max(deadline - start, 0))
    return done, time.monotonic() - start


def repair(subject: Subject, device: str, deadline: float) -> Row:
    script = ("train.py", *subject.arguments)
    options = ("--device", device, "--output-format", "json")
    with project(subject.script.read_text()) as folder:
        fixed, fixing = timed(folder, deadline, "-m", "safegrad", "fix", ".", *options, "--", sys.executable, *script)
        if fixed.returncode:
            print(fixed.stdout, fixed.stderr, file=sys.stderr)
            return Row(subject.name, f"`fix` exits {fixed.returncode}")
        verdicts = [finding["verdict"] for finding in json.loads(fixed.stdout)]
        if not verdicts:
            return Row(subject.name, "no fault was found")
        plain, running = timed(folder, deadline, *script)

    verdict = " and ".join(sorted({f"{each['status']} on {each['device']}" for each in verdicts}))
    if plain.returncode:
        print(plain.stderr, file=sys.stderr)
        return Row(subject.name, f"{verdict}, but the patched program fails")
    return Row(subject.name, verdict, f"{fixing / running:.1f} ({fixing:.0f} s)", verdict == f"verified on {device}")


def against_the_cpu(device: str, deadline: float) -> Row:
    command = shlex.join((sys.executable, "train.py"))
    with project((ROOT / "bench" / "programs" / "convolutions.py").read_text()) as folder:
        compared, _ = timed(folder, deadline, "-m", "safegrad", "compare", "--without", "cuda", command)
    verdict = " ".join(compared.stdout.split()) or compared.stderr.strip()
    return Row("`compare --without cuda`", verdict, is_right=compared.returncode == (0 if device == "cuda" else 2))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SURFACE_BATCH), default="cuda")
    device = parser.parse_args().device
    deadline = time.monotonic() + BUDGET
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    hardware = subprocess.check_output([sys.executable, "-c", HARDWARE], text=True).strip()
    if device == "cuda" and hardware.startswith("the CPU"):
        sys.exit(f"torch sees no CUDA device ({hardware}); `--device cpu` rehearses without one")

    print(f"On {hardware}:\n\n| Program | Verdict | `fix`, in plain runs with start-up |\n|---|---|---:|", flush=True)
    row = against_the_cpu(device, deadline)
    print(f"| {row.name} | {row.verdict} | |", flush=True)
    failures = int(not row.is_right)
    for subject in subjects(device):
        try:
            row = repair(subject, device, deadline)
        except subprocess.TimeoutExpired:
            row = Row(subject.name, "out of time")
        print(f"| {row.name} | {row.verdict} | {row.cost} |", flush=True)
        failures += not row.is_right
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
