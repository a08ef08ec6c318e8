"""What `safegrad run` costs for each step after the first ten, beside a plain run and anomaly mode. Linux only.

The three run side by side in turns, so that they meet the same machine.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("OMP_NUM_THREADS", "1")
PROGRAMS = Path(__file__).resolve().parent / "programs"
WATCHED = (sys.executable, "-m", "safegrad", "run", "--stop", "--")
TRACED_STEPS = 10
# Each model, with its steps, and the steps in a turn.
MODELS = {"mlp": (10_000, 50), "transformer": (22, 1), "compiled-transformer": (210, 2)}
LONG = 20_000  # steps


def start(*arguments: object, is_watched: bool = False) -> subprocess.Popen[str]:
    command = [*(WATCHED if is_watched else ()), sys.executable, "healthy.py", *map(str, arguments)]
    return subprocess.Popen(command, cwd=PROGRAMS, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def in_turns(*runs: subprocess.Popen[str]) -> list[dict[str, Any]]:
    """One runs at a time, so that the machine's changing speed affects all alike."""
    lines = [run.stdout.readline() for run in runs]
    while not lines[0].strip():
        if not all(lines):
            sys.exit("a run has failed")
        for index, run in enumerate(runs):
            print(file=run.stdin, flush=True)
            lines[index] = run.stdout.readline()
    return [json.loads(line) for line in lines]


def step_time(run: dict[str, Any]) -> float:
    """The mean counts any later step that is traced."""
    return statistics.mean(run["times"][TRACED_STEPS:])


def compare(model: str) -> None:
    arguments = (model, *MODELS[model])
    runs = in_turns(start(*arguments), start(*arguments, is_watched=True), start(*arguments, "anomaly"))
    plain, watched, anomaly = map(step_time, runs)
    first, first_watched, _ = runs
    traced = sum(first_watched["times"][:TRACED_STEPS]) / sum(first["times"][:TRACED_STEPS])
    print(
        f"{model}: run {watched / plain:.3f}x, anomaly mode {anomaly / plain:.3f}x; the first ten steps {traced:.1f}x"
    )
    print(f"   peak memory {first_watched['memory'][-1] / first['memory'][-1]:.2f}x")
    if first_watched["digest"] != first["digest"]:
        sys.exit(f"{model}: the weights or gradients differ from the plain run's")
    print("   weights and gradients are bit for bit the plain run's")


def waits() -> None:
    """A read of a tensor's value is what would wait for a GPU."""
    counts = []
    for prefix in ((), WATCHED):
        done = subprocess.run([*prefix, sys.executable, "reads.py"], cwd=PROGRAMS, capture_output=True, check=True)
        counts.append(json.loads(done.stdout))
    plain, watched = counts
    print("more waits in a step that is not traced:", {loop: watched[loop] - plain[loop] for loop in plain})


def memory() -> None:
    for label in ("plain", "run"):
        [run] = in_turns(start("mlp", LONG, is_watched=label == "run"))
        growth = (run["memory"][-1] - run["memory"][1]) / 1024
        print(f"{label}: the peak memory grows by {growth:.1f} MiB from step 1,000 to step 19,000")


if __name__ == "__main__":
    others = {"waits": waits, "memory": memory}
    for wanted in sys.argv[1:] or (*MODELS, *others):
        if wanted in others:
            others[wanted]()
        else:
            compare(wanted)
