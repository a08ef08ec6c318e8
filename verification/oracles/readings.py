"""The names of the readings, as `--prefer` takes them, and what each one means."""

import re

FINITE_DIFFERENCES = "finite-difference"
MEANINGS = {
    "original": "the program as it is",
    "eager": "the program as it runs without compilation",
    "snapshot": "keep the old graph, and take gradients at the old weights",
    "cut": "detach the old value, and keep it as a constant",
    "replay": "recompute the old value at the current weights",
    "create-graph": "train through the gradient, with `create_graph=True`",
    "legal-write": "do the write outside autograd, or on a copy",
    "update": "the write is an update, which autograd should not follow",
    "sink": "detach the value as it leaves torch",
    FINITE_DIFFERENCES: "send gradients along every path from the weights to the loss",
    # These are run as a rewritten program.
    "reset": "start the state, total or list afresh at each step",
    "copy": "compute a new tensor, and leave the old one as it is",
    "restrict": "give each backward's gradients to its own optimizer alone",
    "first-backward": "count the loss once, in the first backward",
    "last-backward": "count the loss once, in the last backward",
    "sum": "take one step, on the sum of both gradients",
    "skip": "skip the step where the loss is a constant",
    "zero": "step with a zero gradient where the loss is a constant",
}


def kinds(name: str) -> list[str]:
    """Several faults may need several readings, as in "replay,cut". "reset-2" is a second way to reset."""
    return [re.sub(r"-\d+$", "", part) for part in name.split(",")]


def is_reading(name: str) -> bool:
    return all(kind in MEANINGS for kind in kinds(name))


def meaning(name: str) -> str:
    return "; elsewhere, ".join(MEANINGS[kind] for kind in kinds(name))
