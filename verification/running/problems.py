"""Says why a run did not succeed."""

import signal
from pathlib import Path

from ...probe.protocol import OTHER, Failure, Record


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
    if failure:
        return f"fails{_where(failure)} with {failure['message']}"
    if code < 0:
        return f"was killed by {_signal_name(-code)}"
    lines = output.strip().splitlines()
    if not lines:
        return f"exits with status {code}"
    return f"exits with status {code}: {lines[-1]}"


def _failure_rank(failure: Failure) -> tuple[bool, bool]:
    """A failure of a known kind comes first, and `torchrun`'s report of a rank's failure last."""
    return failure["kind"] == OTHER, "ChildFailedError" in failure["message"]


def _where(failure: Failure) -> str:
    if not failure["stack"]:
        return ""
    path, line, *_ = failure["stack"][0]
    return f" at {Path(path).name}:{line}" if path else ""


def _signal_name(number: int) -> str:
    """Real-time signals have no names."""
    names = {known.value: known.name for known in signal.Signals}
    return names.get(number, f"signal {number}")
