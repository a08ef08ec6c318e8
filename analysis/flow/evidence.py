"""What a run has seen of a fault, and its translation into a finding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...faults.left_graph.rule import NO_GRAPH
from ...faults.overwritten.rule import OVERWRITTEN
from ...faults.stale_graph.rule import OLD_GRAPHS, SPENT
from ...probe.protocol import Fact, Kind, Role, SiteRole
from ...source.text import Sources, Span
from ..findings import Finding, Site
from ..wording import finding
from .graph import Mention, Place

IDENTIFYING_ROLES: dict[Kind, tuple[Role, ...]] = {NO_GRAPH: ("read",), **dict.fromkeys(OLD_GRAPHS, ("made", "read"))}


@dataclass(frozen=True)
class Evidence:
    """Roles are those of `Finding`. Mentions are listed oldest first."""

    kind: Kind
    stacks: Mapping[Role, Place | None]
    sites: Mapping[SiteRole, tuple[Mention, ...]] = field(default_factory=dict)
    facts: Mapping[Fact, Any] = field(default_factory=dict)
    certain: bool = True

    def identity(self) -> tuple[object, ...]:
        """The same each time that a loop comes back to the fault."""
        roles = IDENTIFYING_ROLES.get(self.kind, ("written", "saved", "used"))
        places = [self.stacks.get(role) for role in roles]
        places += self.sites.get("reads", ())[-1:] if self.kind == OVERWRITTEN else ()
        return (self.kind, *(place.node for place in places if place))

    def depends_on_compiler(self) -> bool:
        """Compiled code frees its graph as eager code does, but decides for itself what to save and to trace."""
        return self.kind != SPENT or "stepped" in self.stacks

    def to_finding(self, sources: Sources) -> Finding | None:
        stacks = {role: _stack(place) for role, place in self.stacks.items() if place}
        sites = {role: [_span(mention) for mention in mentions] for role, mentions in self.sites.items()}
        if "reads" in sites and self.kind not in OLD_GRAPHS:
            sites["reads"] = _nearest_first(sites["reads"], stacks.get("saved") or stacks.get("used", ()))
        found = {role: tuple(Site(span) for span in dict.fromkeys(spans)) for role, spans in sites.items() if spans}
        return finding(self.kind, sources, stacks, found, facts=self.facts)


def _nearest_first(reads: list[Span], user: tuple[Span, ...]) -> list[Span]:
    """The operands of the operation, then the arguments of the calls around it, then earlier mentions."""
    operands = [read for frame in user for read in reads if frame.contains(read) and read != frame]
    return [*operands, *reversed(reads)]


def _stack(place: Place | None) -> tuple[Span, ...]:
    spans = []
    while place:
        spans.append(_span(place))
        place = place.caller
    return tuple(spans)


def _span(place: Place) -> Span:
    node: Any = place.node
    return Span(place.file.path, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
