"""What `safegrad compare` costs, as ratios to the two plain runs, start-up included. Takes names of cases.

No run has more than 50 steps, so `compare` sees them all. Exits 1 if a verdict is wrong.
"""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from measuring import measure, project

os.environ.setdefault("OMP_NUM_THREADS", "1")
PROGRAM = Path(__file__).resolve().parent / "programs" / "language_model.py"
VERDICTS = {"same": 0, "different": 1}  # with their exit codes
SMALL = "--autocast --width 160 --steps 50"  # bfloat16 is slow on many CPUs
LAYOUT = "{:14} {:10} {:>16} {:>8} {:>6} {:>7}"


@dataclass(frozen=True)
class Case:
    verdict: str
    first: str  # the program's flags
    second: str
    without: str | None = None  # if given, `compare` gets the first command alone, and `second` is its plain equivalent


CASES = {
    "accumulation": Case("same", "", "--accumulate 4"),
    "mistake": Case("different", "", "--accumulate 4 --mean-of-means"),
    "identical": Case("same", "--checkpoint", "", without="checkpoint"),
    "bfloat16": Case("same", SMALL, f"{SMALL} --accumulate 4"),
}


def report(name: str, case: Case) -> None:
    runs = [("train.py", *flags.split()) for flags in (case.first, case.second)]
    commands = [shlex.join((sys.executable, *run)) for run in runs]
    arguments = ("--without", case.without, commands[0]) if case.without else commands
    with project(PROGRAM.read_text()) as folder:
        first, second = (measure(folder, *run)[0] for run in runs)
        comparing, _ = measure(folder, "-m", "safegrad", "compare", *arguments, codes=(VERDICTS[case.verdict],))
    plain = f"{first.seconds:.1f} s + {second.seconds:.1f} s"
    time = comparing.seconds / (first.seconds + second.seconds)
    memory = comparing.memory / max(first.memory, second.memory)
    row = (name, case.verdict, plain, f"{comparing.seconds:.1f} s", f"{time:.2f}x", f"{memory:.2f}x")
    print(LAYOUT.format(*row), flush=True)


if __name__ == "__main__":
    print(LAYOUT.format("case", "verdict", "plain runs", "compare", "time", "memory"))
    for wanted in sys.argv[1:] or CASES:
        report(wanted, CASES[wanted])
    print("The time is against both plain runs together, and the memory against the larger of them.")
