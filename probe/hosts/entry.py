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
from . import markers

# A helper of multiprocessing, which never runs the program.
HELPER = "multiprocessing.resource_tracker"


def enter() -> None:
    if PLAN_VARIABLE not in os.environ or _is_helper() or not find_spec("torch"):
        return
    with open(os.environ[PLAN_VARIABLE], encoding="utf-8") as stream:
        plan = json.load(stream)
    markers.announce(plan["folder"])
    gates.install(Patches())
    # This imports torch, which the processes above are spared. Collecting meanwhile would take a third of the time.
    gc.disable()
    from .isolated_run import IsolatedRun

    gc.freeze()
    gc.enable()

    run = IsolatedRun(plan)
    run.start()

    script = sys.argv[0]
    if os.path.isfile(script) and run.overlay.covers(script):
        # The interpreter reads a script itself, past every import hook, so the script is run from here instead.
        from .launch import run_to_exit

        run_to_exit(lambda: run.overlay.run_script(script))


def _is_helper() -> bool:
    # `orig_argv` is new in Python 3.10.
    command = " ".join(getattr(sys, "orig_argv", sys.argv))
    return HELPER in command
