"""Lines up backward passes: their losses, and the gradients that no optimizer consumes."""

from collections.abc import Iterator

from ...probe.protocol import Backward, Record
from .pairs import FLOAT32, ZERO, Divergence, Entry, Pair, Process, largest_norm, take_counterpart, value_pair


def unconsumed_entries(process: Process, accumulates: bool) -> Iterator[Entry]:
    """For the calls of `backward` if `accumulates`, and else for those of `autograd.grad`."""
    expected = _unconsumed(process.expected, accumulates)
    found = _unconsumed(process.found, accumulates)
    for count, (backward, counterpart) in enumerate(zip(expected, found, strict=False)):
        yield from _leaf_pairs(process, count, backward, counterpart)

    shorter = process.expected if len(expected) < len(found) else process.found
    if len(expected) == len(found) or shorter["stopped"]:
        return
    calls = "calls of autograd.grad"
    if accumulates:
        calls = "backward passes that no optimizer consumes"
    yield Divergence(f"there are {len(found)} {calls}{process.where}, not {len(expected)}")


def _leaf_pairs(process: Process, count: int, expected: Backward, found: Backward) -> Iterator[Pair]:
    iteration = expected["iteration"]
    accumulates = expected["accumulates"]
    scale = largest_norm([leaf["grad"] for leaf in expected["leaves"]])
    unmatched = list(found["leaves"])

    for index, leaf in enumerate(expected["leaves"]):
        key = (process.name, accumulates, "backward", count, index)
        name = f"`{leaf['name']}`{process.where}"
        counterpart = take_counterpart(leaf, unmatched)
        found_gradient = counterpart["grad"] if counterpart else None
        yield Pair(
            key=key,
            iteration=iteration,
            step=iteration,
            what=f"the gradient of {name}",
            expected=leaf["grad"] or ZERO,
            found=found_gradient or ZERO,
            epsilon=leaf["epsilon"],
            scale=scale,
            aspect="gradient",
        )
        if counterpart and accumulates:
            yield value_pair(leaf, counterpart, (*key, "value"), iteration, iteration, name)


def _unconsumed(record: Record, accumulates: bool) -> list[Backward]:
    """Backward passes that add to each other's gradients count as one, as does the backward of their sum."""
    backwards: list[Backward] = []
    for backward in record["backwards"]:
        if backward["accumulates"] != accumulates or backward["consumed"]:
            continue
        if backward["continues"] and backwards:
            backwards[-1] = _merged(backwards[-1], backward)
        else:
            backwards.append(backward)
    if not record["stopped"]:
        return backwards

    # The last ones may have been about to be added to, or consumed.
    settled = [each for each in backwards if each["iteration"] < record["iterations"]]
    if settled or record["steps"]:
        return settled
    return backwards[:1]


def _merged(earlier: Backward, later: Backward) -> Backward:
    """A leaf that both reached already holds the sum after the later one."""
    reached_later = [leaf["value"] for leaf in later["leaves"]]
    only_earlier = [leaf for leaf in earlier["leaves"] if leaf["value"] not in reached_later]
    merged = later.copy()
    merged["leaves"] = later["leaves"] + only_earlier
    return merged


def loss_pairs(process: Process) -> Iterator[Pair]:
    found = _loss_by_iteration(process.found)
    for iteration, loss in _loss_by_iteration(process.expected).items():
        if iteration > process.limit:
            continue
        yield Pair(
            key=(process.name, "loss", iteration),
            iteration=iteration,
            step=iteration,
            what="the loss",
            expected=[loss],
            found=[found.get(iteration, 0.0)],
            epsilon=FLOAT32,
        )


def _loss_by_iteration(record: Record) -> dict[int, float]:
    totals: dict[int, float] = {}
    for backward in record["backwards"]:
        if backward["accumulates"]:
            iteration = backward["iteration"]
            totals[iteration] = totals.get(iteration, 0.0) + (backward["loss"] or 0.0)
    return totals
