"""The names of the readings, as `--prefer` takes them, and what each one means. `check` imports no more than this."""

import re

from ...faults.registry import MEANINGS as FAMILY_MEANINGS

FINITE_DIFFERENCES = "finite-difference"
AS_IT_IS = "original"
MEANINGS = {AS_IT_IS: "stay as it is", **FAMILY_MEANINGS}
AS_RUN = {
    AS_IT_IS: "as it was",
    "snapshot": "with every saved tensor kept as it was saved",
    "eager": "without compilation",
    "no-checkpoint": "without checkpointing",
    "legal-write": "with that write made in a way that autograd allows",
    "finite": "with no gradient through the elements that have none",
}


def kinds(name: str) -> list[str]:
    """Several faults may need several readings, as in "replay,cut". "reset-2" is a second way to reset."""
    return [re.sub(r"-\d+$", "", part) for part in name.split(",")]


def is_reading(name: str) -> bool:
    return all(kind in MEANINGS for kind in kinds(name))


def meaning(name: str) -> str:
    return "; elsewhere, ".join(MEANINGS[kind] for kind in kinds(name))


def as_run(name: str) -> str:
    """To follow "your program"."""
    return AS_RUN.get(name) or f"when it is made to {meaning(name)}"
