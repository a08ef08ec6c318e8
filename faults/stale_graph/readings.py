"""The readings of an old graph that aids can follow: keep it, cut it off, replay it, or create it."""

from collections.abc import Iterator
from itertools import combinations

from ...probe.protocol import Fault
from ...probe.vocabulary import Aid
from ...verification.comparing.agreement import agree
from ...verification.comparing.compare import is_identical
from ...verification.readings.family import Readings, Rival
from ...verification.readings.references import Doubt, Reference, reference_from
from ...verification.running.experiments import Experiment, anticipating
from ...verification.running.runs import Run
from ..rewriting import MOST_FINDINGS, findings_of
from . import rivals
from .rule import OLD_GRAPHS, SPENT

MOST_CONSTANTS = 3  # whose combinations are tried, at a run or two each
USES_A_GRADIENT = (
    "the loss is computed from a gradient that has no graph: pass `create_graph=True` where that is taken to train "
    "through it, or `retain_graph=True` to keep it constant"
)
KEEPS_A_GRADIENT = "the gradient may be meant as a constant, as it is for an adversarial input"


class StaleGraphReadings(Readings):
    def references(self, base: Experiment, known: list[Reference]) -> list[Reference]:
        references = list(known)
        stale = _stale_faults(base.run)
        replays = [base.varied("replay")] if _can_replay(stale) else []
        with anticipating(*replays):
            if stale:
                references.append(_cut(base))
            references += [reference_from("replay", replay) for replay in replays]
        if base.run.succeeded and _may_lack_create_graph(base.run):
            return _with_create_graph(base, references)
        return references

    def mixed_references(self, base: Experiment) -> Iterator[Reference]:
        return _mixed(base)

    def rivals(self, base: Experiment, known: list[Reference]) -> Iterator[Rival]:
        stale = [finding for finding in findings_of(base) if finding.kind in OLD_GRAPHS]
        carried = [finding for finding in stale if finding.facts.get("carried")]
        shared = [finding for finding in stale if not finding.facts.get("carried")]
        yield from rivals.resets(base, known, carried[:MOST_FINDINGS])
        yield from rivals.copies(base, carried[:MOST_FINDINGS])
        yield from rivals.accounts(base, shared)
        yield from rivals.sums(base, shared)


def _mixed(base: Experiment) -> Iterator[Reference]:
    """Each fault of a program may need a reading of its own."""
    stale = _stale_faults(base.run)
    if len(stale) < 2:
        return
    can_replay = _can_replay(stale)
    shared = [fault for fault in stale if not fault["facts"].get("carried")]
    has_state = len(shared) < len(stale)
    state_aids: list[Aid] = ["cut-state"] if has_state else []

    if can_replay:
        yield reference_from("replay,cut", base.varied("cut", "replay"))
    if can_replay and has_state and shared:
        yield reference_from("replay,cut", base.varied(*state_aids, "replay"))

    for constants in _choices_of_constants(shared, has_state):
        yield reference_from("snapshot,cut", base.varied(*state_aids, constants=constants))
        if can_replay:
            replayed = base.varied(*state_aids, "replay", constants=constants)
            yield reference_from("replay,cut", replayed)


def _choices_of_constants(shared: list[Fault], has_state: bool) -> Iterator[frozenset[str]]:
    """The sets of shared values that may be meant as constants, smallest first."""
    distinct = dict.fromkeys(fault["facts"]["constant"] for fault in shared)
    values = list(distinct)[:MOST_CONSTANTS]
    # Without state, to take them all as constants would be the "cut" reading again.
    largest = len(values) if has_state else len(values) - 1
    for size in range(1, largest + 1):
        yield from map(frozenset, combinations(values, size))


def _can_replay(stale: list[Fault]) -> bool:
    return any(fault["sites"].get("outdated") for fault in stale)


def _stale_faults(run: Run) -> list[Fault]:
    return [fault for fault in run.faults if fault["kind"] in OLD_GRAPHS]


def _cut(base: Experiment) -> Reference:
    """A cut begins once a value is spent. A value that is meant as a constant is one at its first backward too."""
    cut = reference_from("cut", base.varied("cut"))
    constants = frozenset(each["constant"] for each in cut.run.objections if each["constant"])
    if not constants:
        return cut
    return reference_from("cut", cut.experiment.varied(constants=constants)).doubted(*cut.doubts)


def _may_lack_create_graph(run: Run) -> bool:
    """Whether a graph is used twice in one step, by a program that looks at gradients. `create_graph` retains too."""
    spent = (fault["facts"] for fault in run.faults if fault["kind"] == SPENT)
    # A loop that takes a gradient for each term of one loss makes its earlier terms look like carried state.
    is_used_twice = any(facts.get("by_grad") or not facts.get("carried") for facts in spent)
    return is_used_twice and any(record["reads_gradients"] for record in run.records.values())


def _with_create_graph(base: Experiment, references: list[Reference]) -> list[Reference]:
    connected = reference_from("create-graph", base.again("create-graph", "sink"))
    if connected.run.succeeded and agree(base, connected.experiment).is_equal:
        return references
    # Where nothing is left over from an earlier step, a cut is the snapshot under another name.
    snapshot, *others = references
    distinct = [other for other in others if not is_identical(base.run, other.run)]
    doubted = [reference.doubted(Doubt(USES_A_GRADIENT)) for reference in (snapshot, *distinct)]
    return [*doubted, connected.doubted(Doubt(KEEPS_A_GRADIENT))]


READINGS = StaleGraphReadings()
