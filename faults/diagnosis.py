"""Turns what the probe recorded into findings."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..analysis import wording
from ..analysis.findings import Finding, Holder, Site
from ..analysis.syntax import syntax_of
from ..probe.protocol import OUR_ORIGINS, Fault, Place, Record
from ..probe.vocabulary import OTHER, Role, SiteRole
from ..source.text import Sources, Span, shown
from ..verification.running.runs import Run, is_loud, is_silent
from .compiled.rule import COMPILED_JVP, COMPILED_ONLY, COMPILED_RETAINED, COMPILED_STEP, COMPILED_TWICE
from .stale_graph.rule import COMPILED_SPENT, SPENT

OLD_DYNAMO = (
    "torch 2.0 and 2.1 have a Dynamo bug that loses a compiled module's changes to its own state, so no detach cures "
    "this. Use a newer torch (2.10 runs it), or compile only the stateless part of the model."
)
OLD_DYNAMO_VERSIONS = ("2.0.", "2.1.")
# The stacks whose innermost frame a patch may have to edit.
CAUSES: tuple[Role, ...] = ("made", "saved", "written", "raised")


def findings(sources: Sources, observed: Run | None, plain: Run | None) -> list[Finding]:
    """The faults that stand between a program and a correct run. Those that raise come first.

    `plain` is the run without interventions, if there was one: it shows which of the suspects matter.
    """
    return findings_for(sources, _faults_that_matter(observed, plain), observed or plain)


def findings_for(sources: Sources, faults: Iterable[Fault], run: Run | None) -> list[Finding]:
    """One for each place."""
    found: list[Finding] = []
    for fault in faults:
        finding = _finding(fault, sources, run)
        if finding and not any(_is_same(finding, known) for known in found):
            found.append(finding)
    return found


def _faults_that_matter(observed: Run | None, plain: Run | None) -> list[Fault]:
    faults = observed.faults if observed else []
    loud = list(filter(is_loud, faults))
    if plain is None:
        return loud
    if plain.succeeded:
        return [*filter(is_silent, faults), *loud]
    of_compiled_code = [fault for fault in faults if _explains(fault, plain, bool(loud))]
    return (loud + of_compiled_code) or _from_exception(plain, observed)


def _is_same(first: Finding, second: Finding) -> bool:
    """One statement can be several operations, as `x[i] += y` is."""
    if (first.kind, first.stacks.keys()) != (second.kind, second.stacks.keys()):
        return False
    # An operation in place may save both an operand and its result, and each needs an edit.
    if first.facts.get("output") != second.facts.get("output"):
        return False
    if first.span != second.span and first.expressions("reads"):
        return False
    if first.facts.get("names") != second.facts.get("names"):
        return False
    return all(_nested(stack[0], second.stacks[role][0]) for role, stack in first.stacks.items())


def _nested(first: Span, second: Span) -> bool:
    return first.contains(second) or second.contains(first)


def _explains(fault: Fault, plain: Run, has_eager_faults: bool) -> bool:
    """Whether something that only compiled code minds can be why the plain run failed."""
    kind = plain.failure["kind"] if plain.failure else OTHER
    if fault["kind"] == COMPILED_SPENT:
        return kind == SPENT and not has_eager_faults
    if fault["kind"] == COMPILED_JVP:
        return kind == OTHER
    if fault["kind"] == COMPILED_TWICE:
        # `create_graph` retains the graph too, which torch may refuse first.
        return kind in (COMPILED_TWICE, COMPILED_RETAINED)
    return fault["kind"] == COMPILED_STEP or fault["kind"] == kind == COMPILED_RETAINED


def _from_exception(plain: Run, observed: Run | None) -> list[Fault]:
    """Where the probe saw no fault, the exception is all that there is to report."""
    failure = plain.failure
    if failure is None or failure["origin"] in OUR_ORIGINS:
        return []
    runs_eagerly = bool(observed and observed.compiled and observed.succeeded)
    is_compilers = failure["kind"] == OTHER or runs_eagerly
    fault = Fault(
        kind=COMPILED_ONLY if is_compilers else failure["kind"],
        step=failure["step"],
        iteration=failure["iteration"],
        stacks={"raised": failure["stack"]},
        sites={},
        facts={"error": failure["message"], "was": failure["kind"]},
    )
    return [fault]


def _finding(fault: Fault, sources: Sources, run: Run | None) -> Finding | None:
    facts = dict(fault["facts"])
    holders = tuple(holder_of(*holder) for holder in facts.pop("holders", ()))
    if facts.get("definition"):
        facts["definition"] = span_of(facts["definition"])

    stacks: dict[Role, tuple[Span, ...]] = {}
    for role, stack in fault["stacks"].items():
        if stack:
            stacks[role] = tuple(map(span_of, stack))
    sites: dict[SiteRole, tuple[Site, ...]] = {}
    for site_role, recorded in fault["sites"].items():
        sites[site_role] = tuple(Site(span_of(site["place"]), site["layout"]) for site in recorded)
    if facts.get("carried"):
        sites["reads"] = (*sites.get("reads", ()), *_updated_attribute(stacks.get("used", ()), sites, sources))

    finding = wording.finding(fault["kind"], sources, stacks, sites, holders, facts, fault["step"])
    if finding is None:
        return None
    return replace(finding, notes=_notes(finding, sources, run))


def _updated_attribute(
    used: tuple[Span, ...], sites: dict[SiteRole, tuple[Site, ...]], sources: Sources
) -> Iterator[Site]:
    """No tap sees the read of `self.total` in `self.total += term`, since that would have to evaluate it twice."""
    for span in used[:1]:
        if span.path in sources and not any(span.contains(read.span) for read in sites.get("reads", ())):
            syntax = syntax_of(sources[span.path])
            statement = syntax.node_at(span)
            if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Attribute):
                yield Site(syntax.span(statement.target))


def holder_of(place: Place, text: str, calls: Iterable[Any]) -> Holder:
    return Holder(span_of(place), text, tuple(calls))


def _notes(finding: Finding, sources: Sources, run: Run | None) -> tuple[str, ...]:
    records = list(run.records.values()) if run else []
    notes = [finding.facts["detail"]] if "detail" in finding.facts else []
    notes += _causes_out_of_reach(finding, sources, records)
    if finding.kind == COMPILED_ONLY:
        notes.append(finding.facts["error"])
    has_old_dynamo = any(record["torch"].startswith(OLD_DYNAMO_VERSIONS) for record in records)
    if has_old_dynamo and _is_spent_only_when_compiled(finding):
        notes.append(OLD_DYNAMO)
    return tuple(dict.fromkeys(notes))


def _causes_out_of_reach(finding: Finding, sources: Sources, records: list[Record]) -> Iterator[str]:
    packages: dict[Path, str] = {}
    for record in records:
        for path, package in record["packages"].items():
            packages[Path(path)] = package

    for role in CAUSES:
        stack = finding.stack(role)
        if not stack or stack[0].path in sources:
            continue
        cause = stack[0]
        where = "outside the paths given"
        if cause.path in packages:
            where = f"in the package {packages[cause.path]}"
        yield f"{shown(cause.path)}:{cause.line} is {where}, which safegrad does not edit"


def _is_spent_only_when_compiled(finding: Finding) -> bool:
    if finding.kind == COMPILED_ONLY:
        return finding.facts["was"] == SPENT
    return finding.kind == COMPILED_SPENT


def span_of(place: Place) -> Span:
    return Span(Path(place[0]), *place[1:])
