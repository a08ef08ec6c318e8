"""Gathers the readings of a program, and decides whether the user has to choose among them.

The kind of fault fixes the readings, and each is an intervention in the unpatched program. Every reading starts with a
doubt for each of the others. Only three things take a doubt away:

- the other reading has a named flaw, such as a weight that would never learn;
- it trains the same;
- the run shows a named default, which the verdict then states.

So a reading that safegrad cannot follow, or a program that it does not understand, costs a question.
"""

from collections.abc import Iterator
from dataclasses import replace

from ...probe.vocabulary import COPY
from ..comparing.agreement import Agreement, agree
from ..comparing.compare import TRAINING
from ..comparing.pairs import Scope
from ..running.experiments import Experiment, anticipating
from ..running.runs import Run, is_loud
from .family import Alternative, Readings
from .names import kinds, meaning
from .references import Doubt, Reference, flaw_of, reference_from

UPDATE_NAMES = ("legal-write", "update")  # of one reading: see `_as_update`
ONLY_LOSSES = Scope(gradients=False, losses=True)


def references_of(base: Experiment, families: list[Readings], despite_defaults: bool = False) -> tuple[Reference, ...]:
    """Without those that a default sets aside, unless they are asked for."""
    references = _numbered(_gather(base, families, despite_defaults, passed=frozenset()))
    references = [_doubted_for_each_other(reference, references) for reference in references]
    settled = [_settled(reference, references) for reference in references]
    return tuple(_as_update(each) for each in settled if not _is_a_twin(each, settled))


def set_aside(base: Experiment, known: tuple[Reference, ...], families: list[Readings]) -> tuple[Reference, ...]:
    """The readings that a default has set aside. The user may still choose one, or bring a patch that follows it."""
    assumptions = [assumption for reference in known for assumption in reference.assumptions]
    names = {reference.name for reference in known}
    reason = f"safegrad assumes that {assumptions[0]}" if assumptions else "nothing in the run speaks for it"
    every = references_of(base, families, despite_defaults=True)
    return tuple(each.doubted(Doubt(reason)) for each in every if each.name not in names and each.flaw is None)


def mixed_references(base: Experiment, known: tuple[Reference, ...], families: list[Readings]) -> tuple[Reference, ...]:
    """Those that give each of several faults a reading of its own. They cost a run each, and are seldom needed."""
    if any(reference.is_by_slope for reference in known):
        return ()
    # What speaks for another way to run the program speaks against a mixed reading too.
    inherited = [doubt for each in known if each.origin is None for doubt in each.doubts if doubt.is_about_the_program]
    mixed: list[Reference] = []
    for reference in (each for family in families for each in family.mixed_references(base)):
        if reference.flaw is None and not _is_redundant(reference, [*known, *mixed]):
            mixed.append(reference.doubted(*inherited))
    mixed = _numbered(mixed)
    # A mixed reading sets aside only those that a run has found fault with.
    standing = [each for each in (*known, *mixed) if not any(doubt.is_evidence for doubt in each.doubts)]
    return tuple(_doubted_for_each_other(each, standing) for each in mixed)


def _is_redundant(mixed: Reference, others: list[Reference]) -> bool:
    """Whether a reference that is at least as sound trains the same."""
    for other in others:
        is_as_sound = other.is_sound or not mixed.is_sound
        if other.flaw is None and is_as_sound and trains_the_same(other, mixed):
            return True
    return False


def trains_the_same(first: Reference, second: Reference, with_output: bool = False) -> bool:
    if first.is_by_slope != second.is_by_slope:
        return False
    agreement = _agreement(first, second, with_output)
    return agreement.is_equal and not (with_output and agreement.comparison.gaps)


def _agreement(first: Reference, second: Reference, with_output: bool = False) -> Agreement:
    if first.is_by_slope:
        # Finite differences give the same gradients to the same losses.
        return agree(first.experiment, second.experiment, ONLY_LOSSES)
    return agree(first.experiment, second.experiment, first.scope if with_output else TRAINING)


def _gather(base: Experiment, families: list[Readings], everything: bool, passed: frozenset[str]) -> list[Reference]:
    """`passed` names the alternatives that have been taken or left already."""
    known = _by_gradient_flow(base, families, everything)
    if not base.run.succeeded:
        return known
    alternatives = [each for family in families for each in family.alternatives(base, known, everything)]
    alternatives = [each for each in alternatives if each.interventions and each.name not in passed]

    found: list[Reference] = []
    with anticipating(*(each.applied_to(base) for each in alternatives)):
        for alternative in alternatives:
            passed |= {alternative.name}
            variant = alternative.applied_to(base)
            flaw = flaw_of(variant.run)
            if flaw and flaw.is_ours:
                found.append(Reference(alternative.name, variant, flaw=flaw, origin=base))
            else:
                found += _following(alternative, base, known, families, everything, passed)

    # "skip" is listed only where the loss has no slope for finite differences to measure.
    if any("skip" in kinds(reference.name) for reference in found):
        known = [reference for reference in known if not reference.is_by_slope]
    return [*known, *found]


def _by_gradient_flow(base: Experiment, families: list[Readings], everything: bool) -> list[Reference]:
    """The readings that change where gradients flow, and nothing that the program does."""
    for family in families:
        if sole := family.sole_reference(base):
            return [sole]
    names = (family.base_name(base) for family in families)
    references = [reference_from(next(filter(None, names), "snapshot"), base)]
    for family in families:
        references = family.references(base, references, everything)
    return references


