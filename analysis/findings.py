"""A fault, with the evidence that codemods work from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..probe.vocabulary import Fact, Kind, Role, SiteRole
from ..source.text import Span


@dataclass(frozen=True)
class Site:
    """An expression, and how its value held the tensor.

    The layout is "tensor", or nested as in ["list", ["tensor", "other"]].
    """

    span: Span
    layout: Any = "tensor"


@dataclass(frozen=True)
class Holder:
    """An expression that names a stale tensor in the frame which stood at `span`."""

    span: Span
    expression: str
    detaching_calls: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    """A fault. `stacks` says where things happened, innermost frame first.

    `probe/vocabulary.py` explains each role and fact.
    """

    code: str
    kind: Kind
    span: Span
    message: str
    stacks: Mapping[Role, tuple[Span, ...]] = field(default_factory=dict)
    sites: Mapping[SiteRole, tuple[Site, ...]] = field(default_factory=dict)
    holders: tuple[Holder, ...] = ()
    facts: Mapping[Fact, Any] = field(default_factory=dict)
    step: int | None = None  # None if it was found without a run
    notes: tuple[str, ...] = ()

    def stack(self, role: Role) -> tuple[Span, ...]:
        return self.stacks.get(role, ())

    def expressions(self, role: SiteRole) -> tuple[Site, ...]:
        return self.sites.get(role, ())

    def spans(self, role: SiteRole) -> list[Span]:
        """The places of `expressions`."""
        return [site.span for site in self.expressions(role)]

    def frames(self) -> list[Span]:
        """Those of all its stacks."""
        return [span for stack in self.stacks.values() for span in stack]
