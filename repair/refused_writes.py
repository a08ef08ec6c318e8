"""Names the writes that a run was refused. The program may have caught the error, and gone on in another way."""

from collections.abc import Iterator

from ..verification.examination import Examination

MOST_NAMED = 3


def refused_writes(examination: Examination) -> Iterator[str]:
    runs = [run for run in (examination.plain, examination.aided) if run]
    paths = {path for run in runs for record in run.records.values() for path in record["refused"]}
    for path in sorted(paths)[:MOST_NAMED]:
        yield f"safegrad refused a write to {path}, which it cannot send to scratch space"

    # The kernel tells only the program what it has refused.
    complaints = {line for run in runs for line in run.denials}
    for line in sorted(complaints)[:MOST_NAMED]:
        yield f"C libraries and other programs may not write to your files, which may be why it printed: {line}"
