"""The readings of an old graph that aids can follow: keep it, cut it off, replay it, or create it."""

from collections.abc import Iterator
from itertools import combinations

from ...probe.protocol import Aid, Fault
from ...verification.comparing.agreement import agree
from ...verification.comparing.compare import is_identical
from ...verification.oracles.oracle import Oracle, Rival
from ...verification.oracles.references import Doubt, Reference, reference_from
from ...verification.running.experiments import Experiment
from ...verification.running.runs import Run
from ..rewriting import MOST_FINDINGS, findings_of
from . import rivals
from .rule import OLD_GRAPHS, SPENT

MOST_CONSTANTS = 3
USES_A_GRADIENT = (
    "the loss is computed from a gradient that has no graph: pass `create_graph=True` where that is taken to train "
    "through it, or `retain_graph=True` to keep it constant"
)
KEEPS_A_GRADIENT = "the gradient may be meant as a constant, as it is for an adversarial input"


class StaleGraphOracle(Oracle):
    def references(self, base: Experiment, known: list[Reference]) -> list[Reference]:
        references = list(known)
        stale = _stale_faults(base.run)
        if stale:
            references.append(_cut(base))
        if any(fault["sites"].get("outdated") for fault in stale):
            references.append(reference_from("replay", base.varied("replay")))
        if base.run.succeeded and _may_lack_create_graph(base.run):
            return _with_create_graph(base, references)
        return references

    def mixed_references(self, base: Experiment) -> Iterator[Reference]:
        return _mixed(base)

    def rivals(self, base: Experiment, known: list[Reference]) -> Iterator[Rival]:
        stale = [finding for finding in findings_of(base) if finding.kind in OLD_GRAPHS]
        carried = [finding for finding in stale if finding.facts.get("carried")][:MOST_FINDINGS]
        shared = [finding for finding in stale if not finding.facts.get("carried")]
        yield from rivals.resets(base, known, carried)
        yield from rivals.copies(base, carried)
        yield from rivals.accounts(base, shared)
        yield from rivals.sums(base, shared)


def _mixed(base: Experiment) -> Iterator[Reference]:
    """Each fault of a program may need a reading of its own."""
    stale = _stale_faults(base.run)
    if len(stale) < 2:
        return
    can_replay = any(fault["sites"].get("outdated") for fault in stale)
    is_carried = [bool(fault["facts"].get("carried")) for fault in stale]
    state: list[Aid] = ["cut-state"] if any(is_carried) else []
    if can_replay:
        yield reference_from("replay,cut", base.varied("cut", "replay"))
    if can_replay and state and not all(is_carried):
        yield reference_from("replay,cut", base.varied(*state, "replay"))
    values = [fault["facts"]["constant"] for fault in stale if not fault["facts"].get("carried")]
    values = list(dict.fromkeys(values))[:MOST_CONSTANTS]
    for size in range(1, len(values) + bool(state)):
        for constants in map(frozenset, combinations(values, size)):
            yield reference_from("snapshot,cut", base.varied(*state, constants=constants))
            if can_replay:
                yield reference_from("replay,cut", base.varied(*state, "replay", constants=constants))


def _stale_faults(run: Run) -> list[Fault]:
    return [fault for fault in run.faults if fault["kind"] in OLD_GRAPHS]


def _cut(base: Experiment) -> Reference:
    """A cut begins once a value is spent. A value that is meant as a constant is one at its first backward too."""
    cut = reference_from("cut", base.varied("cut"))
    constants = frozenset(objection["constant"] for objection in cut.run.objections if objection["constant"])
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
    distinct = [references[0], *(each for each in references[1:] if not is_identical(base.run, each.run))]
    doubted = [reference.doubted(Doubt(USES_A_GRADIENT)) for reference in distinct]
    return [*doubted, connected.doubted(Doubt(KEEPS_A_GRADIENT))]


ORACLE = StaleGraphOracle()
