"""Reads what a run printed, and words the records of it that `--verbose` shows."""

import contextlib
import errno
import logging
import os
from pathlib import Path

from ..verdicts import plural
from .runs import Program, Run, Setup

OUTPUT_BYTES = 4000  # of a program's output, that a `Run` keeps
LOGGED_BYTES = 1_000_000  # that the debug log shows
LONGEST_DENIAL = 300  # characters
# What a write gets from Landlock, from a read-only mount, and from Seatbelt.
DENIED = tuple(map(os.strerror, (errno.EACCES, errno.EROFS, errno.EBUSY, errno.EPERM)))
# What it gets from a file that is really open only for reading.
FAILED_UPDATE = (os.strerror(errno.EBADF), "attempt to write a readonly database", "disk I/O error")
NONDETERMINISTIC = ("does not have a deterministic implementation", "Deterministic behavior was enabled")

logger = logging.getLogger("safegrad")


def tail(path: Path, size: int = OUTPUT_BYTES) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - size, 0))
        return stream.read().decode(errors="replace")
    return ""


def denials(log: Path) -> tuple[str, ...]:
    lines = [line for line in tail(log, LOGGED_BYTES).splitlines() if any(text in line for text in DENIED)]
    return tuple(line.strip()[:LONGEST_DENIAL] for line in lines)


def shows_failed_update(log: Path) -> bool:
    output = tail(log, LOGGED_BYTES)
    return any(fragment in output for fragment in FAILED_UPDATE)


def lacks_determinism(log: Path) -> bool:
    output = tail(log, LOGGED_BYTES)
    return any(fragment in output for fragment in NONDETERMINISTIC)


def log_run(number: int, program: Program, is_patched: bool, setup: Setup, run: Run) -> None:
    logger.debug(
        "run %d: `%s` (%s; %s sources) took %s in %.2f seconds, and %s",
        number,
        program,
        _manner(setup, run),
        "patched" if is_patched else "unpatched",
        plural(run.iterations, "step"),
        run.seconds,
        _ending(run),
    )


def log_output(number: int, log: Path) -> None:
    output = tail(log, LOGGED_BYTES).rstrip()
    if not output:
        return
    heading = f"output of run {number}"
    if log.stat().st_size > LOGGED_BYTES:
        heading += f" (its last {LOGGED_BYTES} bytes)"
    logger.debug("%s:\n%s", heading, output)


def _manner(setup: Setup, run: Run) -> str:
    """What tells one run of a program from the next."""
    manner = "with " + ", ".join(sorted(map(str, setup.interventions))) if setup.interventions else "plain run"
    if setup.jitter:
        manner += "; jittered"
    if setup.nudge:
        manner += "; nudged"
    if setup.is_repeat:
        manner += "; repeated"
    if run.shows("slept"):
        manner += "; routine loops untraced"
    return manner


def _ending(run: Run) -> str:
    if run.shows("overslept"):
        return "needed what it had not traced"
    if any(record["uncopied"] for record in run.records.values()):
        return "needed a saved tensor that it had not copied"
    if not run.succeeded:
        return run.problem
    if run.shows("parted"):
        return "was stopped at its first difference"
    return "was cut short by safegrad" if run.stopped else "finished"
