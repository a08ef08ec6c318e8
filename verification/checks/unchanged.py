"""The check that a patch changes nothing but the fault."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

from ...probe.protocol import Compilation, Record, Sample
from ..comparing.aliases import SAME_SAMPLE
from ..comparing.pairs import distance, is_finite
from ..running.runs import Run, first_failed
from ..trial import Trial
from .check import Check, against
from .paths import escaped_conditions, skipped_statements

STEADY = 3  # iterations in a row over which a graph has to grow
SWITCHED_OFF = "it switches compilation off"


class NothingElseChanged(Check):
    name = "nothing else changed"
    text = (
        "What the program prints and saves, buffers, other weights, optimizer and scheduler state, values that leave "
        "torch, what aliases see, what is compiled or checkpointed, and the growth of the graph are all as expected. "
        "A statement that the patch adds or moves runs wherever the backward or step that it serves does."
    )

    def refutations(self, trial: Trial) -> Iterator[str]:
        before = trial.reference.run
        after = trial.observed.run
        if not after.succeeded:
            return

        if proof := trial.proof("state"):
            yield against(trial, proof)
        if not trial.examination.is_clean:
            yield from lost_compilation(before, after)
            yield from _compiler_bypassed(trial.examination.plain, after, trial.deciding.run)
        if trial.examination.survey.violations:
            yield from lost_checkpointing(before, after)
        is_retained = "retain" in trial.reference.experiment.setup.interventions
        yield from growing_graph(before, after, is_retained)
        if (output := trial.output_difference) and output.is_proven:
            yield against(trial, output.text)

    def doubts(self, trial: Trial) -> Iterator[str]:
        before = trial.reference.run
        after = trial.observed.run
        yield from trial.agreement.comparison.gaps
        if output := trial.output_difference:
            yield output.text
        yield from skipped_statements(trial.examination.sources, trial.patched.sources, after.places)
        yield from escaped_conditions(trial.examination.sources, trial.patched.sources, trial.faulty_runs[0].places)
        if trial.agreement.is_widened and before.coarsest != after.coarsest:
            yield "it computes in another precision than your program"
        if not trial.examination.is_clean:
            yield from changed_compiler(before, after)
        if trial.is_partial and not trial.reference.is_by_slope:
            reference, patched = trial.briefly("sample-aliases")
            yield from cut_aliases(reference.run, patched.run)


def _compilations(before: Run, after: Run) -> Iterator[tuple[Compilation, Compilation]]:
    for process in sorted(before.records.keys() & after.records.keys()):
        yield before.records[process]["compilation"], after.records[process]["compilation"]


def lost_compilation(before: Run, after: Run) -> Iterator[str]:
    for old, new in _compilations(before, after):
        has_lost_all_lines = old["lines"] and not new["lines"]
        if has_lost_all_lines or new["weights"] < old["weights"]:
            yield SWITCHED_OFF
        added = set(new["lines"].values()) - set(old["lines"].values())
        if any(settings.startswith("eager") for settings in added):
            yield f"{SWITCHED_OFF}, with the eager backend"


def lost_checkpointing(before: Run, after: Run) -> Iterator[str]:
    for process in sorted(before.records.keys() & after.records.keys()):
        old, new = before.records[process], after.records[process]
        if new["segments"] < old["segments"] and new["iterations"] >= old["iterations"]:
            yield f"it switches checkpointing off: {new['segments']} segments run, not {old['segments']}"


def changed_compiler(before: Run, after: Run) -> Iterator[str]:
    for old, new in _compilations(before, after):
        only_eager = set(new["eager_lines"]) - new["lines"].keys()
        for line in sorted(old["lines"].keys() & only_eager):
            yield f"`{line}` is no longer compiled"
        for line in sorted(old["lines"].keys() & new["lines"].keys()):
            if old["lines"][line] != new["lines"][line]:
                yield f"`{line}` is compiled with {new['lines'][line]}, not {old['lines'][line]}"


def _compiler_bypassed(plain: Run, observed: Run, deciding: Run) -> Iterator[str]:
    """The observed run shows what the program asks for, and the deciding run what Dynamo did."""
    asked: set[str] = set()
    for record in observed.records.values():
        asked.update(record["compilation"]["lines"].values())
    # AOTAutograd compiles without Dynamo.
    needs_dynamo = bool(asked - {"aot_autograd"})
    has_graphs = any(record["dynamo_graphs"] for record in deciding.records.values())
    if needs_dynamo and plain.compiled and not has_graphs:
        yield SWITCHED_OFF
    if _suppresses_errors(deciding) and not _suppresses_errors(plain):
        yield f"{SWITCHED_OFF} wherever it fails"


def _suppresses_errors(run: Run) -> bool:
    return any(record["suppresses_errors"] for record in run.records.values())


def growing_graph(before: Run, after: Run, is_retained: bool) -> Iterator[str]:
    """`is_retained` says that the probe kept the reference's graphs, so that their growth excuses nothing."""
    may_keep = not is_retained and any(map(_kept_growth, before.records.values()))
    may_leak = any(map(_may_leak, before.records.values()))
    for record in after.records.values():
        if not may_keep:
            growth = _kept_growth(record)
            if growth:
                yield growth
        if not may_leak and _surely_leaks(record):
            yield "the graph nodes that stay alive grow with every step, and your program's do not"


def _kept_growth(record: Record) -> str | None:
    for line, counts in _by_line(record, "kept").items():
        for start in range(len(counts) - STEADY + 1):
            if _is_rising(counts[start : start + STEADY]):
                graph = f"the graph retained at line {line}"
                return f"{graph} grows with every step, to {max(counts)} old nodes"
    return None


def _may_leak(record: Record) -> bool:
    series = _alive_counts(record)
    return not series or any(counts[-1] > counts[0] for counts in series)


def _surely_leaks(record: Record) -> bool:
    return any(map(_is_rising, _alive_counts(record)))


def _alive_counts(record: Record) -> list[list[int]]:
    """Without each line's first iteration, before which it has left nothing over."""
    series = (counts[1:] for counts in _by_line(record, "alive").values())
    return [counts for counts in series if len(counts) >= STEADY]


def _by_line(record: Record, count: Literal["kept", "alive"]) -> dict[int, list[int]]:
    """For each line that calls backward, the count at its last call in each iteration."""
    by_line: dict[int, dict[int, int]] = {}
    for size in record["graphs"]:
        if size["place"]:
            by_line.setdefault(size["place"][1], {})[size["iteration"]] = size[count]
    return {line: list(by_iteration.values()) for line, by_iteration in by_line.items()}


def _is_rising(counts: list[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(counts))


def cut_aliases(before: Run, after: Run) -> Iterator[str]:
    """A name that no longer sees a write matters once it is used, which may be after the run was stopped."""
    if failed := first_failed(before, after):
        yield f"the run that looks at aliases {failed.problem}"
    for process in sorted(before.records.keys() & after.records.keys()):
        found = after.records[process]["samples"]
        for name, expected in before.records[process]["samples"].items():
            if name in found and _misses_write(expected, found[name]):
                # The rest of a sample's name says when it was taken.
                expression = name.partition("\n")[0]
                yield f"{expression} no longer sees a write that it saw, which may matter later in the program"


def _misses_write(expected: Sample, found: Sample) -> bool:
    value = expected["value"]
    if not (expected["is_written"] and is_finite(value)):
        return False
    return distance(value, found["value"]) > SAME_SAMPLE * value[0]
