"""The fourth obligation."""

from collections.abc import Iterator
from itertools import pairwise

from ...probe.protocol import Compilation, Record
from ..comparing.pairs import distance, is_finite
from ..running.runs import Run
from ..trial import Trial
from .obligation import Obligation, against

STEADY = 3  # iterations in a row over which a graph has to grow
SAME_SAMPLE = 1e-3
SWITCHED_OFF = "it switches compilation off"


class NothingElseChanged(Obligation):
    name = "nothing else changed"
    text = (
        "Buffers, other weights, optimizer and scheduler state, values that leave torch, what aliases see, what is "
        "compiled, and the growth of the graph all equal the reference's."
    )

    def refutations(self, trial: Trial) -> Iterator[str]:
        before, after = trial.reference.run, trial.observed.run
        if not after.succeeded:
            return
        if (proof := trial.agreement.proof) and proof.aspect == "state":
            yield against(trial, proof.text)
        if not trial.examination.is_clean:
            yield from lost_compilation(before, after)
            yield from _compiler_bypassed(trial.examination.plain, after, trial.deciding.run)
        yield from growing_graph(before, after, is_retained="retain" in trial.reference.experiment.setup.aids)

    def doubts(self, trial: Trial) -> Iterator[str]:
        before, after = trial.reference.run, trial.observed.run
        yield from trial.agreement.comparison.gaps
        if trial.agreement.is_widened and before.coarsest != after.coarsest:
            yield "it computes in another precision than the reference"
        if not trial.examination.is_clean:
            yield from changed_compiler(before, after)
        if trial.is_partial and not trial.reference.is_by_slope:
            yield from cut_aliases(*(experiment.run for experiment in trial.briefly("sample-aliases")))


def _compilations(before: Run, after: Run) -> Iterator[tuple[Compilation, Compilation]]:
    for process in before.records.keys() & after.records.keys():
        yield before.records[process]["compilation"], after.records[process]["compilation"]


def lost_compilation(before: Run, after: Run) -> Iterator[str]:
    for old, new in _compilations(before, after):
        if (old["lines"] and not new["lines"]) or new["weights"] < old["weights"]:
            yield SWITCHED_OFF
        added = set(new["lines"].values()) - set(old["lines"].values())
        if any(settings.startswith("eager") for settings in added):
            yield f"{SWITCHED_OFF}, with the eager backend"


def changed_compiler(before: Run, after: Run) -> Iterator[str]:
    for old, new in _compilations(before, after):
        for line in sorted(old["lines"].keys() & set(new["eager_lines"]) - new["lines"].keys()):
            yield f"`{line}` is no longer compiled"
        for line in sorted(old["lines"].keys() & new["lines"].keys()):
            if old["lines"][line] != new["lines"][line]:
                yield f"`{line}` is compiled with {new['lines'][line]}, not {old['lines'][line]}"


def _compiler_bypassed(plain: Run, observed: Run, deciding: Run) -> Iterator[str]:
    """The observed run shows what the program asks for, and the deciding run what Dynamo did."""
    asked = {settings for record in observed.records.values() for settings in record["compilation"]["lines"].values()}
    has_graphs = any(record["dynamo_graphs"] for record in deciding.records.values())
    if asked - {"aot_autograd"} and plain.compiled and not has_graphs:
        yield SWITCHED_OFF
    if _suppresses_errors(deciding) and not _suppresses_errors(plain):
        yield f"{SWITCHED_OFF} wherever it fails"


def _suppresses_errors(run: Run) -> bool:
    return any(record["suppresses_errors"] for record in run.records.values())


def growing_graph(before: Run, after: Run, is_retained: bool) -> Iterator[str]:
    """`is_retained` says that the probe kept the reference's graphs, so that their growth excuses nothing."""
    may_keep = not is_retained and any(_kept_growth(record) for record in before.records.values())
    may_leak = any(_alive_growth(record) for record in before.records.values())
    for record in after.records.values():
        if not may_keep and (growth := _kept_growth(record)):
            yield growth
        if not may_leak and _alive_growth(record, is_strict=True):
            yield "the graph nodes that stay alive grow with every step, and the reference's do not"


def _kept_growth(record: Record) -> str | None:
    by_line: dict[int, dict[int, int]] = {}
    for size in record["graphs"]:
        if size["place"]:
            by_line.setdefault(size["place"][1], {})[size["iteration"]] = size["kept"]
    for line, by_iteration in by_line.items():
        counts = list(by_iteration.values())
        for start in range(len(counts) - STEADY + 1):
            if _is_rising(counts[start : start + STEADY]):
                return f"the graph retained at line {line} grows with every step, to {max(counts)} old nodes"
    return None


def _alive_growth(record: Record, is_strict: bool = False) -> bool:
    counts = list({size["iteration"]: size["alive"] for size in record["graphs"]}.values())[1:]
    if len(counts) < STEADY:
        return not is_strict
    return _is_rising(counts) if is_strict else counts[-1] > counts[0]


def _is_rising(counts: list[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(counts))


def cut_aliases(before: Run, after: Run) -> Iterator[str]:
    """A name that no longer sees a write matters once it is used, which may be after the run was stopped."""
    if failed := next((run for run in (before, after) if not run.succeeded), None):
        yield f"the run that looks at aliases {failed.problem}"
    for process in sorted(before.records.keys() & after.records.keys()):
        theirs = after.records[process]["samples"]
        for name, sample in before.records[process]["samples"].items():
            if not (sample["is_written"] and name in theirs and is_finite(sample["value"])):
                continue
            if distance(sample["value"], theirs[name]["value"]) > SAME_SAMPLE * sample["value"][0]:
                expression = name.partition("\n")[0]
                yield f"{expression} no longer sees a write that it saw, which may matter later in the program"
