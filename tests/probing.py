"""For tests that run the probe in their own process."""

import functools
from concurrent.futures import ThreadPoolExecutor

from safegrad.probe.protocol import Plan


def plan(*interventions, **changes):
    empty = {name: [] for name in ("files", "writable", "intended", "copied")}
    off = dict.fromkeys(("is_tentative", "cuda_on_cpu", "jitter", "forks_ranks", "is_alone"), False)
    off.update(caches=[], updated=[], confinement=[], allows_network=False, allows_unconfined=False)
    off.update(gradients="", disturbed=[])
    off.update(window=0, may_sleep=True, expected={}, code_folder="", determinism="off", device="auto")
    fields = dict(folder="", scratch="", overlay={}, layered={}, steps=50, seconds=0, nudge=None, **empty, **off)
    return Plan(**{**fields, "interventions": list(interventions), **changes})


def on_a_fresh_stack(test):
    """The probe searches its callers' variables for tensors, and pytest's are vast."""

    @functools.wraps(test)
    def run(**fixtures):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(test, **fixtures).result()

    return run
