"""Gathers what is known of a crash in real training."""

from __future__ import annotations

from typing import Any, NamedTuple

from ... import places, torch_api
from ...failures import describe_failure
from ...protocol import Incident
from ...vocabulary import OTHER
from . import incidents
from .post_mortem import Backward, post_mortem
from .schedule import Schedule
from .steps import Steps
from .tracebacks import compiled_stack, without_probe


class FailedBackward(NamedTuple):
    """Without the exception, whose frames hold the graph. A program that tries a smaller batch needs that freed."""

    identity: tuple[int, str]
    incident: Incident


class Crashes:
    def __init__(self, schedule: Schedule, steps: torch_api.ByIdentity[Steps]) -> None:
        self.schedule = schedule
        self.steps = steps
        self.last_backward: FailedBackward | None = None  # unless another has succeeded since

    def note_failed_backward(self, error: Exception, roots: Any, previous: Backward, step: int) -> None:
        """Called while the program's frames and the graph are still alive."""
        # Of two nested backwards, the inner one has the graph that failed.
        if self._failed_in_backward(error):
            return
        incident = self._described(error, step)
        self.last_backward = incident and FailedBackward(_identity(error), incident)
        if incident and (failure := incident["failure"]):
            # The traceback does not reach the program's frames yet.
            failure["stack"] += places.resolve(places.here())
            incident["post_mortem"] = post_mortem(error, roots, previous, self.steps)

    def explain(self, error: BaseException, step: int) -> Incident | None:
        earlier = self._failed_in_backward(error)
        self.last_backward = None
        incident = self._described(error, step)
        without_probe(error)
        if incident and earlier:
            incident["post_mortem"] = earlier["post_mortem"]
        return incident and self._with_causes(incident)

    def explain_last_backward(self) -> Incident | None:
        failed, self.last_backward = self.last_backward, None
        return failed and self._with_causes(failed.incident)

    def _failed_in_backward(self, error: BaseException) -> Incident | None:
        failed = self.last_backward
        return failed.incident if failed and failed.identity == _identity(error) else None

    def _described(self, error: BaseException, step: int) -> Incident | None:
        failure = describe_failure(error, step, step)
        is_compiled = not self.schedule.can_trace
        is_compilers = failure["in_compiler"] and is_compiled
        if (failure["kind"] == OTHER and not is_compilers) or failure["origin"] in ("launcher", "peer"):
            return None
        inside = compiled_stack(error)
        return Incident(faults=[], failure=failure, is_compiled=is_compiled, compiled_stack=inside, post_mortem=None)

    def _with_causes(self, incident: Incident) -> Incident:
        stint, failure = self.schedule.stint, incident["failure"]
        if stint is None or failure is None:
            return incident
        stint.session.note_failure(failure)
        stint.review(is_last=True)
        return {**incident, "faults": incidents.causes(failure, stint.record), "compiled_stack": []}


def _identity(error: BaseException) -> tuple[int, str]:
    return id(error), str(error)
