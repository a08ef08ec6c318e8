"""Gathers every plausible reading of a program, runs them, and drops each doubt that running its rival settles."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ...source.diffs import hunks
from ...source.text import Sources
from ..comparing.agreement import agree
from ..comparing.compare import TRAINING
from ..running.experiments import Experiment
from ..running.runs import Run
from .aided import aided_references, mixed_references
from .readings import kinds
from .references import Doubt, Reference, reference_from
from .slopes import is_flat

MOST_NESTED = 3  # rewrites on top of each other
MOST_VARIANTS = 4  # of one rival, that run


@dataclass(frozen=True)
class Rival:
    """A reading that only a rewritten program can follow."""

    name: str
    variants: Iterable[tuple[str, Sources]]  # the title of each way to write it, and its result
    doubt: Doubt  # what speaks against it
    threat: Doubt | None = None  # what it holds against the readings of the unchanged program, once it proves possible
    threatened: tuple[str, ...] = ()  # their names
    is_named_in_source: bool = False  # then the threat holds even if no variant runs
    must_be_differentiated: bool = False  # whether a variant is pointless unless gradients flow through it


# Proposes the rivals of a program, given its run with the fewest aids and the readings so far.
Rewriter = Callable[[Experiment, list[Reference]], Iterable[Rival]]


def references_of(base: Experiment, rewriter: Rewriter) -> tuple[Reference, ...]:
    references = _numbered(_gather(base, rewriter, MOST_NESTED))
    return tuple(_settled(reference, references) for reference in references)


def further_references(base: Experiment, known: tuple[Reference, ...]) -> tuple[Reference, ...]:
    """The mixed readings that train like none of those that are known. They cost a run each, and are seldom needed."""
    # A doubt that no run has raised itself is about the program, and not about one reading of it.
    inherited = [doubt for each in known if not each.rewrites and not each.is_by_slope for doubt in _foreign(each)]
    if any(each.is_by_slope for each in known):
        return ()
    found: list[Reference] = []
    for mixed in mixed_references(base):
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


def _gather(base: Experiment, rewriter: Rewriter, depth: int) -> list[Reference]:
    references = aided_references(base)
    rewritten: list[Reference] = []
    for rival in rewriter(base, references) if depth and base.run.succeeded else ():
        if rival.name in ("skip", "zero") and not is_flat(base):
            continue
        found = list(_run_rival(rival, base, rewriter, depth))
        rewritten += found
        if rival.threat and (found or rival.is_named_in_source):
            references = [each.doubted(rival.threat) if each.name in rival.threatened else each for each in references]
    if any("skip" in kinds(each.name) for each in rewritten):
        references = [each for each in references if not each.is_by_slope]
    return [*map(_as_update, references), *rewritten]


def _as_update(reference: Reference) -> Reference:
    """Beside "copy", the name "legal-write" would not say which of the two it is."""
    if reference.name == "legal-write" and any(doubt.rival == "copy" for doubt in reference.doubts):
        return replace(reference, name="update")
    return reference


def _run_rival(rival: Rival, base: Experiment, rewriter: Rewriter, depth: int) -> Iterator[Reference]:
    admitted = 0
    for title, sources in rival.variants:
        trial = base.of(sources).varied(aids=frozenset({"snapshot"})).surviving()
        if not trial.run.succeeded or _troubles(trial.run) >= _troubles(base.run):
            continue
        if rival.must_be_differentiated and not _is_differentiated(base.sources, trial):
            continue
        inner = [each for each in _gather(trial, rewriter, depth - 1) if each.flaw is None]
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
