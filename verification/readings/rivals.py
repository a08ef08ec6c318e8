"""Gathers every plausible reading of a program, runs them, and drops each doubt that running its rival settles."""

from collections.abc import Iterator
from dataclasses import replace

from ...source.diffs import hunks
from ...source.text import Sources
from ..comparing.agreement import agree
from ..comparing.compare import TRAINING
from ..running.experiments import Experiment
from ..running.runs import Run
from .family import Readings, Rival
from .names import kinds
from .references import Doubt, Reference, reference_from

MOST_NESTED = 3  # rewrites on top of each other
MOST_VARIANTS = 4  # of one rival, that run
UPDATE_NAMES = ("legal-write", "update")  # of one reading: see `_as_update`


def references_of(base: Experiment, oracles: list[Readings]) -> tuple[Reference, ...]:
    references = _numbered(_gather(base, oracles, MOST_NESTED))
    return tuple(_settled(reference, references) for reference in references)


def further_references(
    base: Experiment, known: tuple[Reference, ...], oracles: list[Readings]
) -> tuple[Reference, ...]:
    """The mixed readings that train like none of those that are known. They cost a run each, and are seldom needed."""
    inherited: list[Doubt] = []
    for reference in known:
        if not reference.rewrites and not reference.is_by_slope:
            inherited += _doubts_about_the_program(reference)
    if any(reference.is_by_slope for reference in known):
        return ()

    found: list[Reference] = []
    for oracle in oracles:
        for reference in oracle.mixed_references(base):
            mixed = reference.doubted(*inherited)
            if _is_plausible(mixed) and not _is_redundant(mixed, [*known, *found]):
                found.append(mixed)
    return tuple(_numbered(found))


def _doubts_about_the_program(reference: Reference) -> list[Doubt]:
    """A doubt that no run has raised itself is about the program, and not about one reading of it."""
    own = reference_from(reference.name, reference.experiment).doubts
    return [doubt for doubt in reference.doubts if doubt not in own and doubt.rival != "replay"]


def _is_plausible(mixed: Reference) -> bool:
    """A reading that picks some values as constants counts only if nothing speaks against it."""
    if mixed.experiment.setup.constants:
        return mixed.is_sound
    return mixed.flaw is None


def _is_redundant(mixed: Reference, others: list[Reference]) -> bool:
    """Whether a reference that is at least as sound trains the same."""
    for other in others:
        is_as_sound = other.is_sound or not mixed.is_sound
        if other.flaw is None and is_as_sound and trains_the_same(other, mixed):
            return True
    return False


def trains_the_same(first: Reference, second: Reference, with_output: bool = False) -> bool:
    if first.is_by_slope or second.is_by_slope:
        return False
    scope = first.scope if with_output else TRAINING
    return agree(first.experiment, second.experiment, scope).is_equal


def _gather(base: Experiment, oracles: list[Readings], depth: int) -> list[Reference]:
    references = _aided_references(base, oracles)
    rivals: list[Rival] = []
    if depth > 0 and base.run.succeeded:
        # Every oracle sees the references before any threat is added to them.
        for oracle in oracles:
            rivals += oracle.rivals(base, references)

    rewritten: list[Reference] = []
    for rival in rivals:
        exhausted: list[Run] = []
        found = list(_run_rival(rival, base, oracles, depth, exhausted))
        rewritten += found
        if found or rival.is_named_in_source:
            references = [_threatened(reference, rival) for reference in references]
        if exhausted and not found:
            doubt = Doubt(f"the {rival.name} reading cannot be ruled out: with it, the program {exhausted[0].problem}")
            references = [reference.doubted(doubt) for reference in references]

    # "skip" is offered only where the loss has no slope for finite differences to measure.
    if any("skip" in kinds(reference.name) for reference in rewritten):
        references = [reference for reference in references if not reference.is_by_slope]
    return [*map(_as_update, references), *rewritten]


def _threatened(reference: Reference, rival: Rival) -> Reference:
    if rival.threat and reference.name in rival.threatened:
        return reference.doubted(rival.threat)
    return reference


def _aided_references(base: Experiment, oracles: list[Readings]) -> list[Reference]:
    """The readings that the probe can follow by itself, without rewriting the program."""
    for oracle in oracles:
        if sole := oracle.sole_reference(base):
            return [sole]
    references = [reference_from(_base_name(base, oracles), base)]
    for oracle in oracles:
        references = oracle.references(base, references)
    return references


