"""For tests that run the probe in their own process."""

import functools
from concurrent.futures import ThreadPoolExecutor

from safegrad.probe.protocol import live_plan


def plan(*interventions, **changes):
    return {**live_plan(), "steps": 50, "may_sleep": True, "interventions": list(interventions), **changes}


def on_a_fresh_stack(test):
    """The probe searches its callers' variables for tensors, and pytest's are vast."""

    @functools.wraps(test)
    def run(**fixtures):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(test, **fixtures).result()

    return run
