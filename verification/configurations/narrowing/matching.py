"""Finds, for each value of a traced step, the values of the other run that are equal to it.

The two may compute in other ways, so nothing is paired by its place or its operation. What one run has in one tensor,
the other may have in several: one for each micro-batch, each rank, or each of `q`, `k` and `v`. So each value also
takes part in the *unions* that it may belong to, whose sums are those of their members added up.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ....probe.comparing.format import Dataflow, Operation, Value
from ....probe.protocol import Stack

# Random errors average out over the elements of a sum. This share of them is taken to point the same way.
COHERENT = 0.05
# Of the size of a tensor's elements: the least that counts as their spread, and what adding them up may lose.
LEAST_SPREAD = 1e-3
CANCELLATION = 1e-12


@dataclass(eq=False)
class Node:
    """A value of one process, with the operation that gave it."""

    order: int
    value: Value
    operation: Operation
    stack: Stack
    inputs: list["Node"]
    has_weights: bool  # whether it is computed from any
    site: Hashable  # the same in each micro-batch, and on each rank
    turn: int  # how often its site has run since the last backward
    users: list["Node"] = field(default_factory=list)
    unions: list["Union"] = field(default_factory=list)
    is_apart: bool = False  # whether the other run has nothing equal to it

    @property
    def call(self) -> Hashable:
        return self.site, self.turn

    @property
    def is_known(self) -> bool:
        """Zeros are equal to any others, and so tell nothing."""
        return bool(self.value["sums"] and self.value["sums"][0])

    @property
    def is_computed(self) -> bool:
        return self.value["kind"] in ("result", "view")

    @property
    def source(self) -> "Node":
        """Past the views that only rearrange it."""
        node = self
        while node.value["kind"] == "view" and node.inputs:
            node = node.inputs[0]
        return node


@dataclass(eq=False)
class Union:
    nodes: list[Node]
    partners: list["Union"] = field(default_factory=list)

    def _total(self, of: Callable[[Value], list[float]]) -> list[float]:
        return [sum(column) for column in zip(*filter(None, (of(node.value) for node in self.nodes)), strict=False)]

    @cached_property
    def sums(self) -> list[float]:
        return self._total(lambda value: value["sums"])

    @cached_property
    def live_sums(self) -> list[float]:
        is_known = all(node.value["live_sums"] for node in self.nodes)
        return self._total(lambda value: value["live_sums"]) if is_known else []

    @cached_property
    def gradient(self) -> list[float]:
        return self._total(lambda value: value["gradient"])

    @cached_property
    def is_scalar(self) -> bool:
        return all(node.value["is_scalar"] for node in self.nodes)


class Flow:
    """The traced step of one run, over all its ranks."""

    def __init__(self, dataflows: Sequence[Dataflow]) -> None:
        self.dataflows = dataflows
        self.ranks = [_nodes(dataflow) for dataflow in dataflows]
        self.unions = _unions(self.ranks)

    def operations(self) -> Iterator[tuple[Operation, Stack]]:
        """Those of the first rank."""
        dataflow = self.dataflows[0]
        return ((operation, dataflow["stacks"][operation["stack"]]) for operation in dataflow["operations"])

    def backwards(self, rank: int) -> list[tuple[Operation, Stack]]:
        """Those whose gradients the step consumes."""
        dataflow = self.dataflows[rank]
        found = []
        for operation in dataflow["operations"]:
            if operation["adds"] == "afresh":
                found.clear()
            if operation["adds"]:
                found.append((operation, dataflow["stacks"][operation["stack"]]))
        return found

    def losses(self, rank: int) -> list[Node]:
        return [self.ranks[rank][index] for backward, _ in self.backwards(rank) for index in backward["inputs"]]

    def cleared_losses(self) -> set[Node]:
        """Of the first rank: those that reach the step's weights, and whose gradients are cleared before it."""
        reaching = (operation for operation, _ in self.operations() if operation["adds"])
        return {self.ranks[0][index] for backward in reaching for index in backward["inputs"]} - set(self.losses(0))

    @cached_property
    def by_call(self) -> dict[Hashable, Node]:
        """Those of the first rank, from its first micro-batch."""
        return {node.call: node for node in reversed(self.ranks[0])}

    @cached_property
    def calls(self) -> set[Hashable]:
        return {call_of(operation, stack) for operation, stack in self.operations()}


def call_of(operation: Operation, stack: Stack) -> Hashable:
    """What is the same where two runs do the same."""
    return tuple(map(tuple, stack[:1])), operation["name"]


def _nodes(dataflow: Dataflow) -> list[Node]:
    nodes: list[Node] = []
    turns: Counter[Hashable] = Counter()
    for order, value in enumerate(dataflow["values"]):
        operation = dataflow["operations"][value["operation"]]
        stack = dataflow["stacks"][operation["stack"]]
        is_computed = value["kind"] in ("result", "view")
        inputs = [nodes[index] for index in operation["inputs"]] if is_computed else []
        has_weights = value["kind"] == "weight" or value["requires_grad"] or any(each.has_weights for each in inputs)
        site = (tuple(map(tuple, stack)), operation["name"], operation["module"], value["kind"], value["position"])
        turns[site, operation["backwards"]] += 1
        node = Node(order, value, operation, stack, inputs, has_weights, site, turns[site, operation["backwards"]])
        for each in inputs:
            each.users.append(node)
        nodes.append(node)
    return nodes


