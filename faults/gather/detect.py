"""Follows what a collective brings from the other ranks, to see whether it reaches the loss.

    dist.all_gather(parts, features)        # `parts` have no graph
    parts[rank] = features                  # this rank's has one again
    loss = contrast(features, torch.cat(parts))

It exchanges nothing with the other ranks. Whether a custom Function's backward is right is for the reference to show.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...probe import places, torch_api
from ...probe.log.graph import Graph, is_leaf, leaf_of, walk
from ...probe.log.history import node_of, tensors_in
from ...probe.log.ledger import indices_in
from ...probe.log.taints import Taints
from ...probe.log.terms import paths_to_terms
from ...probe.observer import BackwardCall, Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.recording.recorder import RunBackward
from ...probe.torch_api import Node
from ...probe.torch_facts import DETACHING, JOINS, canonical, takes_only_form
from ...probe.tracing.fault_log import Suspicion
from ...probe.vocabulary import Fact, Role
from .collectives import MOVES, Collective, Sources, collective_of, ranks_of
from .functions import Glance, Sharing, name_of
from .interventions import Differentiable
from .rule import ALL_RANKS, OWN_PART_ONLY

MOST_EXCHANGES = 64  # between two backward passes
MOST_VALUES = 4
PRODUCT = "safegrad_product"  # in the metadata of a node that multiplies a number by the world size: the result
MAY_BE_MEANT = Suspicion("open", "the other ranks' values may be meant as constants")


@dataclass
class Exchange:
    """A call of a collective on a value with a graph, outside any custom Function."""

    frames: places.Frames
    source: torch_api.Reference
    # False for a value that the program has detached, until it puts the original among the gathered ones.
    wants_gradient: bool
    is_gather: bool
    is_under_no_grad: bool


class Collectives(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.wrappers: list[torch_api.Reference] = []
        self.sources = Sources()
        self.functions: dict[type, Sharing] = {}  # by the class of their nodes
        self.products: dict[str, list[float]] = {}  # for each suspect, the first losses times the world size
        self._begin_turn()

    def _begin_turn(self) -> None:
        """What was gathered before the last backward is a queue's, and nobody expects a gradient for it."""
        self.exchanges: list[Exchange] = []
        # Each exchange has a bit: on the values that come from it, and in the metadata of its source's node.
        self.taints = Taints()
        self.turn = object()

    def install(self, patches: Patches) -> None:
        self.hook = patches.hook
        torch_api.call_after(patches, DistributedDataParallel, "__init__", self.adopt)

    def adopt(self, thing: Any) -> None:
        if issubclass(type(thing), DistributedDataParallel):
            self.wrappers.append(torch_api.weakly(thing))

    def on_operation(self, call: Call) -> None:
        if not self.wrappers or torch_api.in_transform():
            return
        with torch_api.unobserved():
            self.sources.follow(call)
            collective = collective_of(call)
            if collective and torch_api.is_in_function_forward():
                self._note_function(collective, call.operation.frames)
            elif collective:
                self._note_exchange(collective, call.operation.frames)
            elif self.exchanges or self.functions:
                self._follow(call)

    def _note_function(self, collective: Collective, frames: places.Frames) -> None:
        function = torch_api.function_being_applied()
        backward = places.definition(function.backward) if function else ()
        # torch's own, such as that of SyncBatchNorm, are right.
        if function and backward and places.is_users(backward[0][0].co_filename):
            sharing = Sharing(function, frames, backward, collective.group, collective.is_gather)
            self.functions.setdefault(torch_api.node_class_of(function), sharing)

    def _note_exchange(self, collective: Collective, frames: places.Frames) -> None:
        source = self.sources.of(collective.given) if collective.is_gather else collective.given
        node = node_of(source)
        if node is None or len(self.exchanges) >= MOST_EXCHANGES:
            return
        if not self._is_averaged(node, ranks_of(collective.group)):
            return
        bit = 1 << len(self.exchanges)
        exchange = Exchange(
            frames,
            torch_api.weakly(source),
            wants_gradient=source is collective.given,
            is_gather=collective.is_gather,
            is_under_no_grad=not torch.is_grad_enabled(),
        )
        self.exchanges.append(exchange)
        node.metadata[self.turn] = node.metadata.get(self.turn, 0) | bit
        self.taints.add(collective.filled, bit)

    def _follow(self, call: Call) -> None:
        name = canonical(call.operation.name)
        is_times_ranks = name == "mul" and call.operation.is_scalar and torch_api.has_number_of_ranks(call.args)
        if is_times_ranks and (node := node_of(call.results[0])):
            node.metadata[PRODUCT] = call.results[0].detach().clone()

        mask = self.taints.of(call.inputs)
        if not mask or name in DETACHING or (takes_only_form(name) and name != "to"):
            return
        if name in JOINS or name in ("setitem", "copy"):
            for exchange in (self.exchanges[index] for index in indices_in(mask)):
                exchange.wants_gradient |= any(tensor is exchange.source() for tensor in call.inputs)
        if torch.is_grad_enabled() or name in MOVES or torch_api.is_in_function_forward():
            self.taints.add([each for each in (*call.results, *call.written) if each.is_floating_point()], mask)

    def run_backward(self, backward: BackwardCall, run: RunBackward) -> Any:
        if not backward.accumulates or not (self.exchanges or self.functions):
            return run(backward.roots, backward.retains_graph)
        graph = backward.graph
        with torch_api.unobserved():
            exchanges = list(self._in_loss(backward))
            glances = [Glance(node, self.functions[type(node)]) for node in graph.nodes if type(node) in self.functions]
            glances = [each for each in glances if self._is_averaged(each.node, ranks_of(each.sharing.group))]
        self._begin_turn()

        with contextlib.ExitStack() as hooks:
            for glance in glances if self.trace.is_live else ():
                hooks.enter_context(glance.node.register_prehook(self.hook(glance.begin)))
                hooks.enter_context(glance.node.register_hook(self.hook(glance.end)))
            result = run(backward.roots, backward.retains_graph)

        with torch_api.unobserved():
            for exchange in exchanges:
                self._report(places.key(exchange.frames), {"gathered": exchange.frames}, graph)
            for glance in glances:
                sharing = glance.sharing
                if not self.trace.is_live or glance.keeps_own_part():
                    self._report(
                        name_of(sharing.function), {"gathered": sharing.frames, "defined": sharing.backward}, graph
                    )
        return result

    def _in_loss(self, backward: BackwardCall) -> Iterator[Exchange]:
        graph = backward.graph
        reaching = self.taints.of(tensors_in(backward.roots))
        if not reaching:
            return
        in_graph, in_top = self._sources_among(graph.nodes), self._sources_among(_top_of(graph))
        for index, exchange in enumerate(self.exchanges):
            bit = 1 << index
            # `all_reduce(loss)` is there for the log. The gradient is then that of each rank's own loss, as usual.
            is_the_loss = in_top & bit and not exchange.is_gather
            # Keys that reach the loss only through `no_grad` are meant as constants.
            is_stopped = exchange.is_under_no_grad and not in_graph & bit
            if reaching & bit and exchange.wants_gradient and not is_the_loss and not is_stopped:
                yield exchange

    def _sources_among(self, nodes: Iterable[Node]) -> int:
        """The bits of the exchanges that were given the result of one of these nodes."""
        mask = 0
        for node in nodes:
            mask |= node.metadata.get(self.turn, 0)
        return mask

    def _is_averaged(self, top: Node, ranks: list[int]) -> bool:
        """Whether these ranks average the gradient of a weight behind the node. Those of a split model do not."""
        wrappers = (reference() for reference in self.wrappers)
        fitting = [each for each in wrappers if each is not None and ranks_of(each.process_group) == ranks]
        weights = {id(weight) for wrapper in fitting for weight in torch_api.weights_in(wrapper)}
        return len(ranks) > 1 and any(is_leaf(node) and id(leaf_of(node)) in weights for node in walk([top]))

    def _report(self, name: str, stacks: dict[Role, places.Frames], graph: Graph) -> None:
        products = [node.metadata[PRODUCT] for node in _top_of(graph) if PRODUCT in node.metadata]
        if products and self.trace.is_live:
            # Only the other ranks could tell whether they have the same loss.
            return
        values = self.products.setdefault(name, [])
        if len(values) < MOST_VALUES and products:
            values.append(sum(map(float, products)))
        facts: dict[Fact, Any] = {"value": values}
        stacks = {**stacks, "backward": places.here()}
        self.violations.add(OWN_PART_ONLY, (ALL_RANKS, name), stacks, None, facts, MAY_BE_MEANT)


def _top_of(graph: Graph) -> set[Node]:
    """The loss, its terms, and the sums and factors between them."""
    return {node for root in graph.roots for path in paths_to_terms(root) for node in path}


OBSERVERS = (Collectives, Differentiable)
