"""What a run has seen: the events of its training loops, and the faults, which become findings."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...faults.left_graph.rule import NO_GRAPH
from ...faults.overwritten.rule import OVERWRITTEN
from ...faults.stale_graph.rule import OLD_GRAPHS, SPENT
from ...probe.vocabulary import Fact, Kind, Role, SiteRole
from ...source.text import SourceFile, Sources, Span
from ..findings import Finding, Site
from ..syntax import Function, span_of
from ..wording import finding
from .graph import Mention, Moment
from .values import UNKNOWN, Arguments, Value

Stacks = dict[Role, Moment | None]
Mentions = dict[SiteRole, tuple[Mention, ...]]
Action = Literal[
    "backward",
    "clear",
    "clip",
    "scale",
    "unscale",
    "step",
    "checkpoint",
    "build",  # An optimizer or a scaler is made.
    "pass",  # The body of a loop begins.
    "unseen",  # A call that is not followed, or a branch or a loop that may run otherwise on another pass.
    "unknown",  # Anything may have happened to a gradient.
]


class Event(NamedTuple):
    """A run lists these in the order in which it comes to them, one arm of a branch after the other."""

    action: Action
    place: Moment
    subject: Value = UNKNOWN  # The `opt` of `opt.step()`.
    call: Arguments = Arguments()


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
        if self.kind == OVERWRITTEN or not self.stacks:
            places += self.sites.get("reads", ())[-1:]  # One operation may save several operands.
        return (self.kind, *(place.node for place in places if place))

    def depends_on_compiler(self) -> bool:
        """Compiled code frees its graph as eager code does, but chooses what to save and trace."""
        return self.kind != SPENT or "stepped" in self.stacks

    def to_finding(self, sources: Sources) -> Finding | None:
        stacks: dict[Role, tuple[Span, ...]] = {}
        for role, place in self.stacks.items():
            if place:
                stacks[role] = tuple(_span(frame.node, frame.file) for frame in place.stack())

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
    return "written", "saved", "used", "cleared", "clipped", "step", "segment", "defined", "assigned"


def _nearest_first(reads: list[Span], user: tuple[Span, ...]) -> list[Span]:
    """The operands, then the arguments of the calls around the operation, then earlier mentions."""
    operands = []
    for frame in user:
        operands += [read for read in reads if frame.contains(read) and read != frame]
    return [*operands, *reversed(reads)]


def _span(node: ast.AST, file: SourceFile) -> Span:
    if not isinstance(node, Function):
        return span_of(node, file)
    # Only the `def` line, or a `noqa` anywhere in the body would silence the finding.
    line = file.lines[node.lineno - 1].rstrip()
    return Span(file.path, node.lineno, node.col_offset, node.lineno, len(line.encode()))
