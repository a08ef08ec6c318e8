"""The readings that the probe can follow by itself, without rewriting the program."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from ...probe.protocol import Aid, Fault
from ..comparing.agreement import agree
from ..comparing.compare import is_identical
from ..comparing.pairs import Scope
from ..running.experiments import STALE_KINDS, Experiment
from ..running.runs import Run
from .readings import FINITE_DIFFERENCES
from .references import Doubt, Flaw, Reference, reference_from

LEGAL_AIDS = {"legal", "function-views", "expanded", "inference"}
MOST_CONSTANTS = 3
WITH_LOSSES = Scope(losses=True)
USES_A_GRADIENT = (
    "the loss is computed from a gradient that has no graph: pass `create_graph=True` where that is taken to train "
    "through it, or `retain_graph=True` to keep it constant"
)
KEEPS_A_GRADIENT = "the gradient may be meant as a constant, as it is for an adversarial input"
LOSES_A_GRADIENT = "training depends on a value that leaves the graph, so detaching it may lose a gradient"
MAY_BE_A_TARGET = "the value that leaves the graph may be meant as a constant, such as a target or a weight"


def aided_references(base: Experiment) -> list[Reference]:
    """`base` has only the aids without which the program would crash."""
    if "loose" in base.setup.aids:
        return [reference_from(FINITE_DIFFERENCES, base)]
    references = [reference_from(_base_name(base), base)]
    stale = _stale_faults(base.run)
    if stale:
        references.append(_cut(base))
    if any(fault["sites"].get("outdated") for fault in stale):
        references.append(reference_from("replay", base.varied("replay")))
    if base.run.succeeded and _may_lack_create_graph(base.run):
        references = _with_create_graph(base, references)
    if base.run.succeeded and "sink" in base.setup.aids:
        references = _with_reconnection(base, references)
    return references


def mixed_references(base: Experiment) -> Iterator[Reference]:
    """Each fault of a program may need a reading of its own."""
    stale = _stale_faults(base.run)
    if len(stale) < 2 or "loose" in base.setup.aids:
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
    return [fault for fault in run.faults if fault["kind"] in STALE_KINDS]


def _base_name(base: Experiment) -> str:
    if base.setup.aids & LEGAL_AIDS:
        return "legal-write"
    if "sink" in base.setup.aids:
        return "sink"
    eager_faults = [f for f in base.run.faults if not f["kind"].startswith("compiled") and not f["facts"].get("silent")]
    return "eager" if base.run.compiled and not eager_faults else "snapshot"


def _cut(base: Experiment) -> Reference:
    """A cut begins once a value is spent. A value that is meant as a constant is one at its first backward too."""
    cut = reference_from("cut", base.varied("cut"))
    constants = frozenset(objection["constant"] for objection in cut.run.objections if objection["constant"])
    if not constants:
        return cut
    return reference_from("cut", cut.experiment.varied(constants=constants)).doubted(*cut.doubts)


def _may_lack_create_graph(run: Run) -> bool:
    """Whether a graph is used twice in one step, by a program that looks at gradients. `create_graph` retains too."""
    spent = (fault["facts"] for fault in run.faults if fault["kind"] == "spent")
    # A loop that takes a gradient for each term of one loss makes its earlier terms look like carried state.
    is_used_twice = any(facts.get("by_grad") or not facts.get("carried") for facts in spent)
    return is_used_twice and any(record["reads_gradients"] for record in run.records.values())


def _with_create_graph(base: Experiment, references: list[Reference]) -> list[Reference]:
    connected = reference_from("create-graph", base.again("connect", "sink"))
    if connected.run.succeeded and agree(base, connected.experiment).is_equal:
        return references
    # Where nothing is left over from an earlier step, a cut is the snapshot under another name.
    distinct = [references[0], *(each for each in references[1:] if not is_identical(base.run, each.run))]
    doubted = [reference.doubted(Doubt(USES_A_GRADIENT)) for reference in distinct]
    return [*doubted, connected.doubted(Doubt(KEEPS_A_GRADIENT))]


def _with_reconnection(base: Experiment, references: list[Reference]) -> list[Reference]:
    """Disturbs the values that leave the graph, to see whether training depends on them."""
    steady, shaken = base.run, base.again("shake").run
    if not (shaken.succeeded and is_identical(steady, shaken, WITH_LOSSES)) and base.again("double").run.succeeded:
        # A disturbance that is small enough changes no `argmax` and no sample, through which no gradient could flow.
        steady, shaken = base.again("double").run, base.again("double", "shake").run
    if shaken.succeeded and is_identical(steady, shaken, WITH_LOSSES):
        return references
    by_slope = reference_from(FINITE_DIFFERENCES, base)
    if shaken.succeeded and is_identical(steady, shaken):
        flaw = Flaw("accounting", "a term of the loss is computed outside torch, and detaching it loses its gradient")
    elif any(fault["facts"].get("starves") for fault in base.run.faults):
        flaw = Flaw("accounting", "detaching the value that leaves the graph leaves an optimizer's weight untrained")
    else:
        doubted = [reference.doubted(Doubt(LOSES_A_GRADIENT)) for reference in references]
        return [*doubted, by_slope.doubted(Doubt(MAY_BE_A_TARGET))]
    return [*(replace(reference, flaw=reference.flaw or flaw) for reference in references), by_slope]
