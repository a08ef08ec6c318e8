"""Starts the probe in a process that a run has started: a rank, a spawned child, or the command itself."""

from __future__ import annotations

import gc
import json
import os
import sys
from importlib.util import find_spec

from ..isolation import gates
from ..patches import Patches
from ..protocol import PLAN_VARIABLE

# Helpers of multiprocessing, which never run the program.
HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


def enter() -> None:
    if PLAN_VARIABLE not in os.environ or _is_helper() or not find_spec("torch"):
        return
    gates.install(Patches())
    # This imports torch, which the processes above are spared. Collecting meanwhile would take a third of the time.
    gc.disable()
    from .isolated_run import IsolatedRun

    gc.freeze()
    gc.enable()

    with open(os.environ[PLAN_VARIABLE], encoding="utf-8") as stream:
        run = IsolatedRun(json.load(stream))
    run.start()

    script = sys.argv[0]
    if os.path.isfile(script) and run.overlay.covers(script):
        # The interpreter reads a script itself, past every import hook, so the script is run from here instead.
        from .launch import run_to_exit

        run_to_exit(lambda: run.overlay.run_script(script))


def _is_helper() -> bool:
    # `orig_argv` is new in Python 3.10.
    command = " ".join(getattr(sys, "orig_argv", sys.argv))
    return any(name in command for name in HELPERS)
