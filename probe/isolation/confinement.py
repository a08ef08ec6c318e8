"""Finds the means by which this system can confine a run, and applies them.

The probe redirects what Python does. Confinement is for the rest: C libraries and other programs.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial

from ..protocol import Means, Plan, live_plan
from . import sandboxes, seccomp
from .writable import KERNEL_FOLDERS, SHARED_MEMORY

PATIENCE = 30.0  # seconds, with a trial


def available(scratch: str) -> list[Means]:
    """The means that work here. Each is tried, since a container or an administrator may forbid it."""
    if sys.platform == "darwin":
        return first_that_works(scratch, ["seatbelt"])
    if sys.platform != "linux":
        return []
    # Landlock goes beside any other means, for the system calls that are newer than safegrad.
    backstop = first_that_works(scratch, ["landlock"])
    if _monitor_works():
        return ["monitor", *backstop]
    return [*first_that_works(scratch, ["mounts", "loopback"], ["mounts"]), *backstop]


def confine(plan: Plan, channel: socket.socket | None) -> None:
    """Confines this process, which has one thread, and its children. The monitor waits at the channel's other end."""
    means = plan["confinement"]
    caches = [SHARED_MEMORY, *_cache_folders(plan)]
    if "seatbelt" in means:
        sandboxes.restrict_by_seatbelt([*plan["writable"], *KERNEL_FOLDERS], caches, plan["allows_network"])
    if "mounts" in means:
        sandboxes.make_read_only(plan["writable"], caches)
    if "loopback" in means and not plan["allows_network"]:
        sandboxes.leave_network(plan["scratch"])
    if "landlock" in means:
        sandboxes.restrict_by_landlock([*plan["writable"], *KERNEL_FOLDERS, *caches])
    if "monitor" in means and channel:
        seccomp.submit(channel)


def _cache_folders(plan: Plan) -> list[str]:
    """The folders to allow for the caches. The kernel can allow only a folder that exists.

    For a missing one, the folder above it is allowed if the monitor can guard the rest of that. Otherwise it is made.
    """
    if "monitor" in plan["confinement"]:
        return [cache if os.path.isdir(cache) else os.path.dirname(cache) for cache in plan["caches"]]
    for cache in plan["caches"]:
        with contextlib.suppress(OSError):
            os.mkdir(cache)
    return plan["caches"]


def first_that_works(scratch: str, *choices: list[Means]) -> list[Means]:
    for means in choices:
        plan = live_plan()
        plan.update(confinement=means, writable=[scratch], scratch=scratch)
        if _succeeded(_start_trial(partial(confine, plan, None))):
            return means
    return []


def _monitor_works() -> bool:
    """Tries the monitor on one call.

    Linux 5.0 to 5.4 can pause a call but not let it go ahead, and some systems hide a child's memory.
    """

    def make_a_call() -> None:
        seccomp.submit(far_end)
        with contextlib.suppress(FileExistsError):
            os.mkdir("/proc")

    channel, far_end = socket.socketpair()
    child = _start_trial(make_a_call)
    far_end.close()
    try:
        _allow_a_call(channel)
    except OSError:
        os.kill(child, signal.SIGKILL)
    channel.close()
    return _succeeded(child)


def _allow_a_call(channel: socket.socket) -> None:
    listener = seccomp.CallListener.received(channel)
    if listener is None:
        return
    with contextlib.closing(listener):
        paused = listener.next(PATIENCE)
        if paused:
            paused.read(paused.arguments[0 if paused.name == "mkdir" else 1], 1)
            listener.answer(paused, 0)


def _start_trial(trial: Callable[[], None]) -> int:
    child = os.fork()
    if child == 0:
        try:
            trial()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def _succeeded(child: int) -> bool:
    return os.waitpid(child, 0)[1] == 0
