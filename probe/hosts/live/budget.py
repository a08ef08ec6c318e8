"""What tracing may cost, whatever the shape of the training loop.

The promise is 10 seconds or 3% of the run, whichever is more, and 1.15 times the peak memory. The limits here are
lower: the clock misses the way through torch to the probe, and an operation or a backward has to end first.
"""

from __future__ import annotations

import sys
import time

from ...log.history import nodes_alive
from .shield import Shield

SECONDS = 6.5
SHARE_OF_TIME = 0.02
SHARE_OF_MEMORY = 0.06
# Measured: what the probe keeps for a graph node at the height of a backward, and for an operation once it is over.
BYTES_FOR_A_NODE = 2500
BYTES_FOR_AN_OPERATION = 250


class Budget:
    def __init__(self, shield: Shield, is_endless: bool) -> None:
        self.shield = shield
        self.is_endless = is_endless
        self.renew()

    def renew(self) -> None:
        self.started = time.monotonic()
        self.shield.seconds = 0.0
        self.nodes = nodes_alive()

    def time_used(self) -> float:
        """As a share of the time that tracing may have taken by now."""
        if self.is_endless:
            return 0.0
        return self.shield.seconds / max(SECONDS, SHARE_OF_TIME * (time.monotonic() - self.started))

    def share_of_run(self) -> float:
        return 0.0 if self.is_endless else self.shield.seconds / (time.monotonic() - self.started)

    def memory_used(self, operations: int) -> float:
        """As a share of what it may take. `operations` is the number that the present stint has traced."""
        if self.is_endless:
            return 0.0
        estimate = (nodes_alive() - self.nodes) * BYTES_FOR_A_NODE + operations * BYTES_FOR_AN_OPERATION
        return estimate / (SHARE_OF_MEMORY * _peak_memory())


def _peak_memory() -> int:
    """In bytes."""
    import resource  # Windows has none, and there this is one more failure that training outlives.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
