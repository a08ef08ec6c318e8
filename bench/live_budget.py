"""Whether `safegrad run` keeps to its budget of time and memory, in loops of unusual shapes. Linux only."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
PROGRAM = Path(__file__).resolve().parent / "programs" / "shapes.py"
SHAPES = [node.name for node in ast.parse(PROGRAM.read_text()).body if isinstance(node, ast.FunctionDef)]
SECONDS = 10
SHARE_OF_RUN = 0.03
MEMORY = 1.15


def run(shape: str, *prefix: str) -> dict[str, float]:
    command = [*prefix, sys.executable, PROGRAM.name, shape]
    return json.loads(subprocess.run(command, cwd=PROGRAM.parent, stdout=subprocess.PIPE, check=True).stdout)


def is_within_budget(shape: str) -> bool:
    """The extra time has that of safegrad's start, and of the glance at every step, in it too."""
    plain, watched = run(shape), run(shape, sys.executable, "-m", "safegrad", "run", "--stop", "--")
    extra = watched["seconds"] - plain["seconds"]
    memory = watched["memory"] / plain["memory"]
    print(
        f"{shape.replace('_', ' ')}: {plain['seconds']:.1f} s and {extra:+.1f} s; peak memory {memory:.2f}x", flush=True
    )
    if watched["result"] != plain["result"]:
        sys.exit("the result differs from the plain run's")
    return extra <= max(SECONDS, SHARE_OF_RUN * plain["seconds"]) and memory <= MEMORY


if __name__ == "__main__":
    over = [shape for shape in sys.argv[1:] or SHAPES if not is_within_budget(shape)]
    sys.exit(f"over the budget: {', '.join(over)}" if over else 0)
