"""Runs two configurations, lines them up, and has them judged."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...probe.comparing.format import Feature
from ...source.discovery import load
from ...verification.comparing.by_value import Pairing
from ...verification.comparing.tracks import joined
from ...verification.configurations.decision import decide
from ...verification.configurations.lineup import Lineup, line_up
from ...verification.configurations.narrowing.locating import locate
from ...verification.configurations.ranks import Runs, configurations, trainers
from ...verification.configurations.sides import Sides, likely_noise_run
from ...verification.running.experiments import anticipating
from ...verification.running.runs import Horizon
from ...verification.verdicts import plural
from ..mapping.lines import Lines
from ..settings import Progress, Settings
from ..wording.refused import refused_in
from . import wording
from .known_faults import known_faults
from .programs import Command, Experiments, experiments_for, on_some_device
from .report import ComparisonReport, Difference

# Where a resumed run does not tell its step, the other is searched for this many times the steps to compare.
SEARCH = 20
UNUSED = {
    "compile": "compiles nothing",
    "checkpoint": "does not call `torch.utils.checkpoint`",
    "autocast": "has no autocast",
}


class CannotTell(Exception):  # noqa: N818
    pass


def compare(
    commands: tuple[Command, Command], without: Feature | None, settings: Settings, progress: Progress
) -> ComparisonReport:
    sources, _ = load([Path.cwd()], settings.exclusion)
    blank = ComparisonReport("unknown", "", commands, without, sources=sources)
    with experiments_for(commands, without, sources, settings) as experiments:
        comparing = _Comparing(blank, experiments, settings.steps, progress)
        try:
            report = comparing.report()
        except CannotTell as reason:
            report = replace(blank, message=str(reason))
        runs = [experiment.run for experiment in comparing.experiments if experiment.has_run]
        refusals = refused_in(runs, experiments[0].runner)
        device = " and ".join(dict.fromkeys(run.device for run in runs if trainers(run)))
        return replace(report, device=device, notes=(*report.notes, *refusals))


class _Comparing:
    def __init__(self, blank: ComparisonReport, experiments: Experiments, steps: int, progress: Progress) -> None:
        self.blank = blank
        self.experiments = experiments
        self.steps = steps
        self.progress = progress

    @property
    def runs(self) -> Runs:
        return self.experiments[0].run, self.experiments[1].run

    def report(self) -> ComparisonReport:
        without = self.blank.without
        if without == "cuda" and not self.experiments[0].runner.has_cuda:
            raise CannotTell("torch sees no GPU to hold against the CPU")
        self.progress(f"running A: `{self.experiments[0].program}`")
        self._run(0)
        first, second = self.experiments
        self.progress(f"running B: `{second.program}`" + (f" without {without}" if without else ""))
        second.runner.expect_alike(second.program, first.program)
        with anticipating(likely_noise_run(first, self.steps)):
            self._run(1)
            self._require_use()
            lineup = self._lined_up()
            if isinstance(lineup, Pairing):
                message, difference = wording.other_weights(lineup)
                return replace(self.blank, verdict="different", message=message, difference=difference)
            return self._judged(Sides.of(self.experiments, lineup, self.steps))

    def _run(self, side: int) -> None:
        experiments = list(self.experiments)
        experiments[side] = on_some_device(experiments[side])
        self.experiments = experiments[0], experiments[1]
        run, name = experiments[side].run, "AB"[side]
        if run.unobserved:
            raise CannotTell(f"a part of the training of {name} was not seen: {run.unobserved[0]}")
        if trainers(run):
            return
        if not run.succeeded:
            raise CannotTell(f"{name} {run.problem}")
        if run.has_backward:
            raise CannotTell(f"{name} never steps a `torch.optim.Optimizer`, and compare goes by those steps")
        raise CannotTell(f"{name} runs no backward")

    def _require_use(self) -> None:
        without = self.blank.without
        first, second = self.runs
        if without == "cuda":
            if "cuda" not in first.device.split("+"):
                raise CannotTell("the program does not train on a GPU, so --without cuda changes nothing")
        elif without and without not in configurations(second)[0]["removed"]:
            raise CannotTell(f"the program {UNUSED[without]}, so --without {without} changes nothing")

    def _lined_up(self) -> Lineup | Pairing:
        """The unbroken run has to go on beyond the step at which the other is resumed."""
        lineup = line_up(self.runs)
        if isinstance(lineup, Lineup):
            side = lineup.offsets.index(max(lineup.offsets))
            if self.runs[side].stopped and 2 * lineup.offsets[side] > self.steps:
                self._go_further(side, lineup.offsets[side])
                return line_up(self.runs)
            return lineup

        found = [configurations(run)[0] for run in self.runs]
        starts = [(each["steps_before"], each["has_loaded"]) for each in found]
        side = starts.index(min(starts))
        if starts[0] != starts[1] and self.runs[side].stopped:
            lead = starts[1 - side][0] - starts[side][0]
            self._go_further(side, lead if lead >= self.steps else None)
            lineup = line_up(self.runs)
            if isinstance(lineup, Pairing) and lead < self.steps and self.runs[side].stopped:
                unbroken, resumed = "AB"[side], "AB"[1 - side]
                reach = plural(self.runs[side].iterations, "step")
                raise CannotTell(
                    f"{resumed} starts from weights that {unbroken} does not reach in {reach}; raise --steps"
                )
        if isinstance(lineup, Pairing) and _may_be_rounded(lineup):
            raise CannotTell(
                "their weights have other layouts, and do not start exactly equal, so they cannot be paired"
            )
        return lineup

    def _go_further(self, side: int, offset: int | None) -> None:
        self.progress(f"running {'AB'[side]} further, to where the other is resumed")
        experiments = list(self.experiments)
        horizon = Horizon(SEARCH * self.steps if offset is None else offset + self.steps)
        experiments[side] = experiments[side].varied(horizon=horizon, window=max((offset or 0) - 1, 0))
        self.experiments = experiments[0], experiments[1]
        self._run(side)

    def _judged(self, sides: Sides) -> ComparisonReport:
        if sides.steps < 1:
            raise CannotTell("one run starts where the other ends, so they have no step in common")
        decision = decide(sides)
        report = replace(
            self.blank,
            steps=sides.steps,
            gradients=wording.by_layer(sides, "gradient"),
            updates=wording.by_layer(sides, "update"),
            notes=tuple(_notes(sides)),
        )
        if excess := decision.excess:
            self.progress("they differ; narrowing it down")
            location = locate(sides, decision, excess)
            lines = Lines(Path.cwd(), self.blank.sources)
            faults = list(known_faults(sides, excess.step, location, lines))
            difference = wording.difference_of(sides, decision, excess, location, faults, lines)
            return replace(report, verdict="different", message=wording.headline(sides, excess), difference=difference)
        if decision.verdict == "unknown":
            return replace(report, message=decision.doubt)
        return self._at_the_end(sides, replace(report, message=wording.sameness(sides, decision)), decision.doubt)

    def _at_the_end(self, sides: Sides, report: ComparisonReport, doubt: str) -> ComparisonReport:
        """For two that agree in every step that both have taken."""
        agreed = f"they agree for {plural(sides.steps, 'step')}"
        taken = sides.lineup.steps_in(self.runs)
        for side, run in enumerate(self.runs):
            if not run.succeeded:
                return replace(report, message=f"{agreed}, and then {'AB'[side]} {run.problem}")
        # A run that was stopped was about to take a further step.
        goes_on = [run.stopped or count > sides.steps for run, count in zip(self.runs, taken, strict=True)]
        for side in (0, 1):
            if goes_on[1 - side] and not goes_on[side]:
                message = f"{agreed}, and then {'AB'[side]} ends, while {'AB'[1 - side]} trains on"
                step = sides.lineup.unbroken_step(sides.steps + 1)
                return replace(report, verdict="different", message=message, difference=Difference(step, "length"))
        notes = [doubt] if doubt else []
        if any(run.stopped for run in self.runs):
            notes.append("the runs were stopped there; --steps compares more")
        return replace(report, verdict="same", notes=(*report.notes, *notes))


def _may_be_rounded(pairing: Pairing) -> bool:
    """Whether the weights that are left over may hold the same values but for rounding, as in another precision."""
    if not pairing.first or not pairing.second:
        return False
    ours, theirs = joined(pairing.first), joined(pairing.second)
    is_relaid = sorted(each.shape for each in pairing.first) != sorted(each.shape for each in pairing.second)
    tolerance = max(ours.epsilon, theirs.epsilon)
    is_as_large = math.isclose(ours.start.ordered[0], theirs.start.ordered[0], rel_tol=tolerance)
    return is_relaid and ours.count == theirs.count and is_as_large


def _notes(sides: Sides) -> Iterator[str]:
    offsets = sides.lineup.offsets
    if any(offsets):
        resumed = offsets.index(0)
        yield f"{'AB'[resumed]} starts from the weights that {'AB'[1 - resumed]} has after step {max(offsets)}"
    for side, run in enumerate(sides.runs):
        if step := run.first_not_finite:
            yield f"the gradients of {'AB'[side]} are not finite at its step {step}"