def _unions(ranks: list[list[Node]]) -> list[Union]:
    members: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for rank, nodes in enumerate(ranks):
        for node in (node for node in nodes if node.is_known):
            keys = [node.call, node.site]
            if len(node.inputs) > 1 and node.inputs[1].source.value["kind"] == "weight":
                # Layers that get the same input may be one layer in the other run.
                keys.append((node.operation["name"], node.inputs[0].source.call))
            members[rank, node.order].append(node)
            for key in keys:
                members["of a rank", rank, key].append(node)
                members["of all", key].append(node)
        # The micro-batches of the data may come from anywhere, and meet only where they are used.
        for node in (node for node in nodes if node.has_weights):
            for position, operand in enumerate(each.source for each in node.inputs):
                if operand.is_known and not operand.has_weights:
                    members["used on a rank", rank, node.call, position].append(operand)
                    members["used", node.call, position].append(operand)

    unions = [Union(list(nodes)) for nodes in dict.fromkeys(tuple(dict.fromkeys(each)) for each in members.values())]
    for union in unions:
        for node in union.nodes:
            node.unions.append(union)
    return unions


def match(first: Flow, second: Flow, tolerance: float, of_scalars: float) -> None:
    """Fills in `partners` and `is_apart`."""
    entries = sorted(_entries(second), key=lambda entry: entry[0])
    sizes = [size for size, _, _ in entries]
    for size, sums, union in _entries(first):
        near = entries[bisect_left(sizes, size * (1 - tolerance)) : bisect_right(sizes, size * (1 + tolerance))]
        for _, other_sums, other in near:
            allowed = of_scalars if union.is_scalar else tolerance
            if len(sums) == len(other_sums) and _are_equal(sums, other_sums, allowed):
                union.partners.append(other)
                other.partners.append(union)

    for node in (node for flow in (first, second) for nodes in flow.ranks for node in nodes):
        if node.is_known:
            node.is_apart = not any(union.partners for union in node.unions)
        else:
            node.is_apart = any(each.is_apart for each in node.inputs)


def _entries(flow: Flow) -> Iterator[tuple[float, list[float], Union]]:
    """Each way in which a union may equal another, after its norm."""
    for union in flow.unions:
        if union.is_scalar:
            # The losses of micro-batches and of ranks are added up, or averaged.
            for number in {union.sums[1], union.sums[1] / len(union.nodes)}:
                yield abs(number), [number], union
            continue
        yield math.sqrt(union.sums[2]), union.sums, union
        if union.live_sums and union.live_sums[0] > 0:
            # These leave out the padding, of which one large batch has more.
            yield math.sqrt(union.live_sums[2]), union.live_sums, union


def _are_equal(ours: list[float], theirs: list[float], tolerance: float) -> bool:
    if len(ours) == 1:
        return math.isclose(ours[0], theirs[0], rel_tol=tolerance)
    count = max(ours[0], theirs[0])
    slack = tolerance * (count**-0.5 + COHERENT)
    if any(abs(one - other) > 4 * slack * count for one, other in zip(ours[4:], theirs[4:], strict=True)):
        return False
    # By the spread, and not by the norm: a change of 1 matters in pressures of 1013 ± 4.
    size = math.sqrt(ours[2] / count)
    moments = _moments(ours, count), _moments(theirs, count)
    spread = max(math.sqrt(max(moments[0][1], 0)), LEAST_SPREAD * size)
    return all(
        abs(one - other) <= power**2 * slack * spread**power + CANCELLATION * size**power
        for power, (one, other) in enumerate(zip(*moments, strict=True), 1)
    )


def _moments(sums: list[float], count: float) -> tuple[float, float, float]:
    """The mean, and the second and third moment about it."""
    mean, squares, cubes = (each / count for each in sums[1:4])
    return mean, squares - mean**2, cubes - 3 * mean * squares + 2 * mean**3


def have_equal_gradients(ours: Union, theirs: Union, tolerance: float) -> bool:
    """By products with features of the value, which add up also where several ranks have the same value."""
    gradients = [union.gradient or [0.0] * 4 for union in (ours, theirs)]
    if any(math.isnan(gradient[0]) for gradient in gradients):
        # The value was overwritten before its gradient came.
        return True
    if ours.is_scalar:
        return math.isclose(gradients[0][1], gradients[1][1], rel_tol=tolerance)
    norm = math.sqrt(max(gradient[0] for gradient in gradients))
    scales = (math.sqrt(ours.sums[2] / ours.sums[0]), 1.0, 1.0)
    products = zip(gradients[0][1:], gradients[1][1:], scales, strict=True)
    return all(abs(one - other) <= tolerance * (norm * scale + abs(one)) for one, other, scale in products)
