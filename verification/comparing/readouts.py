"""Lines up the values that two runs took out of torch, by the text of the lines that took them."""

from collections.abc import Iterable, Iterator

from ...probe.protocol import Readout, Record
from .pairs import FLOAT32, Entry, Gap, Pair, Scope, distance, is_finite, largest_norm

SAME_VALUE = 1e-4


def readout_pairs(process: str, ours: Record, theirs: Record, scope: Scope, limit: float) -> Iterator[Entry]:
    """`limit` is the iteration at which a run was stopped."""
    if not scope.readouts:
        return
    expected, found = _by_line(ours), _by_line(theirs)
    on_new_lines = [readout for readout in theirs["readouts"] if readout["line"] not in expected]
    is_cut_short = ours["stopped"] or theirs["stopped"]
    for line, readouts in expected.items():
        counterparts = found.get(line, [])
        reached = [readout for readout in readouts if readout["iteration"] < limit - 1 or not is_cut_short]
        if len(counterparts) == len(readouts) or (is_cut_short and len(counterparts) >= len(reached)):
            yield from _in_order(process, readouts, counterparts, scope)
        elif not _are_among(_required(reached, ours, scope), counterparts or on_new_lines):
            yield Gap(f"the values that `{line}` reads are no longer read")


def _required(readouts: list[Readout], record: Record, scope: Scope) -> list[Readout]:
    """Without gradients in scope, the patch is one that keeps values in the graph, and so reads fewer as it trains."""
    is_over = not record["stopped"]
    after_training = [each for each in readouts if is_over and each["iteration"] == record["iterations"]]
    return [each for each in (readouts if scope.gradients else after_training) if not each["may_be_outdated"]]


def _by_line(record: Record) -> dict[str, list[Readout]]:
    lines: dict[str, list[Readout]] = {}
    for readout in record["readouts"]:
        lines.setdefault(readout["line"], []).append(readout)
    return lines


def _in_order(process: str, expected: list[Readout], found: list[Readout], scope: Scope) -> Iterator[Entry]:
    scale = largest_norm([readout["value"] for readout in expected])
    for count, (ours, theirs) in enumerate(zip(expected, found, strict=False)):
        # A replay happens inside the backward, so the program goes on to print the outdated values.
        if ours["may_be_outdated"]:
            continue
        line, iteration = ours["line"], max(ours["iteration"], 1)
        what = f"the value that `{line}` reads"
        yield Pair((process, line, count), iteration, iteration, what, ours["value"], theirs["value"], FLOAT32, scale)
        # Without gradients in scope the weights are held still, so a value does not show when it was read.
        if not scope.gradients and ours["iteration"] != theirs["iteration"]:
            yield Gap(f"`{line}` reads its value at another step")


def _are_among(expected: list[Readout], found: Iterable[Readout]) -> bool:
    """Whether the expected values occur in their order, whatever else is read between them."""
    remaining = iter(found)
    for readout in expected:
        value = readout["value"]
        tolerance = SAME_VALUE * value[0] if is_finite(value) else 0.0
        if not any(distance(value, other["value"]) <= tolerance for other in remaining):
            return False
    return True
