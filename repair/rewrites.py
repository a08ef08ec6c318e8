"""Proposes the readings that only a rewritten program can follow. The judge runs them, and decides what they show."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..analysis.findings import Finding
from ..analysis.resets import is_in_a_loop, resets_of
from ..codemods.candidate import Candidate, Project
from ..codemods.exits import constant_loss
from ..codemods.graphs import count_once, one_step, reset_state, reset_total, step_order
from ..codemods.registry import OLD_GRAPHS, applied
from ..codemods.writes import copy_alias, out_of_place
from ..source.text import Span, shown
from ..verification.oracles.references import Doubt, Reference
from ..verification.oracles.rivals import Rival
from ..verification.running.experiments import Experiment
from .diagnosis import findings

MOST_FINDINGS = 3
OLD_GRAPH_READINGS = ("snapshot", "cut", "replay")
CONSTANT_LOSS = "the loss is a constant on some batches, and skipping the step differs from a zero gradient"


def rivals_of(base: Experiment, references: list[Reference]) -> Iterator[Rival]:
    rewriter = _Rewriter(base, references)
    yield from rewriter.resets()
    yield from rewriter.copies()
    yield from rewriter.aliases()
    yield from rewriter.accounts()
    yield from rewriter.sums()
    yield from rewriter.constant_losses()


class _Rewriter:
    def __init__(self, base: Experiment, references: list[Reference]) -> None:
        self.base, self.references, self.project = base, references, Project(base.sources)
        self.findings = findings(base.sources, base.run, None)
        stale = [finding for finding in self.findings if finding.kind in OLD_GRAPHS]
        self.carried = [finding for finding in stale if finding.facts.get("carried")][:MOST_FINDINGS]
        self.shared = [finding for finding in stale if not finding.facts.get("carried")]

    def _variants(self, propose: Callable[..., Iterable[Candidate]], *arguments: object) -> Iterator[tuple]:
        for candidate, sources in applied(lambda: propose(*arguments), self.base.sources):
            yield candidate.title, sources

    def resets(self) -> Iterator[Rival]:
        run = next((each.run for each in self.references if each.name == "cut"), self.base.run)
        is_suspected = any(doubt.rival == "reset" for each in self.references for doubt in each.doubts)
        is_proposed = False
        for finding in self.carried:
            resets = list(resets_of(finding, self.base.sources))
            # A total that the program restarts now and then is meant to run on in between, if only to be printed.
            is_restarted = any(is_in_a_loop(reset, self.base.sources) for reset in resets)
            doubt = Doubt("the state may be meant to carry over from step to step", "cut", is_restarted)
            unused = [reset for reset in resets if reset.line not in run.ran_after_construction(reset.path)]
            if unused:
                place = f"{shown(unused[0].path)}:{unused[0].line}"
                reason = f"{place} would reset the state but never runs, so the state may not be meant to carry over"
                variants = self._variants(_resets, finding, self.project, unused)
                yield Rival("reset", variants, doubt, Doubt(reason, "reset", True), OLD_GRAPH_READINGS, True)
            elif is_suspected and not is_proposed:
                yield Rival("reset", self._variants(_resets, finding, self.project, []), doubt)
            is_proposed = True

    def copies(self) -> Iterator[Rival]:
        is_suspected = any(doubt.rival == "copy" for each in self.references for doubt in each.doubts)
        readings = ("update", "scratch") if is_suspected else ("update",)
        updates = [finding for finding in self.findings if finding.facts.get("reading") in readings]
        for finding in updates[:MOST_FINDINGS]:
            at = _place(finding.stack("written") or (finding.span,))
            yield Rival(
                "copy",
                self._variants(out_of_place.at, finding, self.project, "written"),
                Doubt(f"the write at {at} may be meant to change the tensor itself", "update"),
                Doubt(f"the write at {at} may be an update or part of the loss", "copy"),
                ("legal-write",),
                must_be_differentiated=True,
            )
        for finding in self.carried:
            at = _place(finding.stack("used") or (finding.span,))
            yield Rival(
                "copy",
                self._variants(out_of_place.at, finding, self.project, "used"),
                Doubt(f"the write at {at} may be meant to update state", "cut"),
                Doubt(f"only the write in place at {at} makes this state, so it may be meant to stay constant", "copy"),
                OLD_GRAPH_READINGS,
                must_be_differentiated=True,
            )

    def aliases(self) -> Iterator[Rival]:
        for finding in [finding for finding in self.findings if finding.stack("written")][:MOST_FINDINGS]:
            at, keeper = _place(finding.stack("written")), self.references[0].name
            yield Rival(
                "copy",
                self._variants(copy_alias.propose, finding, self.project),
                Doubt(f"the write at {at} may be meant to change the tensor under both of its names", keeper),
                Doubt(f"the tensor written at {at} is then read under two names, so a copy may be missing", "copy"),
                (keeper,),
            )

    def accounts(self) -> Iterator[Rival]:
        if leaking := self._objected("restrict"):
            doubt = Doubt("the gradient that reaches another optimizer's weights may be meant for them")
            yield Rival("restrict", self._variants(step_order.restrict, leaking[:1], self.project), doubt)
        if earlier := self._objected("once"):
            later = [span for finding in self.shared for span in finding.stack("read")[:1]]
            reason = "the two backward passes are of different losses, and either may be the one that is meant"
            variants = self._variants(count_once.propose, earlier, later, self.project)
            yield Rival("last-backward", variants, Doubt(reason, "first-backward"))
            if set(earlier).isdisjoint(later):
                variants = self._variants(count_once.propose, later, earlier, self.project)
                yield Rival("first-backward", variants, Doubt(reason, "last-backward"))

    def _objected(self, rival: str) -> list[Span]:
        """The backward calls that the accounting objects to."""
        stacks = (objection["stack"] for objection in self.base.run.objections if objection["rival"] == rival)
        return [Span(Path(stack[0][0]), *stack[0][1:]) for stack in stacks if stack]

    def sums(self) -> Iterator[Rival]:
        for finding in self.shared[:1]:
            yield Rival(
                "sum",
                self._variants(one_step.propose, finding, self.project),
                Doubt("the optimizer may be meant to step after each backward", "replay"),
                Doubt("one optimizer steps after each of two backward passes, and one step may be meant", "sum"),
                ("replay",),
            )

    def constant_losses(self) -> Iterator[Rival]:
        if not self.base.run.has_gradient:
            return
        for finding in [finding for finding in self.findings if finding.kind == "no-graph"][:1]:
            yield Rival("skip", self._variants(constant_loss.skip, finding, self.project), Doubt(CONSTANT_LOSS, "zero"))
            yield Rival("zero", self._variants(constant_loss.zero, finding, self.project), Doubt(CONSTANT_LOSS, "skip"))


def _resets(finding: Finding, project: Project, unused: list[Span]) -> Iterator[Candidate]:
    totals = list(reset_total.propose(finding, project))
    yield from totals or reset_state.propose(finding, project, unused)


def _place(stack: tuple[Span, ...]) -> str:
    return f"{shown(stack[0].path)}:{stack[0].line}"
