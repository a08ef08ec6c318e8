"""Turns what the probe recorded into findings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..analysis import wording
from ..analysis.findings import Finding, Holder, Site
from ..probe.protocol import OTHER, Fact, Fault, Place, Role, SiteRole, Stack
from ..source.text import Sources, Span, shown
from ..verification.running.runs import Run, is_loud
from .compiled.rule import COMPILED_JVP, COMPILED_ONLY, COMPILED_STEP
from .stale_graph.rule import COMPILED_SPENT, SPENT

OLD_DYNAMO = (
    "torch 2.0 and 2.1 have a Dynamo bug that loses a compiled module's changes to its own state, so no detach cures "
    "this. Use a newer torch (2.10 runs it), or compile only the stateless part of the model."
)


def findings(sources: Sources, aided: Run | None, plain: Run | None) -> list[Finding]:
    """The faults that stand between a program and a correct run. Those that raise come first.

    `plain` is the run without aids, if there was one: it shows which of the suspects matter.
    """
    faults = aided.faults if aided else []
    loud = [f for f in faults if is_loud(f)]
    silent = [fault for fault in faults if fault["facts"].get("silent")]
    chosen = loud
    if plain and plain.succeeded:
        chosen = silent + loud
    elif plain:
        chosen = loud + [fault for fault in faults if _explains(fault, plain, bool(loud))]
        chosen = chosen or _from_exception(plain, aided)
    found: list[Finding] = []
    for finding in filter(None, (_finding(fault, sources, aided or plain) for fault in chosen)):
        if not any(_is_same(finding, known) for known in found):
            found.append(finding)
    return found


def _is_same(first: Finding, second: Finding) -> bool:
    """One statement can be several operations, as `x[i] += y` is."""

    def overlap(a: Span, b: Span) -> bool:
        return a.contains(b) or b.contains(a)

    if (first.kind, first.stacks.keys()) != (second.kind, second.stacks.keys()):
        return False
    if first.span != second.span and first.expressions("reads"):
        return False
    return all(overlap(stack[0], second.stacks[role][0]) for role, stack in first.stacks.items())


def _explains(fault: Fault, plain: Run, has_eager_faults: bool) -> bool:
    """Whether something that only compiled code minds can be why the plain run failed."""
    kind = plain.failure["kind"] if plain.failure else OTHER
    if fault["kind"] == COMPILED_SPENT:
        return kind == SPENT and not has_eager_faults
    return fault["kind"] == COMPILED_STEP or (fault["kind"] == COMPILED_JVP and kind == OTHER)


def _from_exception(plain: Run, aided: Run | None) -> list[Fault]:
    failure = plain.failure
    if failure is None:
        return []
    is_compilers = failure["kind"] == OTHER or bool(aided and aided.compiled and aided.succeeded)
    kind = COMPILED_ONLY if is_compilers else failure["kind"]
    facts: dict[Fact, Any] = {"error": failure["message"], "was": failure["kind"]}
    stacks: dict[Role, Stack] = {"raised": failure["stack"]}
    return [
        Fault(kind=kind, step=failure["step"], iteration=failure["iteration"], stacks=stacks, sites={}, facts=facts)
    ]


def _finding(fault: Fault, sources: Sources, run: Run | None) -> Finding | None:
    facts = dict(fault["facts"])
    holders = tuple(Holder(_span(place), text, tuple(calls)) for place, text, calls in facts.pop("holders", ()))
    if facts.get("definition"):
        facts["definition"] = _span(facts["definition"])
    stacks: dict[Role, tuple[Span, ...]] = {role: _stack(stack) for role, stack in fault["stacks"].items() if stack}
    sites: dict[SiteRole, tuple[Site, ...]] = {
        role: tuple(Site(_span(s["place"]), s["layout"]) for s in found) for role, found in fault["sites"].items()
    }
    finding = wording.finding(fault["kind"], sources, stacks, sites, holders, facts, fault["step"])
    return finding and replace(finding, notes=tuple(_notes(finding, sources, run)))


def _notes(finding: Finding, sources: Sources, run: Run | None) -> list[str]:
    records = list(run.records.values()) if run else []
    packages = {Path(path): name for record in records for path, name in record["packages"].items()}
    causes = (finding.stack(role)[0] for role in ("made", "saved", "written", "raised") if finding.stack(role))
    outside = dict.fromkeys(span for span in causes if span.path not in sources)
    notes = [
        f"{shown(span.path)}:{span.line} is "
        + (f"in the package {packages[span.path]}" if span.path in packages else "outside the paths given")
        + ", which safegrad does not edit"
        for span in outside
    ]
    if finding.kind == COMPILED_ONLY:
        notes.append(finding.facts["error"])
    is_old = any(record["torch"].startswith(("2.0.", "2.1.")) for record in records)
    if is_old and (finding.kind == COMPILED_SPENT or (finding.kind == COMPILED_ONLY and finding.facts["was"] == SPENT)):
        notes.append(OLD_DYNAMO)
    return list(dict.fromkeys(notes))


def _span(place: Place) -> Span:
    return Span(Path(place[0]), *place[1:])


def _stack(stack: Stack) -> tuple[Span, ...]:
    return tuple(map(_span, stack))
