"""Names the expression at which a patch that changes a write first departs from the reference."""

from ..running.runs import Run
from .pairs import distance, is_finite

SAME_SAMPLE = 1e-3  # of the norm of what an alias sees


def first_cut_alias(reference: Run, patched: Run) -> str | None:
    """For two runs that sampled aliases. None unless the first difference is in memory that was written to.

    Every later difference may only follow from the first.
    """
    for process in sorted(reference.records.keys() & patched.records.keys()):
        found = patched.records[process]["samples"]
        for name, expected in reference.records[process]["samples"].items():
            value = expected["value"]
            if name not in found or not is_finite(value):
                continue
            if distance(value, found[name]["value"]) <= SAME_SAMPLE * value[0]:
                continue
            if not expected["is_written"]:
                break
            # The rest of a sample's name says when it was taken.
            expression = name.partition("\n")[0]
            if found[name]["is_written"]:
                return f"{expression} is the first value that differs"
            return f"{expression} shares the memory, and would no longer see the write"
    return None
