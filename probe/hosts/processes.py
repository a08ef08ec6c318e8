"""Waits for a run, and ends every process that it has started."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import select
import signal
import sys
import time

from ..protocol import Ending

SET_CHILD_SUBREAPER = 36  # from linux/prctl.h
POLL = 0.005  # seconds
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def adopt_orphans() -> None:
    """On Linux, a process that outlives its parent becomes a child of this one, wherever it has moved."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def announce_group(folder: str) -> None:
    """Launchers such as torchrun start process groups of their own, which have to be ended too."""
    with open(os.path.join(folder, f"{os.getpgrp()}.group"), "w"):
        pass


def wait(child: int, timeout: float) -> Ending:
    """Gives up once time runs out, or stdin stirs because the run is cancelled or safegrad has gone."""
    started = time.monotonic()
    while time.monotonic() < started + timeout:
        readable, _, _ = select.select([sys.stdin], [], [], POLL)
        if readable:
            break
        ended, status, usage = os.wait4(child, os.WNOHANG)
        if ended:
            return Ending(
                code=os.waitstatus_to_exitcode(status),
                seconds=time.monotonic() - started,
                cpu_seconds=usage.ru_utime + usage.ru_stime,
                memory=usage.ru_maxrss * MAXRSS_BYTES,
            )
    return Ending(code=None, seconds=time.monotonic() - started, cpu_seconds=0.0, memory=0)


def end_run(child: int, folder: str) -> None:
    announced = (int(name.partition(".")[0]) for name in os.listdir(folder) if name.endswith(".group"))
    for group in {child, *announced}:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)

    # `waitpid` ends the loop by raising, once no child is left.
    with contextlib.suppress(ChildProcessError, PermissionError):
        while True:
            ended, _ = os.waitpid(-1, os.WNOHANG)
            if not ended:
                for orphan in _children():
                    os.kill(orphan, signal.SIGKILL)
                time.sleep(POLL)


def _children() -> list[int]:
    children = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError), open(path, "rb") as stream:
            # The line reads `pid (name) state parent ...`, and the name may hold spaces and brackets.
            pid, _, rest = stream.read().partition(b" ")
            parent = rest.rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                children.append(int(pid))
    return children