def _base_name(base: Experiment, oracles: list[Readings]) -> str:
    for oracle in oracles:
        if name := oracle.base_name(base):
            return name
    return "snapshot"


def _as_update(reference: Reference) -> Reference:
    """Beside "copy", the name "legal-write" would not say which of the two it is."""
    if reference.name == "legal-write" and any(doubt.rival == "copy" for doubt in reference.doubts):
        return replace(reference, name="update")
    return reference


def _run_rival(
    rival: Rival, base: Experiment, oracles: list[Readings], depth: int, exhausted: list[Run]
) -> Iterator[Reference]:
    """The runs that have run out of memory are added to `exhausted`."""
    admitted = 0
    for title, sources in rival.variants:
        variant = base.of(sources).varied(aids=frozenset({"snapshot"})).surviving()
        if variant.run.failure and variant.run.failure["origin"] == "memory":
            exhausted.append(variant.run)
        if not variant.run.succeeded or _troubles(variant.run) >= _troubles(base.run):
            continue
        if rival.must_be_differentiated and not _is_differentiated(base.sources, variant):
            continue

        # The rewritten program may still have faults, with readings of their own.
        inner = [each for each in _gather(variant, oracles, depth - 1) if each.flaw is None]
        for reference in inner:
            other_doubts = [doubt for doubt in reference.doubts if doubt != rival.doubt]
            yield replace(
                reference,
                name=_joined(rival.name, reference, is_alone=len(inner) == 1),
                doubts=(rival.doubt, *other_doubts),
                rewrites=(title, *reference.rewrites),
            )
        admitted += 1
        if admitted == MOST_VARIANTS:
            return


def _joined(rival: str, inner: Reference, is_alone: bool) -> str:
    """The name for a rival together with one reading of the program that it leaves."""
    if is_alone and not inner.rewrites and not inner.is_by_slope:
        return rival
    return ",".join(dict.fromkeys([rival, *inner.name.split(",")]))


def _troubles(run: Run) -> int:
    """How many faults and miscounts there are. A rewrite has to leave fewer."""
    miscounts = {each["reason"] for each in run.objections if each["rival"] in ("restrict", "once")}
    return len(run.faults) + len(miscounts)


def _is_differentiated(before: Sources, variant: Experiment) -> bool:
    """Whether a backward ran through each stretch of new lines."""
    for hunk in hunks(before, variant.sources):
        if hunk.new and variant.run.differentiated(hunk.path).isdisjoint(hunk.new):
            return False
    return True


def _numbered(references: list[Reference]) -> list[Reference]:
    """References keep one name if they train the same. They may still differ in what they print."""
    distinct_by_name: dict[str, list[Reference]] = {}
    named = []
    for reference in references:
        distinct = distinct_by_name.setdefault(reference.name, [])
        number = _number_among(distinct, reference)
        if number > len(distinct):
            distinct.append(reference)
        if number == 1:
            named.append(reference)
        else:
            named.append(replace(reference, name=f"{reference.name}-{number}"))
    return named


def _number_among(distinct: list[Reference], reference: Reference) -> int:
    """That of the first which trains the same, or else the next one. They count from 1."""
    for number, other in enumerate(distinct, 1):
        if trains_the_same(other, reference):
            return number
    return len(distinct) + 1


def _settled(reference: Reference, references: list[Reference]) -> Reference:
    if reference.flaw:
        return reference
    standing = [each for each in reference.doubts if not _is_settled(each, reference, references)]
    if standing or not reference.doubts:
        return replace(reference, doubts=tuple(standing))

    # Its run may have been stopped early for the doubts that have now fallen.
    completed = reference.completed()
    others = [other.completed() if other.flaw is None else other for other in references]
    if all(_is_settled(doubt, completed, others) for doubt in reference.doubts):
        return replace(completed, doubts=())
    return reference


def _is_settled(doubt: Doubt, reference: Reference, references: list[Reference]) -> bool:
    """A rival that could not be run settles nothing."""
    others = (other for other in references if other.name != reference.name)
    rivals = [other for other in others if _is_rival(doubt, other)]
    if not rivals:
        return False
    return all(trains_the_same(reference, rival, doubt.concerns_output) for rival in rivals)


def _is_rival(doubt: Doubt, other: Reference) -> bool:
    if other.flaw is not None:
        return False
    kind = kinds(other.name)[0]
    if doubt.rival in UPDATE_NAMES:
        return kind in UPDATE_NAMES
    return kind == doubt.rival
