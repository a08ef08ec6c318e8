"""Lines up the values that two runs took out of torch, by the text of the lines that took them."""

from collections.abc import Iterable, Iterator

from ...probe.protocol import Readout, Record, readout_key
from ..running.runs import Run
from .output import shows
from .pairs import FLOAT32, SAME_VALUE, Entry, Gap, Pair, Process, Scope, distance, is_finite, largest_norm


def readout_entries(process: Process, scope: Scope) -> Iterator[Entry]:
    expected = _by_line(process.expected)
    found = _by_line(process.found)
    on_new_lines = [each for each in process.found["readouts"] if each["line"] not in expected]
    is_cut_short = process.expected["stopped"] or process.found["stopped"]

    for line, readouts in expected.items():
        counterparts = found.get(line, [])
        reached = readouts
        if is_cut_short:
            reached = [each for each in readouts if each["iteration"] < process.limit - 1]

        has_all_reached = is_cut_short and len(counterparts) >= len(reached)
        if len(counterparts) == len(readouts) or has_all_reached:
            yield from _in_order(process.name, readouts, counterparts)
            continue

        # A patch that edits the line reads the same values under another text.
        required = _required(reached, process.expected, scope)
        elsewhere = counterparts or on_new_lines
        if _are_among(required, elsewhere):
            continue
        required = [each for each in required if not _is_printed(each, process)]
        if not _are_among(required, elsewhere):
            step = max(required[0]["iteration"], 1)
            yield Gap(f"the values that `{line}` reads, first at step {step}, are no longer read")


def _required(readouts: list[Readout], record: Record, scope: Scope) -> list[Readout]:
    """Without gradients in scope, the patch is one that keeps values in the graph, and so reads fewer as it trains."""
    if not scope.gradients:
        readouts = _after_training(readouts, record)
    return [readout for readout in readouts if not readout["is_outdated"]]


def _is_printed(readout: Readout, process: Process) -> bool:
    """After `total += loss.item()`, `print(total)` reads no tensor. The output then shows whether it is right."""
    if not readout["value"] or not is_finite(readout["value"]):
        return False
    return all(shows(record, readout["iteration"], readout["value"][0]) for record in (process.expected, process.found))


def recomputed(expected: Run, found: Run) -> frozenset[str]:
    """The keys of the readouts that a replay outdates, and that the other run does not read as they were."""
    keys = set()
    for process in expected.records.keys() & found.records.keys():
        others = _by_line(found.records[process])
        for line, readouts in _by_line(expected.records[process]).items():
            counterparts = others.get(line, [])
            for count, readout in enumerate(readouts):
                is_kept = count < len(counterparts) and _may_be_the_same(readout, counterparts[count])
                if readout["is_outdated"] and not is_kept:
                    keys.add(readout_key(line, count))
    return frozenset(keys)


def _after_training(readouts: list[Readout], record: Record) -> list[Readout]:
    if record["stopped"]:
        return []
    return [readout for readout in readouts if readout["iteration"] == record["iterations"]]


def _by_line(record: Record) -> dict[str, list[Readout]]:
    lines: dict[str, list[Readout]] = {}
    for readout in record["readouts"]:
        lines.setdefault(readout["line"], []).append(readout)
    return lines


def _in_order(process: str, expected: list[Readout], found: list[Readout]) -> Iterator[Entry]:
    scale = largest_norm([readout["value"] for readout in expected])
    for count, (readout, counterpart) in enumerate(zip(expected, found, strict=False)):
        # A replay happens inside the backward, so the program goes on to print the outdated values.
        if readout["is_outdated"] or not _are_sketched(readout, counterpart):
            continue
        line = readout["line"]
        iteration = max(readout["iteration"], 1)
        yield Pair(
            key=(process, line, count),
            iteration=iteration,
            step=iteration,
            what=f"the value that `{line}` reads",
            expected=readout["value"],
            found=counterpart["value"],
            epsilon=FLOAT32,
            scale=scale,
        )


def _are_among(expected: list[Readout], found: Iterable[Readout]) -> bool:
    """Whether the expected values occur in their order, whatever else is read between them."""
    remaining = iter(found)  # each search goes on where the last one ended

    def comes_later(readout: Readout) -> bool:
        return any(_may_be_the_same(readout, other) for other in remaining)

    return all(map(comes_later, expected))


def _may_be_the_same(expected: Readout, found: Readout) -> bool:
    if not _are_sketched(expected, found):
        return True
    value = expected["value"]
    tolerance = SAME_VALUE * value[0] if is_finite(value) else 0.0
    return distance(value, found["value"]) <= tolerance


def _are_sketched(*readouts: Readout) -> bool:
    """While tracing sleeps, most are only counted."""
    return all(readout["value"] for readout in readouts)
