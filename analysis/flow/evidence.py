"""What a run has seen of a fault, and its translation into a finding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...faults.left_graph.rule import NO_GRAPH
from ...faults.overwritten.rule import OVERWRITTEN
from ...faults.stale_graph.rule import OLD_GRAPHS, SPENT
from ...probe.vocabulary import Fact, Kind, Role, SiteRole
from ...source.text import Sources, Span
from ..findings import Finding, Site
from ..syntax import span_of
from ..wording import finding
from .graph import Mention, Moment

Stacks = dict[Role, Moment | None]
Mentions = dict[SiteRole, tuple[Mention, ...]]


@dataclass(frozen=True)
class Sighting:
    """Roles are those of `Finding`. Mentions are listed oldest first."""

    kind: Kind
    stacks: Mapping[Role, Moment | None]
    sites: Mapping[SiteRole, tuple[Mention, ...]] = field(default_factory=dict)
    facts: Mapping[Fact, Any] = field(default_factory=dict)
    certain: bool = True

    def identity(self) -> tuple[object, ...]:
        """The same each time that a loop comes back to the fault."""
        places = [self.stacks.get(role) for role in _identifying_roles(self.kind)]
        if self.kind == OVERWRITTEN:
            places += self.sites.get("reads", ())[-1:]  # One operation may save several operands.
        return (self.kind, *(place.node for place in places if place))

    def depends_on_compiler(self) -> bool:
        """Compiled code frees its graph as eager code does, but chooses what to save and trace."""
        return self.kind != SPENT or "stepped" in self.stacks

    def to_finding(self, sources: Sources) -> Finding | None:
        stacks: dict[Role, tuple[Span, ...]] = {}
        for role, place in self.stacks.items():
            if place:
                stacks[role] = _stack(place)

        sites: dict[SiteRole, tuple[Site, ...]] = {}
        for site_role, mentions in self.sites.items():
            spans = [span_of(mention.node, mention.file) for mention in mentions]
            if site_role == "reads" and self.kind not in OLD_GRAPHS:
                spans = _nearest_first(spans, stacks.get("saved") or stacks.get("used", ()))
            if spans:
                sites[site_role] = tuple(map(Site, dict.fromkeys(spans)))
        return finding(self.kind, sources, stacks, sites, facts=self.facts)


def _identifying_roles(kind: Kind) -> tuple[Role, ...]:
    if kind in OLD_GRAPHS:
        return "made", "read"
    if kind == NO_GRAPH:
        return ("read",)
    return "written", "saved", "used"


def _nearest_first(reads: list[Span], user: tuple[Span, ...]) -> list[Span]:
    """The operands, then the arguments of the calls around the operation, then earlier mentions."""
    operands = []
    for frame in user:
        operands += [read for read in reads if frame.contains(read) and read != frame]
    return [*operands, *reversed(reads)]


def _stack(place: Moment | None) -> tuple[Span, ...]:
    spans = []
    while place:
        spans.append(span_of(place.node, place.file))
        place = place.caller
    return tuple(spans)
