"""Passes the probe on to a program that is started with an environment of its own."""

from __future__ import annotations

import functools
import inspect
import os
import subprocess
from collections.abc import Mapping
from typing import Any

from ..patches import Patches
from ..protocol import PLAN_VARIABLE

BOOT = os.path.join(os.path.dirname(os.path.realpath(__file__)), "boot")
INHERITED = (PLAN_VARIABLE, "PYTHONHASHSEED", "TMPDIR", "HF_HUB_OFFLINE")


def pass_probe_on(patches: Patches) -> None:
    launch = vars(subprocess.Popen)["_execute_child"]
    signature = inspect.signature(launch)
    needed = {name: os.environ[name] for name in INHERITED if name in os.environ}

    @functools.wraps(launch)
    def launch_with_probe(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments["env"]
        call.arguments["env"] = _with_probe(os.environ if given is None else given, needed)
        launch(*call.args, **call.kwargs)

    patches.replace(subprocess.Popen, "_execute_child", launch_with_probe)


def _with_probe(given: Mapping[Any, Any], needed: dict[str, str]) -> dict[str, str]:
    variables = {**needed, **{os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}}
    paths = list(filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)))
    if BOOT not in paths:
        variables["PYTHONPATH"] = os.pathsep.join([BOOT, *paths])
    return variables
