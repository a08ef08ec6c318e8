"""Searches the program's variables for what holds the graphs of several passes: containers, and running totals."""

from __future__ import annotations

import re
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from ...probe import places
from ...probe.log.graph import Graph, is_leaf, walk
from ...probe.log.history import Mark, mark_of, node_of
from ...probe.recording import holders
from ...probe.torch_api import Node, Reference, weakly

FEWEST_PASSES = 3
SUBSCRIPT = re.compile(r"\[[^\]]*\]")


@dataclass
class Pile:
    holder: str  # the expression, without subscripts
    values: list[Mark]  # of what one pass has added
    tops: list[Mark]  # a backward that uses the pile runs through one of these
    tensors: list[Reference]  # those of a container
    is_spent: bool  # whether a backward has freed a part of its graphs, so that no later one could use them
    added: places.Frames = ()  # the operation that adds to a total


def piles(known: Container[places.Frames], backwards: Sequence[int]) -> Iterator[Pile]:
    """`known` has the call paths that need no second look, and `backwards` the clocks of the latest ones."""
    groups: dict[tuple[str, places.Frames], dict[int, torch.Tensor]] = defaultdict(dict)
    for holder, tensor in _held():
        if mark := mark_of(node_of(tensor)):
            groups[holder, mark.operation.frames][id(tensor)] = tensor

    for (holder, frames), by_id in groups.items():
        tensors = list(by_id.values())
        pile = None if frames in known else _in_total(holder, tensors[0], backwards) or _in_container(holder, tensors)
        if pile:
            yield pile


def is_still_held(pile: Pile) -> bool:
    """Whether its own container has any of its tensors. Another variable may keep one alive too."""
    alive = {id(tensor()) for tensor in pile.tensors}
    return any(holder == pile.holder and id(tensor) in alive for holder, tensor in _held())


def _held() -> Iterator[tuple[str, torch.Tensor]]:
    """The program's tensors, but for those in a container of bounded length."""
    for frame in islice(places.user_frames(), places.DEPTH):
        for route in holders.routes(frame, any_key=True):
            expression, tensor = route[-1]
            if not any(issubclass(type(held), deque) and held.maxlen for _, held in route):
                yield SUBSCRIPT.sub("", expression), tensor


def _in_container(holder: str, tensors: list[torch.Tensor]) -> Pile | None:
    tensors.sort(key=lambda tensor: _mark(node_of(tensor)).operation.clock)
    nodes = [node_of(tensor) for tensor in tensors]
    if not _are_passes(nodes):
        return None
    marks = list(map(_mark, nodes))
    return Pile(holder, marks[:1], marks, list(map(weakly, tensors)), _is_spent(nodes[0]))


def _in_total(holder: str, total: torch.Tensor, backwards: Sequence[int]) -> Pile | None:
    """A total is a chain of nodes that one line has made, and that no backward has run through."""
    graph = Graph([total])
    frames = _mark(graph.roots[0]).operation.frames
    chain: set[Node] = set()
    links: list[Mark] = []
    addends: list[Node] = []
    for node in graph.nodes:
        mark = mark_of(node)
        if mark is None or mark.visit is not None or _line(mark.operation.frames) != _line(frames):
            continue
        children = graph.children[node]
        if mark.operation.frames is frames or not chain.isdisjoint(children):
            chain.add(node)
            links.append(mark)
            addends += [child for child in children if child not in chain and mark_of(child)]

    addends.sort(key=lambda node: _mark(node).operation.clock)
    alike = [node for node in addends if _mark(node).operation.frames is _mark(addends[-1]).operation.frames]
    # A total that has a graph from its first value alone still adds nodes of its own at each pass.
    passes = {bisect(backwards, link.operation.clock) for link in links}
    if not (_are_passes(alike) or (alike and len(passes) >= FEWEST_PASSES)):
        return None
    # The total's own line may scale the value, as `total += loss * len(batch)` does.
    value = alike[-1]
    while _line(_mark(value).operation.frames) == _line(frames) and len(graph.children[value]) == 1:
        if not mark_of(value := graph.children[value][0]):
            value = alike[-1]
            break
    values = [value, alike[-1]] if _line(_mark(value).operation.frames) != _line(frames) else [alike[-1]]
    return Pile(holder, list(map(_mark, values)), links, [], _is_spent(alike[0]), frames)


def _line(frames: places.Frames) -> Any:
    return [(code, line) for code, _, line in frames[:1]]


def _mark(node: Node) -> Mark:
    return node.metadata["safegrad"]


def _are_passes(nodes: list[Node]) -> bool:
    """Layers of one pass share nodes, the heads of one share no weight, and its views share their backward."""
    if len(nodes) < FEWEST_PASSES:
        return False
    first, last = set(walk(nodes[:1])), set(walk(nodes[-1:]))
    shared = first & last
    visits = [{mark.visit for mark in map(mark_of, part - shared) if mark and mark.visit} for part in (first, last)]
    if visits[0] or visits[1]:
        return visits[0] != visits[1]
    return bool(shared) and all(map(is_leaf, shared))


def _is_spent(node: Node) -> bool:
    return any(mark.freed for mark in map(mark_of, walk([node])) if mark)
