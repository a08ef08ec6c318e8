"""Runs a backward as the reading says, reports stale graphs, and notes what speaks against the reading."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.observer import BackwardCall, Call, Observer, Trace
from ...probe.protocol import Fault, Kind, Place, Role, Site, SiteRole
from ...probe.recording import holders
from ...probe.recording.graph import Graph
from ...probe.recording.recorder import RunBackward
from ...probe.torch_api import Node
from ...probe.tracing.fault_log import extend
from ...probe.tracing.history import Mark, Operation, before, between, mark_behind, node_of, sites
from ...probe.tracing.ledger import Contribution
from ..overwritten.rule import OVERWRITTEN
from ..overwritten.watch import Snapshots
from .cuts import Cuts, constant_key
from .factors import Factors
from .growth import Growth
from .replay import Replay, Unrepeatable, recipe
from .rule import SPENT, STALE
from .staleness import Staleness, union

MOST_EDGES = 2000
SECOND_BACKWARD = "Trying to backward through the graph a second time"


class Backwards(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.intended = trace.plan["intended"]
        self.snapshots = trace.observer(Snapshots)
        self.previous: Operation | None = None  # the last backward
        self.cuts = Cuts(trace.plan, self.history, self.faults, self.ledger)
        is_cutting = "cut" in self.aids or bool(trace.plan["constants"])
        self.factors = Factors(self.history, self.faults, is_cutting)
        self.growth = Growth(self.faults)
        self.retained = False  # whether the program itself kept the previous graph
        self.differentiated: set[places.Frames] = set()
        self.faults_placed = 0  # how many have had their parameters noted
        # Edges towards dead nodes: the parent's leaves, the child's, and the expressions that passed the child on.
        self.edges: list[tuple[Fault, Contribution, int, int, list[Site]]] = []

    def on_call(self, call: Call) -> None:
        if self.cuts.is_routine_reader(call.operation):
            call.set_arguments(*self.cuts.shed(call.operation, (call.args, call.kwargs)))

    def before_operation(self, call: Call) -> None:
        if call.is_tracked and "replay" in self.aids:
            call.operation.recipe = recipe(call.function, call.args, call.kwargs)

    def on_operation(self, call: Call) -> None:
        operation = call.operation
        if "replay" in self.aids and not operation.is_view:
            self.history.pass_on_weights(operation, call.inputs, call.results)
        if operation.recipe is not None:
            operation.recipe.shapes.extend(result.shape for result in call.results)

    def run_backward(self, backward: BackwardCall, run: RunBackward) -> Any:
        return self._run(run, backward.roots, backward.retains_graph, backward.graph, backward.accumulates)

    def _run(self, run: RunBackward, roots: Any, retain: bool, graph: Graph, accumulates: bool) -> Any:
        backward = Operation("backward" if accumulates else "grad", places.here())
        is_meant_to_fail = bool(self.intended) and places.key(backward.frames) in self.intended
        with torch_api.unobserved():
            for root in roots:
                self.history.mark(getattr(root, "grad_fn", None), backward)
            found = Staleness(graph, self.ledger)
            if is_meant_to_fail and found.any_freed:
                raise RuntimeError(SECOND_BACKWARD)
            cut = self.cuts.choose(found, backward)
            rest = Staleness(graph.without(cut), self.ledger) if cut else found
            contribution = Contribution(backward, union(found.reach, graph.roots))
            self.cuts.note(found, rest, cut, contribution)
            self._doubt_old_weights(rest, contribution)
            if "retain" in self.aids:
                self.factors.note(found, contribution)
            # A replay leaves nothing to report, yet the backward is no less at fault.
            contribution.faulty = "replay" in self.aids and bool(found.cause)
            self._note_repeats(found, cut, contribution, roots)
            self.growth.note(rest, backward)
            hooks = [node.register_prehook(_no_gradients) for node in cut]
        if "replay" in self.aids:
            roots = self._replayed(roots, rest)
        stale_before = max((cause.clock for cause in found.cause.values()), default=0)
        try:
            with self.snapshots.during(backward, stale_before, is_meant_to_fail):
                result = run(roots, retain or "retain" in self.aids)
        finally:
            for hook in hooks:
                hook.remove()
        with torch_api.unobserved():
            if found.any_freed or self.snapshots.step_overwrote is not None:
                self._report(found, contribution)
            self._note_reach(found, contribution)
            self._settle(found, contribution, retain, accumulates)
        return result

    def _note_reach(self, found: Staleness, contribution: Contribution) -> None:
        """Notes the leaves behind the faults that are new. One that was seen before the backward may reach any."""
        new = self.faults.record["faults"][self.faults_placed :]
        self.faults_placed += len(new)
        if any(fault["kind"] != OVERWRITTEN for fault in new):
            self.ledger.behind_faults |= contribution.leaves
        elif new:
            savers = (node for node, mark in found.marks.items() if mark.operation in self.snapshots.savers)
            self.ledger.behind_faults |= union(found.reach, savers) or contribution.leaves

    def _settle(self, found: Staleness, contribution: Contribution, retain: bool, accumulates: bool) -> None:
        for mark in found.marks.values():
            mark.visit = mark.visit or contribution.backward
            mark.freed = mark.freed or (None if retain else contribution.backward)
        # Call paths are shared, and their identities are far quicker to hash.
        paths = {id(mark.operation.frames): mark.operation.frames for mark in found.marks.values()}
        self.differentiated.update(paths.values())
        if accumulates:
            self.ledger.add(contribution)
        else:
            self.ledger.hand_over(contribution)
        if "retain" in self.aids:
            _note_holders()
        self.previous, self.retained = contribution.backward, retain

    def _replayed(self, roots: Any, found: Staleness) -> Any:
        try:
            return Replay(found, self.faults).roots(roots)
        except Unrepeatable as error:
            self.faults.give_up(str(error))
            return roots

    def _doubt_old_weights(self, found: Staleness, contribution: Contribution) -> None:
        at = f"the backward at {places.describe(contribution.backward.frames)}"

        def evaluated_afresh(name: str) -> None:
            reason = f"the loss also evaluates `{name}` afresh, so its old value may be meant as a constant"
            self.faults.doubt(reason, "cut")

        def sent_through_old_graph(name: str) -> None:
            self.faults.misaccount(f"{at} sends `{name}` a gradient through a graph older than its last step")

        if old := union(found.old, found.graph.roots):
            if "replay" in self.aids:
                contribution.objections.append((found.reused_weights(), evaluated_afresh))
            elif found.cause:
                contribution.objections.append((old, sent_through_old_graph))

    def _note_repeats(self, found: Staleness, cut: Collection[Node], contribution: Contribution, roots: Any) -> None:
        """Finds earlier losses inside this one, unless they are all that is cut off, as from a running total."""
        if len(roots) == 1 and isinstance(roots[0], torch.Tensor) and roots[0].numel() == 1:
            contribution.loss = mark_behind(roots[0])
        if not found.any_freed:
            return
        losses = {earlier.loss: earlier for earlier in self.ledger.waiting() if earlier.loss}
        cut_marks = {found.marks[node] for node in cut}
        if not (cut_marks and cut_marks <= losses.keys()):
            contribution.repeats = [losses[mark] for mark in found.marks.values() if mark in losses and mark.freed]

    def _report(self, found: Staleness, contribution: Contribution) -> None:
        contribution.faulty, backward = True, contribution.backward
        outdated = {m.operation.frames: None for node, m in found.marks.items() if found.old[node] and m.outdated}
        outdated_sites = [Site(place=p, layout="tensor") for frames in outdated for p in places.resolve(frames)]
        for parent, child in found.frontier():
            mark, cause = found.marks[child], found.cause[child]
            use = backward if parent is None else found.marks[parent].operation
            is_carried = self.history.has_run_since(mark.operation, cause)
            # The newest state may not have reached the last loss, as an LSTM's does not.
            is_spent = self.previous is not None and mark.operation.clock < self.previous.clock
            kind = SPENT if found.any_freed or (is_carried and is_spent) else STALE
            is_new = (kind, (backward.frames[:1], mark.operation.frames[:1])) not in self.faults.known
            fault = self.report_edge(kind, mark, cause, use, backward)
            if is_new:
                fault["facts"] |= {
                    "carried": is_carried,
                    "constant": constant_key(backward, mark.operation),
                    "freed": found.any_freed,
                    "by_grad": cause.name == "grad",
                    "silent": not (found.any_freed or self.snapshots.step_overwrote),
                }
                extend(fault, "outdated", outdated_sites[:MOST_EDGES])
                self._note_edges(found, fault, contribution)
                if is_carried:
                    fault["facts"]["feeders"] = _feeders(found, child)

    def report_edge(self, kind: Kind, mark: Mark, cause: Operation, use: Operation, backward: Operation) -> Fault:
        stacks: dict[Role, places.Frames] = {"made": mark.operation.frames, "used": use.frames, "read": backward.frames}
        stacks["stepped" if cause.name == "step" else "spent"] = cause.frames
        if spender := mark.visit or (self.previous if kind == SPENT else None):
            stacks.setdefault("spent", spender.frames)
        reads = between(mark.reads, cause.clock, use.clock, most=10_000)
        found: dict[SiteRole, list[Site]] = {"reads": sites(reads), "stores": sites(before(mark.reads, cause.clock))}
        fault = self.faults.add(
            kind, (backward.frames[:1], mark.operation.frames[:1]), stacks, found, {"user": use.name}
        )
        known = fault["facts"].setdefault("holders", [])
        known += [holder for holder in mark.holders if holder not in known and len(known) < 64]
        return fault

    def _note_edges(self, found: Staleness, fault: Fault, contribution: Contribution) -> None:
        edges = (
            (parent, child)
            for parent in reversed(found.graph.nodes)
            for child in found.graph.children[parent]
            if child in found.leads_to_dead and found.reach[child] != found.reach[parent]
        )
        for parent, child in islice(edges, MOST_EDGES):
            reads = sites(before(found.marks[child].reads, found.marks[parent].operation.clock, most=4))
            self.edges.append((fault, contribution, found.reach[parent], found.reach[child], reads))

    def finish(self) -> None:
        self.cuts.finish()
        self.factors.finish()
        for frames in self.differentiated:
            for path, line, _, end_line, _ in places.resolve(frames):
                self.faults.record["differentiated"].setdefault(path, []).extend(range(line, end_line + 1))
        # Names the expressions behind which every gradient was thrown away.
        for fault, contribution, parent, child, reads in self.edges:
            if parent & contribution.consumed and not child & contribution.consumed:
                extend(fault, "discarded", reads)


def _no_gradients(gradients: tuple[torch.Tensor | None, ...]) -> tuple[None, ...]:
    return (None,) * len(gradients)


def _live() -> Iterator[tuple[Place, holders.Route]]:
    """How the code around this backward could name each tensor."""
    for frame, place in zip(places.user_frames(), places.resolve(places.here())):
        yield from ((place, route) for route in holders.routes(frame))


def _note_holders() -> None:
    """In case a tensor turns out stale."""
    for place, route in _live():
        expression, tensor = route[-1]
        mark = mark_behind(tensor)
        if mark is not None and len(mark.holders) < 16:
            mark.holders += ((place, expression, holders.detaching_calls(route)),)


def _feeders(found: Staleness, stale: Node) -> list[tuple[Place, str]]:
    """State behind a stale value that is computed from its own past. Left attached, its graph grows at every step."""
    behind = {stale}
    for node in reversed(found.graph.nodes):
        behind.update(found.graph.children[node] if node in behind else ())
    behind -= {child for _, child in found.frontier()}
    earlier = {holder[:2]: node for node in behind if node in found.marks for holder in found.marks[node].holders}
    return [
        (place, expression)
        for place, (*_, (expression, tensor)) in (_live() if earlier else ())
        if (node := earlier.get((place, expression))) not in (None, node_of(tensor))
        and node in Graph([tensor]).children
    ]


OBSERVER = Backwards
