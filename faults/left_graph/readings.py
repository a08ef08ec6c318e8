"""A value that leaves the graph is either a constant, or a path that finite differences can see."""

from collections.abc import Iterator
from dataclasses import replace

from ...verification.comparing.compare import TRAINING, is_identical
from ...verification.comparing.pairs import Scope
from ...verification.readings.family import Alternative, Readings
from ...verification.readings.names import FINITE_DIFFERENCES
from ...verification.readings.references import Doubt, Flaw, Reference, reference_from
from ...verification.readings.slopes import is_flat
from ...verification.running.experiments import Experiment
from ...verification.running.runs import Run
from .rule import GRAD_MODE_OFF, NO_GRAPH, SKIP, ZERO

WITH_LOSSES = Scope(losses=True)
LOSES_A_GRADIENT = "training depends on a value that leaves the graph, so detaching it may lose a gradient"
MAY_BE_A_TARGET = "the value that leaves the graph may be meant as a constant, such as a target or a weight"
CONSTANT_LOSS = "the loss is a constant on some batches, and skipping the step differs from a zero gradient"
TERM_OUTSIDE_TORCH = "a term of the loss is computed outside torch, and detaching it loses its gradient"
STARVES_A_WEIGHT = "detaching the value that leaves the graph leaves an optimizer's weight untrained"


class LeftGraphReadings(Readings):
    def sole_reference(self, base: Experiment) -> Reference | None:
        """A run that passes over a backward has the right losses, and lacks that backward's gradients."""
        if "pass-constant-loss" in base.setup.interventions and not _only_lacks_grad_mode(base.run):
            return reference_from(FINITE_DIFFERENCES, base)
        return None

    def base_name(self, base: Experiment) -> str | None:
        if _only_lacks_grad_mode(base.run):
            return "enable-grad"
        return "sink" if "sink" in base.setup.interventions else None

    def references(self, base: Experiment, known: list[Reference], everything: bool) -> list[Reference]:
        if base.run.succeeded and "sink" in base.setup.interventions:
            return _with_reconnection(base, known)
        return known

    def alternatives(self, base: Experiment, known: list[Reference], everything: bool) -> Iterator[Alternative]:
        """A loss that does not depend on the weights has no path to reconnect."""
        if base.run.suggested(SKIP) and base.run.has_gradient and is_flat(base):
            for name, other in ((SKIP, ZERO), (ZERO, SKIP)):
                doubts = (Doubt(CONSTANT_LOSS, other),)
                yield Alternative(name, base.run.suggested(name), doubts, replaces=frozenset({"pass-constant-loss"}))


def _only_lacks_grad_mode(run: Run) -> bool:
    """Whether every backward ran, though some on shadows."""
    kinds = {fault["kind"] for fault in run.faults}
    return GRAD_MODE_OFF in kinds and NO_GRAPH not in kinds


def _with_reconnection(base: Experiment, references: list[Reference]) -> list[Reference]:
    """Disturbs the values that leave the graph, to see whether training depends on them."""
    steady = base.run
    disturbed = base.again("disturb-sinks").run
    if not _is_unaffected(steady, disturbed, WITH_LOSSES):
        # A disturbance that is small enough changes no `argmax` and no sample,
        # through which no gradient could flow.
        wide = base.again("float64").run
        if wide.succeeded:
            steady = wide
            disturbed = base.again("float64", "disturb-sinks").run
    if _is_unaffected(steady, disturbed, WITH_LOSSES):
        return references

    by_slope = reference_from(FINITE_DIFFERENCES, base)
    if _is_unaffected(steady, disturbed, TRAINING):
        # The loss has changed, and its gradients have not.
        flaw = Flaw("accounting", TERM_OUTSIDE_TORCH)
    elif any(fault["facts"].get("starves") for fault in base.run.faults):
        flaw = Flaw("accounting", STARVES_A_WEIGHT)
    else:
        doubted = [reference.doubted(Doubt(LOSES_A_GRADIENT)) for reference in references]
        return [*doubted, by_slope.doubted(Doubt(MAY_BE_A_TARGET))]
    flawed = [replace(reference, flaw=reference.flaw or flaw) for reference in references]
    return [*flawed, by_slope]


def _is_unaffected(steady: Run, disturbed: Run, scope: Scope) -> bool:
    return disturbed.succeeded and is_identical(steady, disturbed, scope)


READINGS = LeftGraphReadings()
