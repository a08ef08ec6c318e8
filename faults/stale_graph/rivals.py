"""The readings of an old graph that only a rewritten program can follow."""

from collections.abc import Iterator
from pathlib import Path

from ...analysis.findings import Finding
from ...analysis.resets import is_in_a_loop, resets_of
from ...codemods.candidate import Candidate, Project
from ...codemods.graphs import count_once, one_step, reset_state, reset_total, step_order
from ...codemods.writes import out_of_place
from ...source.text import Span
from ...verification.oracles.oracle import Rival
from ...verification.oracles.references import Doubt, Reference
from ...verification.running.experiments import Experiment
from ...verification.running.runs import Run
from ..rewriting import is_suspected, place_of, variants

OLD_GRAPH_READINGS = ("snapshot", "cut", "replay")


def resets(base: Experiment, known: list[Reference], carried: list[Finding]) -> Iterator[Rival]:
    """The state may be meant to start afresh at each step."""
    project = Project(base.sources)
    run = next((reference.run for reference in known if reference.name == "cut"), base.run)
    for index, finding in enumerate(carried):
        written = list(resets_of(finding, base.sources))
        # A total that the program restarts now and then is meant to run on in between, if only to be printed.
        is_restarted = any(is_in_a_loop(reset, base.sources) for reset in written)
        doubt = Doubt("the state may be meant to carry over from step to step", "cut", is_restarted)
        unused = [reset for reset in written if reset.line not in run.ran_after_construction(reset.path)]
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


def _reset_candidates(finding: Finding, project: Project, unused: list[Span]) -> Iterator[Candidate]:
    totals = list(reset_total.propose(finding, project))
    yield from totals or reset_state.propose(finding, project, unused)


def copies(base: Experiment, carried: list[Finding]) -> Iterator[Rival]:
    """A constant may have become state only through a write in place."""
    for finding in carried:
        at = place_of(next(iter(finding.stack("used")), finding.span))
        yield Rival(
            "copy",
            variants(base, out_of_place.at, finding, Project(base.sources), "used"),
            doubt=Doubt(f"the write at {at} may be meant to update state", "cut"),
            threat=Doubt(
                f"only the write in place at {at} makes this state, so it may be meant to stay constant", "copy"
            ),
            threatened=OLD_GRAPH_READINGS,
            must_be_differentiated=True,
        )


def accounts(base: Experiment, shared: list[Finding]) -> Iterator[Rival]:
    """The ways to put right a gradient that reaches the wrong optimizer, or that counts twice."""
    project = Project(base.sources)
    if leaking := _objected_backwards(base.run, "restrict"):
        doubt = Doubt("the gradient that reaches another optimizer's weights may be meant for them")
        yield Rival("restrict", variants(base, step_order.restrict, leaking[:1], project), doubt)
    earlier = _objected_backwards(base.run, "once")
    if not earlier:
        return
    later = [span for finding in shared for span in finding.stack("read")[:1]]
    reason = "the two backward passes are of different losses, and either may be the one that is meant"
    in_the_last = variants(base, count_once.propose, earlier, later, project)
    yield Rival("last-backward", in_the_last, Doubt(reason, "first-backward"))
    if set(earlier).isdisjoint(later):
        in_the_first = variants(base, count_once.propose, later, earlier, project)
        yield Rival("first-backward", in_the_first, Doubt(reason, "last-backward"))


def _objected_backwards(run: Run, rival: str) -> list[Span]:
    stacks = (objection["stack"] for objection in run.objections if objection["rival"] == rival)
    places = (stack[0] for stack in stacks if stack)
    return [Span(Path(place[0]), *place[1:]) for place in places]


def sums(base: Experiment, shared: list[Finding]) -> Iterator[Rival]:
    """Two steps of one optimizer may be meant as one."""
    for finding in shared[:1]:
        yield Rival(
            "sum",
            variants(base, one_step.propose, finding, Project(base.sources)),
            doubt=Doubt("the optimizer may be meant to step after each backward", "replay"),
            threat=Doubt("one optimizer steps after each of two backward passes, and one step may be meant", "sum"),
            threatened=("replay",),
        )
