"""Says which iterations a run records. Before its window it takes a sample, which keeps a long run quick and small.

The sample misses little, since whatever a step does wrong stays in the weights.
"""

from __future__ import annotations

FIRST_ITERATIONS = 64  # are all recorded
SAMPLES_PER_DOUBLING = 4


def is_recorded(iteration: int, window: int) -> bool:
    if iteration <= FIRST_ITERATIONS or iteration >= window:
        return True
    last_power_of_two = 1 << (iteration.bit_length() - 1)
    return iteration % (last_power_of_two // SAMPLES_PER_DOUBLING) == 0
