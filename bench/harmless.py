"""Runs generated programs plainly and watched, and prints each difference.

harmless.py [COUNT [FIRST_SEED]]
"""

import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from generated import Program  # noqa: E402
from harm import harm  # noqa: E402

KEPT = ROOT / "build" / "harmed"
# The others run under `watch()`, in forks, which spares each the import of torch.
ONE_UNDER_RUN_IN = 50
MOST_SHOWN = 1500  # characters of a difference


def outcome(seed: int) -> str:
    program = Program(seed)
    plain, difference = harm(program.text, under_run=seed % ONE_UNDER_RUN_IN == 0)
    if not difference:
        return "the same, to the end" if plain.code == 0 else "the same, to the program's own exit or error"
    KEPT.mkdir(parents=True, exist_ok=True)
    (KEPT / f"{seed}.py").write_text(program.text)
    print(f"build/harmed/{seed}.py: {', '.join(program.names)}\n{difference[:MOST_SHOWN]}", flush=True)
    return "harmed"


if __name__ == "__main__":
    count, first = map(int, [*sys.argv[1:], *("2000", "0")[len(sys.argv) - 1 :]])
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        counts = Counter(pool.map(outcome, range(first, first + count)))
    print(f"{count} programs: {counts['harmed']} harmed; {dict(counts)}")
    sys.exit(bool(counts["harmed"]))
