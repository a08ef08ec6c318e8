"""Gathers every plausible reading of a program, runs them, and drops each doubt that running its rival settles."""

from collections.abc import Iterator
from dataclasses import replace

from ...source.diffs import hunks
from ...source.text import Sources
from ..comparing.agreement import agree
from ..comparing.compare import TRAINING
from ..running.experiments import Experiment
from ..running.runs import Run
from .oracle import Oracle, Rival
from .readings import kinds
from .references import Doubt, Reference, reference_from

MOST_NESTED = 3  # rewrites on top of each other
MOST_VARIANTS = 4  # of one rival, that run


def references_of(base: Experiment, oracles: list[Oracle]) -> tuple[Reference, ...]:
    references = _numbered(_gather(base, oracles, MOST_NESTED))
    return tuple(_settled(reference, references) for reference in references)


def further_references(base: Experiment, known: tuple[Reference, ...], oracles: list[Oracle]) -> tuple[Reference, ...]:
    """The mixed readings that train like none of those that are known. They cost a run each, and are seldom needed."""
    # A doubt that no run has raised itself is about the program, and not about one reading of it.
    inherited = [doubt for each in known if not each.rewrites and not each.is_by_slope for doubt in _foreign(each)]
    if any(each.is_by_slope for each in known):
        return ()
    found: list[Reference] = []
    for mixed in (mixed for oracle in oracles for mixed in oracle.mixed_references(base)):
        mixed = mixed.doubted(*inherited)
        is_plausible = mixed.flaw is None and (mixed.is_sound or not mixed.experiment.setup.constants)
        others = (other for other in (*known, *found) if other.flaw is None and other.is_sound >= mixed.is_sound)
        if is_plausible and not any(trains_the_same(other, mixed) for other in others):
            found.append(mixed)
    return tuple(_numbered(found))


def _foreign(reference: Reference) -> list[Doubt]:
    own = reference_from(reference.name, reference.experiment).doubts
    return [doubt for doubt in reference.doubts if doubt not in own and doubt.rival != "replay"]


def trains_the_same(first: Reference, second: Reference, with_output: bool = False) -> bool:
    if first.is_by_slope or second.is_by_slope:
        return False
    scope = first.scope if with_output else TRAINING
    return agree(first.experiment, second.experiment, scope).is_equal


def _gather(base: Experiment, oracles: list[Oracle], depth: int) -> list[Reference]:
    references = _aided_references(base, oracles)
    can_rewrite = depth > 0 and base.run.succeeded
    rivals = [rival for oracle in oracles if can_rewrite for rival in oracle.rivals(base, references)]
    rewritten: list[Reference] = []
    for rival in rivals:
        found = list(_run_rival(rival, base, oracles, depth))
        rewritten += found
        if rival.threat and (found or rival.is_named_in_source):
            references = [each.doubted(rival.threat) if each.name in rival.threatened else each for each in references]
    if any("skip" in kinds(each.name) for each in rewritten):
        references = [each for each in references if not each.is_by_slope]
    return [*map(_as_update, references), *rewritten]


def _aided_references(base: Experiment, oracles: list[Oracle]) -> list[Reference]:
    """The readings that the probe can follow by itself, without rewriting the program."""
    for oracle in oracles:
        if sole := oracle.sole_reference(base):
            return [sole]
    names = (oracle.base_name(base) for oracle in oracles)
    references = [reference_from(next(filter(None, names), "snapshot"), base)]
    for oracle in oracles:
        references = oracle.references(base, references)
    return references


def _as_update(reference: Reference) -> Reference:
    """Beside "copy", the name "legal-write" would not say which of the two it is."""
    if reference.name == "legal-write" and any(doubt.rival == "copy" for doubt in reference.doubts):
        return replace(reference, name="update")
    return reference


def _run_rival(rival: Rival, base: Experiment, oracles: list[Oracle], depth: int) -> Iterator[Reference]:
    admitted = 0
    for title, sources in rival.variants:
        trial = base.of(sources).varied(aids=frozenset({"snapshot"})).surviving()
        if not trial.run.succeeded or _troubles(trial.run) >= _troubles(base.run):
            continue
        if rival.must_be_differentiated and not _is_differentiated(base.sources, trial):
            continue
        inner = [each for each in _gather(trial, oracles, depth - 1) if each.flaw is None]
        for reference in inner:
            name = _joined(rival.name, reference, is_alone=len(inner) == 1)
            doubts = (rival.doubt, *(doubt for doubt in reference.doubts if doubt != rival.doubt))
            yield replace(reference, name=name, doubts=doubts, rewrites=(title, *reference.rewrites))
        admitted += 1
        if admitted == MOST_VARIANTS:
            return


def _joined(rival: str, inner: Reference, is_alone: bool) -> str:
    if is_alone and not inner.rewrites and not inner.is_by_slope:
        return rival
    return ",".join(dict.fromkeys([rival, *inner.name.split(",")]))


def _troubles(run: Run) -> int:
    accounting = {objection["reason"] for objection in run.objections if objection["rival"] in ("restrict", "once")}
    return len(run.faults) + len(accounting)


def _is_differentiated(before: Sources, trial: Experiment) -> bool:
    return all(trial.run.differentiated(hunk.path) & set(hunk.new) for hunk in hunks(before, trial.sources) if hunk.new)


def _numbered(references: list[Reference]) -> list[Reference]:
    """References keep one name if they train the same. They may still differ in what they print."""
    firsts: dict[str, list[Reference]] = {}
    named = []
    for reference in references:
        known = firsts.setdefault(reference.name, [])
        index = next((index for index, first in enumerate(known) if trains_the_same(first, reference)), len(known))
        if index == len(known):
            known.append(reference)
        named.append(replace(reference, name=f"{reference.name}-{index + 1}") if index else reference)
    return named


def _settled(reference: Reference, references: list[Reference]) -> Reference:
    if reference.flaw:
        return reference
    standing = tuple(doubt for doubt in reference.doubts if not _is_settled(doubt, reference, references))
    if standing or not reference.doubts:
        return replace(reference, doubts=standing)
    # Its run may have been stopped early for the doubts that have now fallen.
    completed = reference.completed()
    others = [other.completed() if other.flaw is None else other for other in references]
    is_settled = all(_is_settled(doubt, completed, others) for doubt in reference.doubts)
    return replace(completed, doubts=()) if is_settled else reference


def _is_settled(doubt: Doubt, reference: Reference, references: list[Reference]) -> bool:
    """A rival that could not be run settles nothing."""
    rivals = [other for other in references if _is_rival(doubt, other) and other.name != reference.name]
    return bool(rivals) and all(trains_the_same(reference, rival, doubt.concerns_output) for rival in rivals)


def _is_rival(doubt: Doubt, other: Reference) -> bool:
    names = {"legal-write", "update"} if doubt.rival in ("legal-write", "update") else {doubt.rival}
    return other.flaw is None and kinds(other.name)[0] in names
