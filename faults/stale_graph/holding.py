"""Notes, at each backward, which of the program's variables hold which graph nodes."""

from __future__ import annotations

from ...probe.log.graph import Graph
from ...probe.log.history import mark_behind, node_of
from ...probe.log.staleness import Staleness
from ...probe.protocol import Place
from ...probe.recording import holders
from ...probe.torch_api import Node

MOST_HOLDERS = 16  # of one node


def note_holders() -> None:
    """In case a tensor turns out stale."""
    for place, route in holders.live_routes():
        expression, tensor = route[-1]
        mark = mark_behind(tensor)
        if mark is not None and len(mark.holders) < MOST_HOLDERS:
            mark.holders += ((place, expression, holders.detaching_calls(route)),)


def feeders(found: Staleness, stale: Node) -> list[tuple[Place, str]]:
    """State behind a stale value that is computed from its own past. Left attached, its graph grows at every step."""
    earlier = _held_behind(found, stale)
    if not earlier:
        return []
    feeding = []
    for place, route in holders.live_routes():
        expression, tensor = route[-1]
        old_node = earlier.get((place, expression))
        is_renewed = old_node not in (None, node_of(tensor))
        if is_renewed and old_node in Graph([tensor]).children:
            feeding.append((place, expression))
    return feeding


def _held_behind(found: Staleness, stale: Node) -> dict[tuple[Place, str], Node]:
    """The nodes behind a stale one, by the expressions that held them at an earlier backward."""
    behind = found.behind(stale) - {child for _, child in found.frontier()}
    held = {}
    for node in behind:
        if node in found.marks:
            for place, expression, _ in found.marks[node].holders:
                held[place, expression] = node
    return held
