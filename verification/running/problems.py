"""Says why a run did not succeed."""

import re
import signal
from pathlib import Path

from ...probe.protocol import Failure, Record
from ...probe.vocabulary import OTHER

# A launcher only reports a rank's end, and a rank that has lost its peer is not the one at fault.
BEST_FIRST = ("program", "safegrad", "memory", "launcher", "peer")
TRACEBACK = "\nTraceback (most recent call last):"
# The lines that torch.distributed and its launchers print.
LAUNCHER_OUTPUT = re.compile(r"\[rank\d+\]|\[?[WEI]\d{3,4} |\[Gloo\]|\*{5}|Setting OMP_NUM_THREADS")


def first_failure(records: list[Record], is_stopped: bool) -> Failure | None:
    if is_stopped:
        # Once the ranks have been stopped, their launcher's complaints mean nothing.
        records = [record for record in records if record["backwards"]]

    failures: list[Failure] = []
    for record in reversed(records):
        failures += record["caught"].values()
        if record["failure"]:
            failures.append(record["failure"])
    return min(failures, key=_failure_rank, default=None)


def describe(code: int | None, failure: Failure | None, output: str, timeout: float) -> str:
    """To follow "the program"."""
    if code is None:
        return f"did not finish in {timeout:g} seconds"
    if failure and failure["origin"] == "safegrad":
        return f"was stopped{_where(failure)} by safegrad's own error, not the program's: {failure['message']}"
    if failure and failure["origin"] == "memory":
        cause = "in safegrad's own run, which needs more than the program alone"
        return f"ran out of memory{_where(failure)} {cause} (try a smaller batch): {failure['message']}"
    if failure and failure["origin"] == "launcher":
        return f"fails because {failure['message']}{_last_words(failure, output)}"
    if failure:
        return f"fails{_where(failure)} with {failure['message']}"
    if code < 0:
        return f"was killed by {_signal_name(-code)}"
    lines = output.strip().splitlines()
    if not lines:
        return f"exits with status {code}"
    return f"exits with status {code}: {lines[-1]}"


def _failure_rank(failure: Failure) -> tuple[bool, int]:
    """A failure of a known kind comes first."""
    return failure["kind"] == OTHER, BEST_FIRST.index(failure["origin"])


def _last_words(launchers: Failure, output: str) -> str:
    """`sys.exit("...")` raises nothing that is recorded, and prints its text before the launcher's traceback."""
    if "exits with status" not in launchers["message"]:
        return ""
    printed, _, _ = output.rpartition(TRACEBACK)
    lines = [line for line in printed.splitlines() if line.strip() and not LAUNCHER_OUTPUT.match(line)]
    return f": {lines[-1]}" if lines else ""


def _where(failure: Failure) -> str:
    if not failure["stack"]:
        return ""
    path, line, *_ = failure["stack"][0]
    return f" at {Path(path).name}:{line}" if path else ""


def _signal_name(number: int) -> str:
    """Real-time signals have no names."""
    names = {known.value: known.name for known in signal.Signals}
    return names.get(number, f"signal {number}")