def _following(
    alternative: Alternative,
    base: Experiment,
    known: list[Reference],
    families: list[Readings],
    everything: bool,
    passed: frozenset[str],
) -> Iterator[Reference]:
    """The program's remaining faults have readings of their own."""
    variant = alternative.applied_to(base)
    effective = alternative.interventions & variant.run.effective
    if not effective:
        return
    inner = list(_alike_on_top(alternative, known)) if alternative.is_usually_alike else []
    if not inner:
        alternative = replace(alternative, interventions=effective)
        variant = alternative.applied_to(base)
        if not variant.run.succeeded or _loud_kinds(variant.run) - _loud_kinds(base.run):
            return
        inner = _gather(variant, families, everything, passed)

    is_alone = sum(reference.flaw is None for reference in inner) == 1
    for reference in inner:
        is_plain = is_alone and reference.origin is None and not reference.is_by_slope
        names = [alternative.name] if is_plain else dict.fromkeys([alternative.name, *reference.name.split(",")])
        if reference.flaw is None or reference.flaw.is_ours:
            named = replace(reference, name=",".join(names), origin=base, described=None)
            yield named.doubted(*alternative.doubts)


def _alike_on_top(alternative: Alternative, known: list[Reference]) -> list[Reference]:
    """Each known reading with the alternative too, if that changes none of them. It spares listing them afresh."""
    plausible = [reference for reference in known if reference.flaw is None]
    on_top = [replace(each, experiment=alternative.applied_to(each.experiment)) for each in plausible]
    pairs = zip(plausible, on_top, strict=True)
    return (
        on_top if all(new.run.succeeded and trains_the_same(old, new, with_output=True) for old, new in pairs) else []
    )


def _loud_kinds(run: Run) -> set[object]:
    return {fault["kind"] for fault in run.faults if is_loud(fault)}


def _doubted_for_each_other(reference: Reference, references: list[Reference]) -> Reference:
    doubts = []
    for other in references:
        reason = f"it may instead be meant to {meaning(other.name)}"
        # Whether other names see a write matters to what the program reports, too.
        concerns_output = (COPY in kinds(other.name)) != (COPY in kinds(reference.name))
        doubt = Doubt(
            reason, other.name, concerns_output, is_evidence=False, is_about_the_program=other.origin is not None
        )
        if other.name != reference.name and other.flaw is None:
            doubts.append(doubt)
        elif other.name != reference.name and other.flaw and other.flaw.is_ours:
            doubts.append(replace(doubt, reason=f"{reason}, which safegrad cannot try: {other.flaw.reason}"))
    return reference.doubted(*doubts)


def _numbered(references: list[Reference]) -> list[Reference]:
    """References keep one name if they train the same. They may still differ in what they print."""
    distinct_by_name: dict[str, list[Reference]] = {}
    named = []
    for reference in references:
        distinct = distinct_by_name.setdefault(reference.name, [])
        alike = (number for number, other in enumerate(distinct, 1) if trains_the_same(other, reference))
        number = next(alike, len(distinct) + 1)
        if number > len(distinct):
            distinct.append(reference)
        named.append(reference if number == 1 else replace(reference, name=f"{reference.name}-{number}"))
    return named


def _settled(reference: Reference, references: list[Reference]) -> Reference:
    """Without the doubts whose readings train the same."""
    if reference.flaw or not reference.doubts:
        return reference
    standing = [each for each in reference.doubts if not _is_settled(each, reference, references)]
    if standing:
        return replace(reference, doubts=tuple(standing)).doubted(*_lack_of_repeatability(reference, references))

    # Its run may have been stopped early for the doubts that have now fallen.
    completed = reference.completed()
    others = [other.completed() if other.flaw is None else other for other in references]
    if all(_is_settled(doubt, completed, others) for doubt in reference.doubts):
        return replace(completed, doubts=())
    return reference


def _is_settled(doubt: Doubt, reference: Reference, references: list[Reference]) -> bool:
    """What a run holds against its own reading stays, if the reading that it points to is impossible too."""
    others = [other for other in references if other.name != reference.name and _is_named_by(doubt, other)]
    return bool(others) and all(trains_the_same(reference, other, doubt.concerns_output) for other in others)


def _is_named_by(doubt: Doubt, other: Reference) -> bool:
    if other.flaw is not None:
        return False
    if not doubt.is_evidence:
        return other.name == doubt.other_reading
    kind = kinds(other.name)[0]
    return kind == doubt.other_reading or (kind in UPDATE_NAMES and doubt.other_reading in UPDATE_NAMES)


def _lack_of_repeatability(reference: Reference, references: list[Reference]) -> Iterator[Doubt]:
    """Where no two runs are alike, that is what the user has to hear."""
    for other in references:
        is_comparable = other.name != reference.name and other.flaw is None and not other.is_by_slope
        if is_comparable and (reason := _agreement(reference, other).doubt):
            yield Doubt(reason)
            return


def _is_a_twin(reference: Reference, references: list[Reference]) -> bool:
    """Whether its interventions have made no difference at all to a reading that is no more in doubt."""
    for other in references if reference.origin and reference.flaw is None else ():
        is_as_sound = other.origin is None and other.flaw is None and (other.is_sound or not reference.is_sound)
        if is_as_sound and kinds(reference.name)[0] == COPY and trains_the_same(other, reference, with_output=True):
            return True
    return False


def _as_update(reference: Reference) -> Reference:
    """Beside "copy", the name "legal-write" would not say which of the two it is."""
    if reference.name == "legal-write" and any(doubt.other_reading == COPY for doubt in reference.doubts):
        return replace(reference, name="update")
    return reference
