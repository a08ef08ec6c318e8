"""Runs `safegrad compare` on pairs that differ by rounding alone, and on pairs with one mistake.

    python bench/pairs/measure.py [PATTERN...]

A pattern is `same`, `different` or a glob of names, and a pair has to match them all. The first result of each pair is
added to first-results.tsv, and is never replaced. ../field/comparing.py describes the labels.
"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "field"))

from comparing import chosen_pairs, measure_pairs  # noqa: E402

if __name__ == "__main__":
    pairs = [pair for label in ("same", "different") for pair in chosen_pairs(HERE / label, sys.argv[1:])]
    if not pairs:
        sys.exit(f"no pair matches {' '.join(sys.argv[1:])}")
    sys.exit(measure_pairs(pairs, HERE / "first-results.tsv"))
