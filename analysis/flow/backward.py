"""The backward half of autograd: walks a graph, and reports what it would fail on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...faults.left_graph.rule import NO_GRAPH
from ...faults.overwritten.rule import OVERWRITTEN
from ...faults.stale_graph.rule import SPENT, STALE
from .autograd import edges_to
from .evidence import Mentions, Sighting, Stacks
from .graph import AbstractEdge, AbstractNode, AbstractTensor, Mention, Moment, SavedValue, Write
from .machine import Machine
from .values import UNKNOWN, Arguments, Value, certain_members, members_of

MOST_CUTS = 4


class Arrival(NamedTuple):
    """How a walk came to a node."""

    user: AbstractNode | None  # None if it came from the backward itself.
    mentions: tuple[Mention, ...]  # The expressions that it came through.


Parents = dict[AbstractNode, Arrival]


def backward(run: Machine, call: Arguments) -> None:
    """`Tensor.backward` and `torch.autograd.backward`"""
    # `inputs` is the last parameter of both: the method's fifth, and the function's sixth.
    inputs = call.args[-1] if len(call.args) >= 5 else call.keywords.get("inputs")
    retain = call.get(2, "retain_graph")
    create = call.get(3, "create_graph")
    for leaf in _differentiate(run, call.get(0, "tensors"), inputs, retain, create):
        run.heap.set(leaf, "has_grad", True)


def grad(run: Machine, call: Arguments) -> Value:
    """`torch.autograd.grad`"""
    inputs = call.get(1, "inputs", UNKNOWN)
    retain = call.get(3, "retain_graph")
    create = call.get(4, "create_graph")
    _differentiate(run, call.get(0, "outputs"), inputs, retain, create)
    return UNKNOWN


def _differentiate(run: Machine, outputs: Value, inputs: Value, retain: Value, create: Value) -> list[AbstractTensor]:
    """Returns the leaves that certainly get a gradient."""
    run.backwards += 1
    place = run.here()
    roots = _tensors(outputs)
    if any(root.requires_grad is False for root in roots):
        run.report(Sighting(NO_GRAPH, {"read": place}, {"cuts": tuple(run.cuts[-MOST_CUTS:])}))
    run.cuts.clear()

    starts = edges_to(roots)
    wanted = None if inputs is None else _tensors(inputs)
    parents = _walk(run, starts, through_custom=True)
    nodes = list(parents) if wanted is None else _leading_to(parents, wanted)
    _check(run, nodes, parents, place)

    if retain is None:
        retain = create or False  # `retain_graph` defaults to `create_graph`.
    _spend(run, nodes, place, retain)

    leaves = []
    for node in _walk(run, starts, through_custom=False):
        if node.leaf and node.leaf.requires_grad and (wanted is None or node.leaf in wanted):
            leaves.append(node.leaf)
    return leaves


def _spend(run: Machine, nodes: list[AbstractNode], place: Moment, retain: Value) -> None:
    for node in nodes:
        node.visited = place
        if not node.frees or retain is True:
            continue
        if retain is False and node.spent is None:
            run.heap.set(node, "spent", place)
        run.heap.set(node, "possibly_spent", place)


def _tensors(value: Value) -> list[AbstractTensor]:
    members = certain_members(value) or members_of(value) or (value,)
    return [member for member in members if isinstance(member, AbstractTensor)]


def _walk(run: Machine, starts: Sequence[AbstractEdge], through_custom: bool) -> Parents:
    """Each node, nearest first."""
    parents = {edge.node: Arrival(None, edge.mentions) for edge in starts}
    order = list(parents)
    for node in order:
        if node.custom and not through_custom:
            continue
        for edge in node.edges:
            if edge.node not in parents:
                parents[edge.node] = Arrival(node, edge.mentions)
                order.append(edge.node)
    run.heap.spend(len(order) // 2)
    return parents


def _leading_to(parents: Parents, inputs: list[AbstractTensor]) -> list[AbstractNode]:
    """The nodes that run whole when only these inputs get a gradient."""
    # The node of a view or a cast is that of its source, which more may lead to.
    goals = {tensor.graph for tensor in inputs if tensor.base is None and tensor.origin is None}
    useful = set(goals)
    whole: set[AbstractNode] = set()
    # A node is younger than those that it leads to, so they are settled before it.
    for node in sorted(parents, key=lambda node: node.place.time):
        if any(edge.node in useful for edge in node.edges):
            useful.add(node)
            # One entry of the table may stand for several nodes, one to each operand.
            if all(edge.node in useful for edge in node.edges):
                whole.add(node)
    return [node for node in parents if node in whole]


def _check(run: Machine, nodes: list[AbstractNode], parents: Parents, read: Moment) -> None:
    # Spent nodes and all behind them, where further faults are only an echo.
    hidden: set[AbstractNode] = set()
    any_freed = any(node.spent for node in nodes)
    for node in nodes:
        if parents[node].user in hidden:
            hidden.add(node)
            continue
        if spent := node.spent or node.possibly_spent:
            evidence = _old_graph(run, node, spent, parents, read, any_freed=True)
            run.report(replace(evidence, certain=spent is node.spent), node.place.time)
        if node.spent:
            hidden.add(node)
        else:
            _check_versions(run, node, parents, read, any_freed)


def _check_versions(run: Machine, node: AbstractNode, parents: Parents, read: Moment, any_freed: bool) -> None:
    for saved in node.saved:
        certain_write = _first_after(run, saved.storage.write, saved.time)
        write = certain_write or _first_after(run, saved.storage.possible_write, saved.time)
        if write is None:
            continue
        if write.by_step:
            evidence = _old_graph(run, node, write.place, parents, read, any_freed)
        else:
            evidence = _overwritten(node, saved, write, read)
        certain = saved.certain and certain_write is not None
        run.report(replace(evidence, certain=certain), node.place.time)


def _overwritten(node: AbstractNode, saved: SavedValue, write: Write, read: Moment) -> Sighting:
    stacks: Stacks = {
        "saved": node.place,
        "written": write.place,
        "read": read,
        "module": write.module,
    }
    sites: Mentions = {"results" if saved.is_result else "reads": saved.mentions}
    return Sighting(OVERWRITTEN, stacks, sites, {"output": saved.is_result})


def _old_graph(
    run: Machine, node: AbstractNode, cause: Moment, parents: Parents, read: Moment, any_freed: bool
) -> Sighting:
    """Placed where the way from the loss enters the graph that is older than the cause.

    The cause is the backward that has spent the node, or the step that has outdated it.
    """
    old = node
    user = parents[old].user
    while user and user.place.time < cause.time:
        run.heap.spend()
        old = user
        user = parents[old].user

    stacks: Stacks = {
        "made": old.place,
        "used": user.place if user else read,
        "read": read,
        "spent": old.visited,
    }
    if cause is node.spent or cause is node.possibly_spent:
        stacks["spent"] = cause
    else:
        stacks["stepped"] = cause

    mentions = parents[old].mentions
    earlier = tuple(mention for mention in mentions if mention.time < cause.time)
    later = tuple(mention for mention in mentions if mention.time >= cause.time)
    sites: Mentions = {"reads": later or mentions[-1:], "stores": earlier}

    # It is carried state if the code that made it has run again since.
    carried = run.last_recorded.get(old.place.frames(), 0) > cause.time
    kind = SPENT if any_freed or (carried and old.visited) else STALE
    return Sighting(kind, stacks, sites, {"freed": any_freed, "carried": carried})


def _first_after(run: Machine, write: Write | None, time: int) -> Write | None:
    first = None
    while write and write.place.time > time:
        run.heap.spend()
        first = write
        write = write.previous
    return first
