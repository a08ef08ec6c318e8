"""The backward half of autograd: walks a graph, and reports what it would fail on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...faults.left_graph.rule import NO_GRAPH
from ...faults.overwritten.rule import OVERWRITTEN
from ...faults.stale_graph.rule import SPENT, STALE
from .autograd import edges_to
from .evidence import Evidence
from .graph import Edge, Mention, Node, Place, Saved, Tensor, Write
from .machine import Machine
from .values import UNKNOWN, Call, Items, Value, members_of

MOST_CUTS = 4


class Arrival(NamedTuple):
    """How a walk came to a node: from its user, or from the backward itself, and through which expressions."""

    user: Node | None
    mentions: tuple[Mention, ...]


Parents = dict[Node, Arrival]


def backward(run: Machine, call: Call) -> None:
    """`Tensor.backward` and `torch.autograd.backward`"""
    inputs = call.get(None if len(call.args) < 5 else len(call.args) - 1, "inputs")
    reached = _differentiate(
        run, call.get(0, "tensors"), inputs, call.get(2, "retain_graph"), call.get(3, "create_graph")
    )
    for leaf in reached:
        run.heap.set(leaf, "has_grad", True)


def grad(run: Machine, call: Call) -> Value:
    """`torch.autograd.grad`"""
    inputs = call.get(1, "inputs", UNKNOWN)
    _differentiate(run, call.get(0, "outputs"), inputs, call.get(3, "retain_graph"), call.get(4, "create_graph"))
    return UNKNOWN


def _differentiate(run: Machine, outputs: Value, inputs: Value, retain: Value, create: Value) -> list[Tensor]:
    """Returns the leaves that certainly get a gradient."""
    run.backwards += 1
    place, roots = run.here(), _tensors(outputs)
    if any(root.requires_grad is False for root in roots):
        run.report(Evidence(NO_GRAPH, {"read": place}, {"cuts": tuple(run.cuts[-MOST_CUTS:])}))
    run.cuts.clear()
    starts = edges_to(roots)
    parents = _walk(run, starts, through_custom=True)
    nodes = list(parents) if inputs is None else _leading_to(parents, _tensors(inputs))
    _check(run, nodes, parents, place)
    kept = (create or False) if retain is None else retain
    for node in nodes:
        node.visited = place
        if node.frees and kept is False and node.spent is None:
            run.heap.set(node, "spent", place)
        if node.frees and kept is not True:
            run.heap.set(node, "possibly_spent", place)
    wanted = None if inputs is None else _tensors(inputs)
    leaves = [node.leaf for node in _walk(run, starts, through_custom=False) if node.leaf and node.leaf.requires_grad]
    return [leaf for leaf in leaves if wanted is None or leaf in wanted]


def _tensors(value: Value) -> list[Tensor]:
    members = value.members if isinstance(value, Items) and not value.escaped else members_of(value) or (value,)
    return [member for member in members if isinstance(member, Tensor)]


def _walk(run: Machine, starts: Sequence[Edge], through_custom: bool) -> Parents:
    """Each node, nearest first."""
    parents = {edge.node: Arrival(None, edge.mentions) for edge in starts}
    order = list(parents)
    for node in order:
        for edge in node.edges if through_custom or not node.custom else ():
            if edge.node not in parents:
                parents[edge.node] = Arrival(node, edge.mentions)
                order.append(edge.node)
    run.heap.spend(len(order) // 2)
    return parents


def _leading_to(parents: Parents, inputs: list[Tensor]) -> list[Node]:
    """The nodes that run whole. One entry of the table may stand for several nodes, one to each operand."""
    # The node of a view or a cast is that of its source, which more may lead to.
    goals = {tensor.graph for tensor in inputs if tensor.base is None and tensor.origin is None}
    leading: set[Node] = set()
    for node in sorted(parents, key=lambda node: node.place.time):
        if any(edge.node in goals or edge.node in leading for edge in node.edges):
            leading.add(node)
    useful = goals | leading
    return [node for node in parents if node in leading and all(edge.node in useful for edge in node.edges)]


def _check(run: Machine, nodes: list[Node], parents: Parents, read: Place) -> None:
    hidden: set[Node] = set()  # Behind a spent node, where further faults are only its echo.
    any_freed = any(node.spent for node in nodes)
    for node in nodes:
        parent = parents[node].user
        if parent in hidden:
            hidden.add(node)
            continue
        if spent := node.spent or node.possibly_spent:
            evidence = _old_graph(run, node, spent, parents, read, any_freed=True)
            run.report(replace(evidence, certain=spent is node.spent), node.place.time)
        if node.spent:
            hidden.add(node)
            continue
        for saved in node.saved:
            certain = _first_after(run, saved.storage.write, saved.time)
            if write := certain or _first_after(run, saved.storage.possible_write, saved.time):
                if write.by_step:
                    evidence = _old_graph(run, node, write.place, parents, read, any_freed)
                else:
                    evidence = _overwritten(node, saved, write, read)
                run.report(replace(evidence, certain=saved.certain and certain is not None), node.place.time)


def _overwritten(node: Node, saved: Saved, write: Write, read: Place) -> Evidence:
    stacks = {"saved": node.place, "written": write.place, "read": read, "module": write.module}
    sites = {"results" if saved.is_result else "reads": saved.mentions}
    return Evidence(OVERWRITTEN, stacks, sites, {"output": saved.is_result})


def _old_graph(run: Machine, node: Node, cause: Place, parents: Parents, read: Place, any_freed: bool) -> Evidence:
    """Placed where the way from the loss to the node enters the graph that was there before a backward or a step."""
    old = node
    while (user := parents[old].user) and user.place.time < cause.time:
        run.heap.spend()
        old = user
    carried = run.last_recorded.get(old.place.frames(), 0) > cause.time
    is_backward = cause is node.spent or cause is node.possibly_spent
    stacks = {"made": old.place, "used": user.place if user else read, "read": read, "spent": old.visited}
    stacks["spent" if is_backward else "stepped"] = cause
    mentions = parents[old].mentions
    sites = {
        "reads": tuple(mention for mention in mentions if mention.time >= cause.time) or mentions[-1:],
        "stores": tuple(mention for mention in mentions if mention.time < cause.time),
    }
    kind = SPENT if any_freed or (carried and old.visited) else STALE
    return Evidence(kind, stacks, sites, {"freed": any_freed, "carried": carried})


def _first_after(run: Machine, write: Write | None, time: int) -> Write | None:
    first = None
    while write and write.place.time > time:
        run.heap.spend()
        first, write = write, write.previous
    return first
