"""Finds the operation at which two traced steps part: in the forward pass, in the backward pass or in the update."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ...probe.comparing.format import Operation
from ...probe.protocol import Stack
from .matching import Flow, Node, call_of, have_equal_gradients

Part = Literal["start", "forward", "backward", "update", "state", "length"]
Cause = Literal["data", "weights", "random", "factor", "settings", "optimizer-state", "precision", "compilation"]
Role = Literal["computed", "rearranged", "backward", "written", "step", "compiled"]
Flows = tuple[Flow, Flow]
MOST_SPOTS = 2  # of one run
SAME_STATE = 1e-3  # relatively


@dataclass(frozen=True)
class Spot:
    """A call that one of the runs makes."""

    side: int
    stack: Stack
    role: Role = "computed"
    module: str = ""
    call: str = ""  # the operation, with its plain arguments


@dataclass(frozen=True)
class Location:
    part: Part
    spots: tuple[Spot, ...] = ()
    cause: Cause | None = None
    detail: str = ""


def _spot(side: int, operation: Operation, stack: Stack, role: Role = "computed") -> Spot:
    return Spot(side, stack, role, operation["module"], f"{operation['name']}({operation['arguments']})")


def _spot_of(side: int, node: Node, role: Role = "computed") -> Spot:
    return _spot(side, node.operation, node.stack, role)


def _order(node: Node) -> int:
    return node.order


def _is_own(node: Node, other: Flow) -> bool:
    """Whether the other run never makes this call."""
    return call_of(node.operation, node.stack) not in other.calls


# The forward pass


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

    spots = tuple(_spot_of(side, node) for side, node in firsts.items())
    if len(firsts) == 2 and (location := _by_inputs(flows, (firsts[0], firsts[1]), spots)):
        return location
    rearranged = [spot for side, node in firsts.items() for spot in _rearranging(side, node, flows[1 - side])]
    # The line that only one run has is the likelier slip.
    ordered = sorted(spots, key=lambda spot: not _is_own(firsts[spot.side], flows[1 - spot.side]))
    return Location("forward", (*ordered, *rearranged))


def _first_apart(flow: Flow, other: Flow, trusts_scalars: bool) -> Node | None:
    def leads_on(node: Node) -> bool:
        return node.is_apart or (not trusts_scalars and node.value["is_scalar"])

    for rank in range(len(flow.ranks)):
        losses = flow.losses(rank)
        tops = losses if any(map(leads_on, losses)) else _apart_behind_equal(losses, other)
        apart = [node for node in _behind(tops, leads_on) if _is_telling(node)]
        if apart:
            return min(apart, key=_order)
    return None


def _is_telling(node: Node) -> bool:
    return node.is_apart and node.is_known and node.is_computed and node.has_weights


def _apart_behind_equal(losses: list[Node], other: Flow) -> list[Node]:
    """The first loss of DPO is log 2, whatever the model computes. So look for one call with two results."""
    apart = (node for node in _behind(losses, lambda _: True) if _is_telling(node) and node.value["gradient"])
    twins = ((node, other.by_call.get(node.call)) for node in apart if not node.value["is_scalar"])
    return [node for node, twin in twins if twin and twin.is_apart]


def _behind(tops: Iterable[Node], takes: Callable[[Node], bool]) -> set[Node]:
    reached: set[Node] = set()
    pending = list(tops)
    while pending:
        node = pending.pop()
        if node not in reached and takes(node):
            reached.add(node)
            pending += node.inputs
    return reached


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
            origins = (_spot_of(side, min(nodes, key=_order)) for side, nodes in enumerate(found))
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
    return [*data, *_behind((each for node in data for each in node.inputs), lambda each: each.is_apart)]


def _rearranging(side: int, node: Node, other: Flow) -> Iterator[Spot]:
    """The sums cannot tell a `view` from a `transpose`, so a slip in those shows only in the next operation."""
    views = _behind(node.inputs, lambda each: each.value["kind"] == "view")
    own = sorted((view for view in views if _is_own(view, other)), key=_order)
    return (_spot_of(side, view, "rearranged") for view in own[:MOST_SPOTS])


# The backward pass


def left_over(flows: Flows) -> Location | None:
    """Where one run has cleared what a backward left on these weights, and the other steps with it."""
    for side, (flow, other) in enumerate((flows, flows[::-1])):
        calls = flow.backwards(0)
        if _is_uncleared(flow) and not _is_uncleared(other):
            detail = f"{'AB'[side]} has not cleared the gradients of its last step"
            return Location("backward", (_spot(side, *calls[0]),), detail=detail)
        cleared = other.cleared_losses()
        if kept := [call for call in calls if _has_loss_among(flow, call[0], cleared)]:
            detail = f"{'AB'[side]} steps with what an earlier backward has left on these weights"
            return Location("backward", (_spot(side, *kept[0]),), detail=detail)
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
        untracked = _behind(equals[:1], lambda node: node.has_weights and not node.value["requires_grad"])
        return [(False, _spot_of(side, node)) for node in sorted(filter(_is_cut, untracked), key=_order)[:1]]
    if not set(equals).isdisjoint(flow.losses(0)):
        return [(True, _spot(side, *call)) for call in flow.backwards(0)[-1:]]

    def is_ordinary(node: Node) -> bool:
        return not (_is_own(node, other) or node.operation["backward"] or node.operation["drawn_from"])

    users = sorted(_users(equals), key=lambda node: (is_ordinary(node), -node.order))
    blamed = []
    for node in list({call_of(user.operation, user.stack): user for user in users}.values())[:MOST_SPOTS]:
        if node.operation["backward"]:
            blamed.append((False, _spot(side, node.operation, node.operation["backward"], "backward")))
        blamed.append((is_ordinary(node), _spot_of(side, node)))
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
    written = writes(flows, "gradients")
    if written:
        return Location("update", written, detail="the gradients are changed between the backward and the step")
    spots = []
    for side, flow in enumerate(flows):
        weights = [node for node in flow.ranks[0] if node.value["name"] in names]
        if weights and not are_all:
            last = max(weights, key=_order)
            spots += [spot for _, spot in _blamed(side, [last], flows)]
        else:
            spots += [_spot(side, *call) for call in flow.backwards(0)[-1:]]
    return Location("backward", tuple(spots))


def writes(flows: Flows, target: str) -> tuple[Spot, ...]:
    """The lines that write to the gradients or the weights, unless both runs do just the same there."""
    lines: list[dict[object, list[tuple[Operation, Stack]]]] = [{}, {}]
    for side, flow in enumerate(flows):
        for operation, stack in flow.operations():
            lines[side].setdefault(tuple(stack[0][:2]) if stack else None, []).append((operation, stack))

    def deeds(side: int, line: object) -> set[tuple[str, str]]:
        return {(operation["name"], operation["arguments"]) for operation, _ in lines[side].get(line, ())}

    def count(side: int, line: object) -> int:
        return len({operation["backwards"] for operation, _ in lines[side].get(line, ())})

    spots = []
    for side in (0, 1):
        for line, calls in lines[side].items():
            writing = [call for call in calls if call[0]["writes"] == target]
            if writing and (deeds(0, line) != deeds(1, line) or count(0, line) != count(1, line)):
                spots.append(Spot(side, writing[0][1], "written"))
    return tuple(spots[: 2 * MOST_SPOTS])


# The update


def in_optimizers(flows: Flows, settings: dict[str, tuple[float, float]], is_resumed: bool) -> Location:
    ours, theirs = (flow.dataflows[0]["optimizer"] for flow in flows)
    details = [f"the {name} is {one:.6g} in A and {other:.6g} in B" for name, (one, other) in settings.items()]
    if ours is None or theirs is None:
        return Location("update", (), "settings" if details else None, "; ".join(details))
    spots = (Spot(0, ours["stack"], "step"), Spot(1, theirs["stack"], "step"))
    if ours["defined"] != theirs["defined"]:
        spots += tuple(
            Spot(side, each["defined"], "step") for side, each in enumerate((ours, theirs)) if each["defined"]
        )
    if ours["kind"] != theirs["kind"]:
        details.insert(0, f"A steps with {ours['kind']}, and B with {theirs['kind']}")
        return Location("update", spots, "settings", "; ".join(details))
    state = list(_state_apart(ours["squares"], theirs["squares"], is_resumed))
    cause = "settings" if details else "optimizer-state" if state else None
    return Location("update", spots, cause, "; ".join([*details, *state]))


def in_module(flows: Flows, module: str) -> Location:
    """For a buffer that differs, though the gradients and the weights do not."""
    spots = []
    for side, flow in enumerate(flows):
        spots += [_spot(side, *call) for call in flow.operations() if call[0]["module"] == module][-1:]
    return Location("state", tuple(spots))


def _state_apart(ours: dict[str, float], theirs: dict[str, float], is_resumed: bool) -> Iterator[str]:
    """Unless one run is resumed, the two optimizers may hold other weights, and so other state by right."""
    for side, own, other in (("A", ours, theirs), ("B", theirs, ours)):
        if lost := [f"`{key}`" for key in other if other[key] and not own.get(key)]:
            yield f"the optimizer of {side} lacks the state that the other has: {', '.join(lost)}"
    common = [key for key in ours if ours[key] and theirs.get(key)] if is_resumed else []
    if changed := [f"`{key}`" for key in common if not math.isclose(ours[key], theirs[key], rel_tol=SAME_STATE)]:
        yield f"the optimizers' state differs: {', '.join(changed)}"
