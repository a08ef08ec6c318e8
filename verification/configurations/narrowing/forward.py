"""Finds the first operation of the forward pass whose result differs, and what it was given."""

from collections.abc import Iterator

from .matching import Flow, Node
from .spots import MOST_SPOTS, Cause, Flows, Location, Spot, behind, is_own, order_of, spot_of
from .update import writes


def in_forward(flows: Flows, trusts_scalars: bool) -> Location | None:
    """Two implementations may differ in many values, and meet again. Those that reach the loss apart are what matters.

    Within a loose tolerance, two losses may be equal by chance.
    """
    found = (_first_apart(flow, flows[1 - side], trusts_scalars) for side, flow in enumerate(flows))
    firsts = {side: node for side, node in enumerate(found) if node}
    if not firsts:
        return None
    # A value may equal an earlier one of the other run, as `x * 1` does. Its run then seems to part only later.
    for side, node in list(firsts.items()):
        twin, rival = flows[1 - side].by_call.get(node.call), firsts.get(1 - side)
        if twin and rival and twin.order > rival.order and rival.call in flows[side].by_call:
            del firsts[side]
    if len(firsts) == 1:
        [(side, node)] = firsts.items()
        if twin := flows[1 - side].by_call.get(node.call):
            firsts = dict(sorted({side: node, 1 - side: twin}.items()))

    spots = tuple(spot_of(side, node) for side, node in firsts.items())
    if len(firsts) == 2 and (location := _by_inputs(flows, (firsts[0], firsts[1]), spots)):
        return location
    rearranged = [spot for side, node in firsts.items() for spot in _rearranging(side, node, flows[1 - side])]
    # The line that only one run has is the likelier slip.
    ordered = sorted(spots, key=lambda spot: not is_own(firsts[spot.side], flows[1 - spot.side]))
    return Location("forward", (*ordered, *rearranged))


def _first_apart(flow: Flow, other: Flow, trusts_scalars: bool) -> Node | None:
    def leads_on(node: Node) -> bool:
        return node.is_apart or (not trusts_scalars and node.value["is_scalar"])

    for rank in range(len(flow.ranks)):
        losses = flow.losses(rank)
        tops = losses if any(map(leads_on, losses)) else _apart_behind_equal(losses, other)
        apart = [node for node in behind(tops, leads_on) if _is_telling(node)]
        if apart:
            return min(apart, key=order_of)
    return None


def _is_telling(node: Node) -> bool:
    return node.is_apart and node.is_known and node.is_computed and node.has_weights


def _apart_behind_equal(losses: list[Node], other: Flow) -> list[Node]:
    """The first loss of DPO is log 2, whatever the model computes. So look for one call with two results."""
    apart = (node for node in behind(losses, lambda _: True) if _is_telling(node) and node.value["gradient"])
    twins = ((node, other.by_call.get(node.call)) for node in apart if not node.value["is_scalar"])
    return [node for node, twin in twins if twin and twin.is_apart]


def _by_inputs(flows: Flows, firsts: tuple[Node, Node], spots: tuple[Spot, ...]) -> Location | None:
    """Where the first operation that differs is given something else in each run."""
    if firsts[0].operation["name"] == firsts[1].operation["name"]:
        operands = zip(*([each.source for each in node.inputs] for node in firsts), strict=False)
        unequal = [(one, other) for one, other in operands if not _are_equal(one, other)]
        given = [one for one, _ in unequal], [other for _, other in unequal]
    else:
        unequal = []
        given = tuple([each for each in node.inputs if each.is_apart] for node in firsts)

    data = [_data_behind(nodes) for nodes in given]
    drawn = [[node for node in nodes if node.is_computed and node.operation["drawn_from"]] for nodes in data]
    causes: tuple[tuple[Cause, list[list[Node]]], ...] = (("random", drawn), ("data", data))
    for cause, found in causes:
        if all(found):
            origins = (spot_of(side, min(nodes, key=order_of)) for side, nodes in enumerate(found))
            return Location("forward", (*origins, *spots), cause)

    ours, theirs = (_draws(flow, node) for flow, node in zip(flows, firsts, strict=True))
    if ours and theirs and ours != theirs and spots[0].call == spots[1].call:
        return Location("forward", spots, "random")

    for one, other in unequal:
        if one.value["kind"] == other.value["kind"] == "weight" and one.value["name"] == other.value["name"]:
            if written := writes(flows, "weights"):
                return Location("update", written, detail="the program itself changes the weights, between two steps")
            return Location("forward", spots, "weights", f"`{one.value['name']}` has other values in B")
    return None


def _draws(flow: Flow, node: Node) -> list[int]:
    """The states from which its call draws random numbers, in each micro-batch and on each rank."""
    same = (each for nodes in flow.ranks for each in nodes if each.call == node.call)
    return [each.operation["drawn_from"] for each in same if each.operation["drawn_from"]]


def _are_equal(one: Node, other: Node) -> bool:
    """As far as the sums show."""
    is_matched = any(other in partner.nodes for union in one.unions for partner in union.partners)
    return is_matched or not (one.is_known or other.is_known)


def _data_behind(operands: list[Node]) -> list[Node]:
    data = [node for node in operands if not node.has_weights]
    return [*data, *behind((each for node in data for each in node.inputs), lambda each: each.is_apart)]


def _rearranging(side: int, node: Node, other: Flow) -> Iterator[Spot]:
    """The sums cannot tell a `view` from a `transpose`, so a slip in those shows only in the next operation."""
    views = behind(node.inputs, lambda each: each.value["kind"] == "view")
    own = sorted((view for view in views if is_own(view, other)), key=order_of)
    return (spot_of(side, view, "rearranged") for view in own[:MOST_SPOTS])
