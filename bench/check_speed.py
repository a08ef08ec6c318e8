"""Times `safegrad check` beside Python's parser and other linters. Exits 1 if it misses a target.

Times are CPU seconds, with those of child processes, so that a busy machine changes the ratios little.
`--one-script` times only the check of one file, which needs no download.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from corpus import CORPUS, install, lines_in, package

ROOT = Path(__file__).resolve().parent.parent
TOOLS = CORPUS.parent / "linters"  # Apart from the environment, because TorchFix pins an old libcst.
LINTERS = ("pyflakes==3.4.0", "torchfix==0.7.0")
TORCHFIX_LIMIT = 60
REPEATS = 5
COPIES = 10
HEAVY = ("torch", "libcst", "rich", "logging")
CHECK = (sys.executable, "-m", "safegrad", "check")
PARSE = """\
import ast, pathlib, sys, time
texts = [path.read_bytes() for path in pathlib.Path(sys.argv[1]).rglob("*.py")]
start = time.process_time()
for text in texts:
    ast.parse(text)
print(time.process_time() - start)
"""


@dataclass(frozen=True, order=True)
class Timing:
    cpu: float
    wall: float


def timed(*command: object, repeats: int = REPEATS, env: dict[str, str] | None = None) -> Timing:
    """The best of several runs of a command that exits 0, or 1 for findings."""

    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    timings = []
    for _ in range(repeats):
        cpu, wall = spent(), time.perf_counter()
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env)
        timings.append(Timing(spent() - cpu, time.perf_counter() - wall))
        if result.returncode not in (0, 1) or "Traceback" in result.stderr or "No module named" in result.stderr:
            sys.exit(f"{command} failed:\n{result.stderr}")
    return min(timings)


def parse_seconds(folder: Path) -> float:
    """Of `ast.parse` alone, without start-up and reading."""
    return min(float(subprocess.check_output([sys.executable, "-c", PARSE, folder])) for _ in range(REPEATS))


def torchfix_seconds(folder: Path, env: dict[str, str]) -> float | None:
    """None if it is not done within the limit."""
    before = os.times()
    result = subprocess.run(
        [sys.executable, "-m", "torchfix", "--jobs", "1", folder],
        capture_output=True,
        env=env,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (TORCHFIX_LIMIT, TORCHFIX_LIMIT)),
    )
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    if result.returncode > 0:
        sys.exit(f"TorchFix failed:\n{result.stderr.decode()}")
    return None if result.returncode else seconds


def heavy_imports(path: Path) -> list[str]:
    log = subprocess.run([sys.executable, "-X", "importtime", *CHECK[1:], path], capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    return [name for name in HEAVY if name in imported]


def row(name: str, seconds: float, base: float, most: float | None = None) -> bool:
    """Prints a ratio, and returns whether it meets its target."""
    is_met = most is None or seconds / base <= most
    target = "" if most is None else f"   target {most}x" + ("" if is_met else ": MISSED")
    print(f"  {name:34}{seconds:8.2f} s{seconds / base:8.2f}x{target}", flush=True)
    return is_met


def one_project() -> bool:
    folder = package("timm")
    if not (TOOLS / "torchfix").exists():
        install(TOOLS, *LINTERS)
    with_tools = {**os.environ, "PYTHONPATH": str(TOOLS)}

    print(f"timm, {lines_in(folder):,} lines, against ast.parse")
    parse, check = parse_seconds(folder), timed(*CHECK, folder)
    row("ast.parse", parse, parse)
    met = [row("safegrad check", check.cpu, parse, most=3)]
    row(f"  wall time on {os.cpu_count()} cores", check.wall, parse)
    ruff = ("ruff", "check", "--isolated", "--no-cache", "--no-respect-gitignore", folder)
    row("ruff", timed(sys.executable, "-m", *ruff).cpu, parse)
    row("pyflakes", timed(sys.executable, "-m", "pyflakes", folder, repeats=2, env=with_tools).cpu, parse)
    torchfix = torchfix_seconds(folder, with_tools)
    row("TorchFix" if torchfix else "TorchFix, stopped: over", torchfix or TORCHFIX_LIMIT, parse)

    print(f"{COPIES} copies of timm, against one")
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(COPIES):
            shutil.copytree(folder, Path(scratch, str(index), folder.name))
        # A fifth more than linear allows for noise.
        met.append(row("safegrad check", timed(*CHECK, scratch, repeats=2).cpu, check.cpu, most=COPIES * 6 // 5))
    return all(met)


def one_script() -> bool:
    script = ROOT / "fixtures" / "surface_recurrence" / "train.py"
    print("one training script, against `import typer`")
    typer = timed(sys.executable, "-c", "import typer", repeats=4 * REPEATS).cpu
    row("import typer", typer, typer)
    met = []
    for flags in ((), ("--output-format=concise",), ("--select=SG1",)):
        seconds = timed(*CHECK, *flags, script, repeats=4 * REPEATS).cpu
        met.append(row(" ".join(("check", *flags)), seconds, typer, most=4))
    heavy = heavy_imports(script)
    print(f"  imports of {', '.join(HEAVY)}: {', '.join(heavy) or 'none'}")
    return all(met) and not heavy


def main() -> int:
    met = [] if "--one-script" in sys.argv else [one_project()]
    met.append(one_script())
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
