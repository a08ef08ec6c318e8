"""Finds the operation that sends back another gradient, where the forward passes agree."""

from collections.abc import Sequence

from ....probe.comparing.format import Operation
from .matching import Flow, Node, call_of, have_equal_gradients
from .spots import MOST_SPOTS, Flows, Location, Spot, behind, is_own, order_of, spot_at, spot_of
from .update import writes


def left_over(flows: Flows) -> Location | None:
    """Where one run has cleared what a backward left on these weights, and the other steps with it."""
    for side, (flow, other) in enumerate((flows, flows[::-1])):
        calls = flow.backwards(0)
        if _is_uncleared(flow) and not _is_uncleared(other):
            detail = f"{'AB'[side]} has not cleared the gradients of its last step"
            return Location("backward", (spot_at(side, *calls[0]),), detail=detail)
        cleared = other.cleared_losses()
        if kept := [call for call in calls if _has_loss_among(flow, call[0], cleared)]:
            detail = f"{'AB'[side]} steps with what an earlier backward has left on these weights"
            return Location("backward", (spot_at(side, *kept[0]),), detail=detail)
    return None


def _has_loss_among(flow: Flow, backward: Operation, losses: set[Node]) -> bool:
    unions = (union for index in backward["inputs"] for union in flow.ranks[0][index].source.unions)
    return any(partner.nodes[0] in losses for union in unions for partner in union.partners)


def _is_uncleared(flow: Flow) -> bool:
    return any(operation["adds"] == "to earlier" for operation, _ in flow.backwards(0)[:1])


def in_backward(flows: Flows, tolerance: float) -> Location | None:
    """The last value that both have, and whose gradient differs: what uses it has sent back a wrong one."""
    for node in reversed(flows[0].ranks[0]):
        theirs = _equals(node) if _may_have_gradient(node) else []
        ours = _equals(theirs[0]) if theirs else []
        # The first of several equal values has the gradients of them all.
        if not ours or node is not ours[0]:
            continue
        pairs = [(one, other) for one in node.unions for other in theirs[0].unions]
        if not any(have_equal_gradients(one, other, tolerance) for one, other in pairs):
            blamed = [spot for side, nodes in enumerate((ours, theirs)) for spot in _blamed(side, nodes, flows)]
            return Location("backward", tuple(spot for _, spot in sorted(blamed, key=lambda each: each[0])))
    return None


def _may_have_gradient(node: Node) -> bool:
    return node.value["kind"] == "result" and node.has_weights and not node.operation["is_inner"]


def _equals(node: Node) -> list[Node]:
    """In the other run, the earliest first. One with a gradient comes before a copy that was made under `no_grad`."""
    firsts = {partner.nodes[0] for union in node.unions for partner in union.partners}
    return sorted(filter(_may_have_gradient, firsts), key=lambda each: (not each.value["gradient"], each.order))


def _blamed(side: int, equals: list[Node], flows: Flows) -> list[tuple[bool, Spot]]:
    """Each after whether it is less likely to be the slip."""
    flow, other = flows[side], flows[1 - side]
    if not equals[0].value["requires_grad"]:
        untracked = behind(equals[:1], lambda node: node.has_weights and not node.value["requires_grad"])
        return [(False, spot_of(side, node)) for node in sorted(filter(_is_cut, untracked), key=order_of)[:1]]
    if not set(equals).isdisjoint(flow.losses(0)):
        return [(True, spot_at(side, *call)) for call in flow.backwards(0)[-1:]]

    def is_ordinary(node: Node) -> bool:
        return not (is_own(node, other) or node.operation["backward"] or node.operation["drawn_from"])

    users = sorted(_users(equals), key=lambda node: (is_ordinary(node), -node.order))
    blamed = []
    one_for_each_call = {call_of(user.operation, user.stack): user for user in users}
    for node in list(one_for_each_call.values())[:MOST_SPOTS]:
        if node.operation["backward"]:
            blamed.append((False, spot_at(side, node.operation, node.operation["backward"], "backward")))
        blamed.append((is_ordinary(node), spot_of(side, node)))
    return blamed


def _is_cut(node: Node) -> bool:
    """For a value without a graph. The forward of a custom Function, such as a reentrant checkpoint, never has one."""
    is_call = bool(node.operation["backward"])
    return is_call or (not node.operation["is_inner"] and any(each.value["requires_grad"] for each in node.inputs))


def _users(nodes: Sequence[Node]) -> set[Node]:
    """Past the views that pass a gradient on. `detach` is one that does not."""
    users = set()
    pending = [user for node in nodes for user in node.users]
    while pending:
        user = pending.pop()
        if user.value["kind"] == "view" and user.value["requires_grad"]:
            pending += user.users
        elif not user.operation["is_inner"]:
            users.add(user)
    return users


def at_weights(flows: Flows, names: set[str], are_all: bool) -> Location:
    """For where every value has the same gradient, and these weights do not."""
    # A write that both make has another effect where only one has scaled its gradients.
    is_scaled = [flow.dataflows[0]["is_scaled"] for flow in flows]
    written = writes(flows, "gradients", are_alike_too=is_scaled[0] != is_scaled[1])
    if written:
        return Location("update", written, detail="the gradients are changed between the backward and the step")
    spots = []
    for side, flow in enumerate(flows):
        weights = [node for node in flow.ranks[0] if node.value["name"] in names]
        if weights and not are_all:
            last = max(weights, key=order_of)
            spots += [spot for _, spot in _blamed(side, [last], flows)]
        else:
            spots += [spot_at(side, *call) for call in flow.backwards(0)[-1:]]
    return Location("backward", tuple(spots))
