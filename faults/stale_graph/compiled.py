"""Finds the stale graphs that only compiled code runs into. A compiled call is one node, with all inputs and results.

    first, second = compiled(x)
    first.backward()
    second.backward()   # the same node again, though the eager graphs have nothing in common

The observed run is eager, so it has to work out where that would have happened.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...probe import places, torch_api
from ...probe.log.graph import Graph
from ...probe.log.history import Mark, Operation, mark_behind, mark_of
from ...probe.observer import Call, Trace
from ...probe.protocol import Fault
from ...probe.vocabulary import Kind
from .rule import COMPILED_SPENT

ReportEdge = Callable[[Kind, Mark, Operation, Operation, Operation], Fault]


class CompiledNodes:
    def __init__(self, trace: Trace, report_edge: ReportEdge) -> None:
        self.history = trace.history
        self.record = trace.recorder.record
        self.report_edge = report_edge

    def check_inputs(self, call: Call) -> None:
        """The backward of compiled code runs into every input's graph, needed by the loss or not."""
        previous = self.history.last_backward
        if previous is None or not self.history.compiled_calls:
            return
        for tensor in call.inputs:
            mark = mark_behind(tensor)
            if mark is None or mark.operation.clock >= previous.clock:
                continue
            marks = filter(None, map(mark_of, Graph([tensor]).nodes))
            spenders = [behind.freed for behind in marks if behind.freed]
            if spenders:
                last = spenders[-1]
                fault = self.report_edge(COMPILED_SPENT, mark, last, call.operation, last)
                fault["facts"]["carried"] = True

    def check_loss(self, roots: Any) -> None:
        """A loss from before the last backward may be another result of the call that this has spent."""
        previous = self.history.last_backward
        if previous is None or self.history.was_retained or not self.record["compiled"]:
            return
        with torch_api.unobserved():
            mark = mark_of(getattr(roots[0], "grad_fn", None))
        if mark is not None and mark.operation.clock < previous.clock:
            backward = Operation("backward", places.here())
            fault = self.report_edge(COMPILED_SPENT, mark, previous, backward, backward)
            fault["facts"]["freed"] = True
