"""Lines up the values that two runs took out of torch, by the text of the lines that took them."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

from ...probe.protocol import Readout, Record
from ..verdicts import plural
from .pairs import FLOAT32, Entry, Gap, Pair, Process, Scope, distance, is_finite, largest_norm

SAME_VALUE = 1e-4  # of the norm, for values that cannot be paired in their order
# Not the 3.11 of a path such as `python3.11`, which a warning may print in one run only.
NUMBER = re.compile(r"-?(?<![\w.])\d+\.\d+(?:e[-+]?\d+)?")
FEWEST_DIGITS = 3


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
            yield from _in_order(process.name, readouts, counterparts, scope)
            continue

        # A patch that edits the line reads the same values under another text.
        required = _required(reached, process.expected, scope)
        if scope.printed:
            required = [each for each in required if not _is_printed_alike(each, *process.outputs)]
        if not _are_among(required, counterparts or on_new_lines):
            step = max(required[0]["iteration"], 1)
            yield Gap(f"the values that `{line}` reads, first at step {step}, are no longer read")


def _required(readouts: list[Readout], record: Record, scope: Scope) -> list[Readout]:
    """Without gradients in scope, the patch is one that keeps values in the graph, and so reads fewer as it trains."""
    if not scope.gradients:
        readouts = _after_training(readouts, record)
    return [readout for readout in readouts if not readout["may_be_outdated"]]


def _is_printed_alike(readout: Readout, expected: str, found: str) -> bool:
    """Whether the reference prints the value, and the patched program the same number in the same place."""
    if not readout["value"] or not is_finite(readout["value"]):
        return False
    norm = readout["value"][0]
    before, after = _numbers(expected), _numbers(found)
    # Of a long output only the end is known, and of two runs that were stopped one may have got further.
    from_start = zip(before, after, strict=False)
    from_end = zip(reversed(before), reversed(after), strict=False)
    return _agree_on(norm, from_start) or _agree_on(norm, from_end)


def _agree_on(norm: float, pairs: Iterable[tuple[Decimal, Decimal]]) -> bool:
    showing = [(old, new) for old, new in pairs if _is_telling(old) and _is_close(abs(old), norm)]
    return bool(showing) and all(_is_close(old, new) for old, new in showing)


def _numbers(output: str) -> list[Decimal]:
    return [Decimal(number) for number in NUMBER.findall(output)]


def _is_telling(number: Decimal) -> bool:
    """Whether it has enough digits to tell one value from another."""
    return len(number.as_tuple().digits) >= FEWEST_DIGITS


def _is_close(printed: Decimal, value: float | Decimal) -> bool:
    """To its last digit, at most."""
    last_digit = 10.0 ** int(printed.as_tuple().exponent)
    tolerance = max(last_digit, SAME_VALUE * abs(float(printed)))
    return abs(float(printed) - float(value)) <= tolerance


def _after_training(readouts: list[Readout], record: Record) -> list[Readout]:
    if record["stopped"]:
        return []
    return [readout for readout in readouts if readout["iteration"] == record["iterations"]]


def _by_line(record: Record) -> dict[str, list[Readout]]:
    lines: dict[str, list[Readout]] = {}
    for readout in record["readouts"]:
        lines.setdefault(readout["line"], []).append(readout)
    return lines


def _in_order(process: str, expected: list[Readout], found: list[Readout], scope: Scope) -> Iterator[Entry]:
    scale = largest_norm([readout["value"] for readout in expected])
    for count, (readout, counterpart) in enumerate(zip(expected, found, strict=False)):
        # A replay happens inside the backward, so the program goes on to print the outdated values.
        if readout["may_be_outdated"] or not _are_sketched(readout, counterpart):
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
        # Without gradients in scope the weights are held still, so a value does not show when it was read.
        if not scope.gradients and readout["iteration"] != counterpart["iteration"]:
            steps = f"{plural(counterpart['iteration'], 'step')}, not {readout['iteration']}"
            yield Gap(f"`{line}` reads its value at another step: after {steps}")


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
