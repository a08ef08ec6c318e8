"""Gives evidence, from a run or from the source alone, its rule, its place and its headline."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..faults.registry import CODE_OF_KIND, SYMPTOMS
from ..faults.rule import Symptom
from ..probe.vocabulary import Fact, Kind, Role, SiteRole
from ..source.text import Sources, Span
from .findings import Finding, Holder, Site
from .syntax import syntax_of

LONGEST_QUOTE = 60
# The line break after an opening bracket, and that before a closing one.
AT_A_BRACKET = re.compile(r"(?<=[(\[])[ \t]*[\r\n]\s*|[\r\n]\s*(?=[)\]])")


def finding(
    kind: Kind,
    sources: Sources,
    stacks: Mapping[Role, tuple[Span, ...]],
    sites: Mapping[SiteRole, tuple[Site, ...]] | None = None,
    holders: tuple[Holder, ...] = (),
    facts: Mapping[Fact, Any] | None = None,
    step: int | None = None,
) -> Finding | None:
    """None if the evidence has no place in any file."""
    sites = sites or {}
    facts = facts or {}
    symptom = SYMPTOMS[kind]
    code = CODE_OF_KIND[kind]
    headline = symptom.headline

    places = _places(symptom, stacks, sites)
    if not places:
        # Only the exception is known.
        places = [span for stack in stacks.values() for span in stack]
        headline = f"{{}} fails: {facts.get('error')}"
    if not places:
        return None

    if facts.get("silent") and symptom.silent_code:
        code = symptom.silent_code
        headline += ", and autograd does not notice"
    span = next((span for span in places if span.path in sources), places[0])
    # Not `format`: an exception's message may have braces of its own.
    message = headline.replace("{}", quote(span, sources), 1)
    return Finding(code, kind, span, message, stacks, sites, holders, facts, step)


def _places(
    symptom: Symptom, stacks: Mapping[Role, tuple[Span, ...]], sites: Mapping[SiteRole, tuple[Site, ...]]
) -> list[Span]:
    by_role: dict[str, Sequence[Span]] = dict(stacks.items())
    for role, found in sites.items():
        by_role[role] = [site.span for site in found]
    return [span for role in symptom.located_by for span in by_role.get(role, ())]


def quote(span: Span, sources: Sources) -> str:
    if span.path not in sources or span.end_line > len(sources[span.path].lines):
        return "an operation"
    syntax = syntax_of(sources[span.path])
    node = syntax.node_at(span)
    text = syntax.file.lines[span.line - 1]
    if node and not hasattr(node, "body"):
        text = syntax.text(node)
    text = " ".join(AT_A_BRACKET.sub("", text).split())
    if len(text) > LONGEST_QUOTE:
        text = text[: LONGEST_QUOTE - len("...")] + "..."
    return f"`{text}`"
