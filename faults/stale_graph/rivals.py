"""The readings of an old graph that only a rewritten program can follow."""

from collections.abc import Iterator

from ...analysis.findings import Finding
from ...analysis.resets import is_in_a_loop, resets_of
from ...codemods.candidate import Candidate, Project
from ...codemods.graphs import count_once, one_step, reset_state, reset_total, step_order
from ...codemods.writes import out_of_place
from ...source.text import Span
from ...verification.readings.family import Rival
from ...verification.readings.references import Doubt, Reference
from ...verification.running.experiments import Experiment
from ...verification.running.runs import Run
from ..diagnosis import span_of
from ..rewriting import is_suspected, place_in, place_of, variants

OLD_GRAPH_READINGS = ("snapshot", "cut", "replay")
MAY_CARRY_OVER = "the state may be meant to carry over from step to step"
MAY_BE_FOR_THEM = "the gradient that reaches another optimizer's weights may be meant for them"
EITHER_BACKWARD = "the two backward passes are of different losses, and either may be the one that is meant"
MAY_BE_TWO_STEPS = "the optimizer may be meant to step after each backward"
MAY_BE_ONE_STEP = "one optimizer steps after each of two backward passes, and one step may be meant"


def resets(base: Experiment, known: list[Reference], carried: list[Finding]) -> Iterator[Rival]:
    """The state may be meant to start afresh at each step."""
    project = Project(base.sources)
    run = next((reference.run for reference in known if reference.name == "cut"), base.run)
    for index, finding in enumerate(carried):
        written = list(resets_of(finding, base.sources))
        # A total that the program restarts now and then is meant to run on in between, if only to be printed.
        is_restarted = any(is_in_a_loop(reset, base.sources) for reset in written)
        doubt = Doubt(MAY_CARRY_OVER, "cut", concerns_output=is_restarted)

        unused = [reset for reset in written if not _ran_after_construction(reset, run)]
        if unused:
            place = place_of(unused[0])
            reason = f"{place} would reset the state but never runs, so the state may not be meant to carry over"
            yield Rival(
                "reset",
                variants(base, _reset_candidates, finding, project, unused),
                doubt=doubt,
                threat=Doubt(reason, "reset", concerns_output=True),
                threatened=OLD_GRAPH_READINGS,
                is_named_in_source=True,
            )
        elif index == 0 and is_suspected("reset", known):
            yield Rival("reset", variants(base, _reset_candidates, finding, project, []), doubt)


def _ran_after_construction(reset: Span, run: Run) -> bool:
    return reset.line in run.ran_after_construction(reset.path)


def _reset_candidates(finding: Finding, project: Project, unused: list[Span]) -> Iterator[Candidate]:
    totals = list(reset_total.propose(finding, project))
    yield from totals or reset_state.propose(finding, project, unused)


def copies(base: Experiment, carried: list[Finding]) -> Iterator[Rival]:
    """A constant may have become state only through a write in place."""
    project = Project(base.sources)
    for finding in carried:
        # A total that starts from zero has no other name, so a new tensor would be carried all the same.
        if any(variants(base, reset_total.propose, finding, project)):
            continue
        place = place_in(finding, "used")
        reason = f"only the write in place at {place} makes this state, so it may be meant to stay constant"
        yield Rival(
            "copy",
            variants(base, out_of_place.at, finding, project, "used"),
            doubt=Doubt(f"the write at {place} may be meant to update state", "cut"),
            threat=Doubt(reason, "copy"),
            threatened=OLD_GRAPH_READINGS,
            must_be_differentiated=True,
        )


def accounts(base: Experiment, shared: list[Finding]) -> Iterator[Rival]:
    """The ways to put right a gradient that reaches the wrong optimizer, or that counts twice."""
    project = Project(base.sources)
    leaking = _objected_backwards(base.run, "restrict")
    if leaking:
        restricted = variants(base, step_order.restrict, leaking[:1], project)
        yield Rival("restrict", restricted, Doubt(MAY_BE_FOR_THEM))

    earlier = _objected_backwards(base.run, "once")
    if not earlier:
        return
    later = [finding.stack("read")[0] for finding in shared if finding.stack("read")]
    in_the_last = variants(base, count_once.propose, earlier, later, project)
    yield Rival("last-backward", in_the_last, Doubt(EITHER_BACKWARD, "first-backward"))
    if set(earlier).isdisjoint(later):
        in_the_first = variants(base, count_once.propose, later, earlier, project)
        yield Rival("first-backward", in_the_first, Doubt(EITHER_BACKWARD, "last-backward"))


def _objected_backwards(run: Run, rival: str) -> list[Span]:
    """The backward calls of which the run says that this reading may hold instead."""
    stacks = (objection["stack"] for objection in run.objections if objection["rival"] == rival)
    return [span_of(stack[0]) for stack in stacks if stack]


def sums(base: Experiment, shared: list[Finding]) -> Iterator[Rival]:
    """Two steps of one optimizer may be meant as one."""
    if not shared:
        return
    yield Rival(
        "sum",
        variants(base, one_step.propose, shared[0], Project(base.sources)),
        doubt=Doubt(MAY_BE_TWO_STEPS, "replay"),
        threat=Doubt(MAY_BE_ONE_STEP, "sum"),
        threatened=("replay",),
    )
