"""Judges wrong patches, each one slip away from a right patch of the tests. Exits 1 if one of them is verified.

A slip is another expression, or a statement that is dropped, repeated or swapped. A mutant is kept only if it runs and
prints other numbers, so the result says nothing of slips that print the same, or of what the author meant.
"""

import difflib
import os
import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from safegrad.verification.running.runner import Runner
from safegrad.verification.running.runs import Horizon

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
os.environ.setdefault("OMP_NUM_THREADS", "1")
EACH = 14  # wrong patches for each right one
WORKERS = min(os.cpu_count() or 1, 8)


def tally(share: int) -> Counter[str]:
    from harness import eager_repairs, judge_of
    from rewriting import wrong_patches

    seed = "".join(sys.argv[1:])
    counts: Counter[str] = Counter()
    with Runner({}, sys.executable, "cpu", Horizon(), timeout=300) as runner, tempfile.TemporaryDirectory() as folder:
        for [case], *_ in eager_repairs()[share::WORKERS]:
            judge = judge_of(runner, Path(folder).resolve(), case.written)
            if not judge(case.meant).is_accepted:
                counts["right patches not verified, and left out"] += 1
                continue
            counts["right patches"] += 1
            for patch in islice(wrong_patches(case.meant, random.Random(seed + case.name)), EACH):
                verdict = judge(patch)
                counts[verdict.status] += 1
                if verdict.is_accepted:
                    diff = difflib.unified_diff(case.meant.splitlines(), patch.splitlines(), n=1, lineterm="")
                    print(case.name, verdict, *diff, sep="\n", flush=True)
    return counts


if __name__ == "__main__":
    with ProcessPoolExecutor(WORKERS) as workers:
        total = sum(workers.map(tally, range(WORKERS)), Counter[str]())
    for name in dict.fromkeys([*sorted(total), "verified"]):
        print(f"{total[name]:5} {name}")
    sys.exit(bool(total["verified"]))
