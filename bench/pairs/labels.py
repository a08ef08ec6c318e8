"""Checks the labels of pairs without safegrad, by their weights and BatchNorm statistics after each step.

    python bench/pairs/labels.py FILE...

In float64, the two sides of a same pair agree throughout, and those of a different pair part at the labelled step. In
their own precision, the sides of a pair in same/ are not identical. Causes and lines are not checked. Linux only.
"""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, which the forks are spared
import tracing

sys.path.append(str(Path(__file__).resolve().parents[1] / "field"))

from comparing import Pair, load_pair  # noqa: E402
from programs import ENVIRONMENT, project  # noqa: E402


def _run_forked(folder: Path, arguments: list[str]) -> None:
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    tracing.main(*arguments)


def trace(pair: Pair, folder: Path, command: str, precision: str, without: str = "nothing") -> tracing.Trace:
    words = pair.words(command)
    output = folder / "trace.pt"
    output.unlink(missing_ok=True)
    launcher = words[: words.index("train.py")]
    arguments = [str(output), precision, without, *words[len(launcher) :]]
    if launcher == [sys.executable]:
        child = multiprocessing.get_context("fork").Process(target=_run_forked, args=(folder, arguments))
        child.start()
        child.join()
    else:
        command_line = (*launcher, tracing.__file__, *arguments)
        done = subprocess.run(command_line, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
        if done.returncode:
            print(done.stderr[-2000:], file=sys.stderr)
    return torch.load(output)


def gaps(pair: Pair, precision: str) -> list[tuple[int, float]]:
    """The relative distance of the two sides after each step. A resumed run ends where the unbroken one does."""
    with project(pair.program) as folder:
        skipped = len(trace(pair, folder, pair.before, precision)) if pair.before else 0
        first = trace(pair, folder, pair.commands[0], precision)
        second = trace(pair, folder, pair.commands[-1], precision, pair.without or "nothing")
    steps = zip(first[skipped:], second, strict=True)
    return [(step, ((a - b).norm() / a.norm()).item()) for (step, a), (_, b) in steps]


def check_label(pair: Pair) -> tuple[bool, str]:
    """Whether the label holds, and the figures."""
    try:
        exact, own = gaps(pair, "float64"), gaps(pair, "own")
    except FileNotFoundError:
        return False, "a command failed"
    parting = next((step for step, gap in exact if not gap <= pair.tolerance), None)
    identical = not any(gap for _, gap in own)
    holds = parting == pair.step and not (identical and pair.program.path.parent.name == "same")
    described = pair.step is None or bool(pair.cause or pair.places)
    figures = f"{exact[-1][1]:.0e} apart in float64, {own[-1][1]:.0e} as written, after step {own[-1][0]}"
    return holds and described, figures + (f"; they part at step {parting}" if parting else "")


if __name__ == "__main__":
    torch.set_num_threads(1)
    failed = False
    for argument in sys.argv[1:]:
        holds, figures = check_label(load_pair(Path(argument)))
        print(f"{Path(argument).stem:36} {'holds' if holds else 'WRONG'}  {figures}", flush=True)
        failed |= not holds
    sys.exit(failed)
