"""Grows a patch for one reading.

It proposes a fix for a finding, keeps it if it helps, and goes on until the judge is content. Then it takes back the
changes that later ones have made needless.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

from ...analysis.findings import Finding
from ...faults.registry import SYMPTOMS
from ...source.diffs import Hunk, hunks, span_before, undo
from ...source.text import Sources, Span, apply_edits
from ...verification.judge import Judge
from ...verification.readings.references import Reference
from ...verification.running.experiments import anticipating
from ...verification.trial import Trial
from ...verification.verdicts import Verdict
from ..programs.examine import findings_of
from ..settings import Settings
from . import log
from .proposals import Attempts, Changes, Fix, Proposal, proposals
from .screening import Assessment, Screen, ViolationScreen, cut_alias

MOST_AHEAD = 3  # candidates that may be screened side by side
TAKE_BACK = "take back a change that may be needless"


@dataclass(frozen=True)
class Patch:
    sources: Sources
    verdict: Verdict
    remaining: list[Finding]
    fixes: tuple[Fix, ...] = ()  # with their findings' places in the unpatched program
    last_fixes: int = 0  # how many of them were made together, in the last step

    @property
    def is_complete(self) -> bool:
        return _is_complete(self.verdict)

    @property
    def lacks_evidence(self) -> bool:
        """Nothing refutes it, and no word from the user would verify it."""
        return self.verdict.status == "unverified" and not self.is_complete


@dataclass(frozen=True)
class Refusal:
    title: str
    verdict: Verdict
    alias: Callable[[], str | None] = lambda: None  # costs runs


class Search:
    """For a patch that gives one reference's gradients."""

    def __init__(self, judge: Judge, reference: Reference, settings: Settings, attempts: Attempts) -> None:
        self.judge = judge
        self.reference = reference.completed()
        screen = ViolationScreen if judge.examination.survey.violations else Screen
        self.screen = screen(judge, self.reference, settings)
        self.attempts = attempts
        self.original = judge.examination.sources

        self.refusals: list[Refusal] = []
        self.unverified: Patch | None = None
        self.leaking: Patch | None = None  # a complete one, in case no other turns up
        self.seen: set[Changes] = set()
        # Sound parts all train alike, so an edit that trains wrongly on top of one does so on top of any.
        self.wrong_edits: set[Hashable] = set()

    def run(self, start: Sources) -> Patch | None:
        """A verified patch, else one that nothing refutes, else None."""
        log.search(self.reference)
        patch = self._extend(self._as_it_is(start)) or self.leaking
        if patch is None:
            return self.unverified
        return self._minimised(patch, start)

    def _as_it_is(self, sources: Sources) -> Patch:
        found = self.screen.findings_left(sources, False) or self.screen.judged(sources, False)
        return Patch(sources, found.verdict, found.remaining)

    def _announce(self, title: str, before: Sources, after: Sources) -> None:
        first = next(hunks(before, after), None)
        if first:
            file = before[first.path]
            self.attempts.note(after, title, file.place(min(first.old.start, len(file.lines))))
        log.candidate(title, before, after)

    def _extend(self, patch: Patch) -> Patch | None:
        """Adds fixes, depth first, until the patch is complete."""
        if patch.is_complete:
            return patch
        pending = proposals(patch.remaining, patch.sources, self.reference)
        first = list(islice(pending, 1))
        for proposal in first:
            if complete := self._try(patch, proposal):
                return complete

        # The first candidate is nearly always the one, so only the others are worth screening side by side.
        following = list(islice(self._unseen(pending), MOST_AHEAD))
        screenings = (self.screen.first_run(each.sources, each.may_cure_all) for each in following)
        with anticipating(*screenings):
            for proposal in chain(following, pending):
                if complete := self._try(patch, proposal):
                    return complete
        return None

    def _unseen(self, pending: Iterator[Proposal]) -> Iterator[Proposal]:
        return (each for each in pending if self.attempts.changes(each.sources) not in self.seen)

    def _try(self, patch: Patch, proposal: Proposal) -> Patch | None:
        """The complete patch that this proposal leads to, or None if it is refused."""
        changes = self.attempts.changes(proposal.sources)
        edit = self._edit(patch, proposal)
        if changes in self.seen or edit in self.wrong_edits:
            return None
        if not self.attempts.admits(proposal.sources, len(patch.fixes)):
            return None
        self.seen.add(changes)
        title = proposal.title
        self._announce(title, patch.sources, proposal.sources)

        proposal, found = self._assess(patch, proposal)
        if found.differs and patch.fixes:
            self.wrong_edits.add(edit)
        fixes = [
            replace(fix, finding=finding_before(fix.finding, self.original, patch.sources)) for fix in proposal.fixes
        ]
        trial = Patch(proposal.sources, found.verdict, found.remaining, (*patch.fixes, *fixes), len(fixes))
        log.outcome(title, trial.verdict)

        if trial.lacks_evidence:
            self.unverified = self.unverified or trial
        elif trial.is_complete and self._turns_into_leak(trial):
            log.outcome(title, "set aside, since the old graphs now pile up")
            self.leaking = self.leaking or trial
            return None
        elif self._helped(patch, proposal, trial.remaining):
            if trial.remaining:
                log.outcome(title, "kept for now, since it removes its own finding")
            complete = self._extend(trial)
            if complete:
                return complete
            if trial.remaining:
                log.outcome(title, "dropped, since no further fix completes it")
        self.refusals.append(self._refusal(proposal, trial))
        return None

    def _turns_into_leak(self, patch: Patch) -> bool:
        """State that is detached only where it is read no longer crashes, and goes on collecting graphs."""
        carried = {holder.expression for finding in findings_of(self.judge.examination) for holder in finding.holders}
        if not carried:
            return False
        run = Trial(self.judge.examination, self.reference, self.judge.patched(patch.sources)).observed.run
        return any(SYMPTOMS[each["kind"]].piles_up and each["facts"]["names"][0] in carried for each in run.violations)

    def _edit(self, patch: Patch, proposal: Proposal) -> Hashable:
        """Names what a proposal adds to a patch, by its new lines and their places in the unpatched program."""
        parts = []
        for hunk in hunks(patch.sources, proposal.sources):
            start = Span(hunk.path, hunk.old.start, -1, hunk.old.start, -1)
            line = span_before(start, self.original, patch.sources).line
            new_lines = proposal.sources[hunk.path].lines[hunk.new.start - 1 : hunk.new.stop - 1]
            parts.append((hunk.path, line, len(hunk.old), *new_lines))
        return tuple(parts)

    def _refusal(self, proposal: Proposal, trial: Patch) -> Refusal:
        if trial.verdict.status != "refuted" or trial.remaining:
            return Refusal(proposal.title, trial.verdict)
        alias = partial(cut_alias, self.judge, self.reference, proposal.fixes[0].finding, trial.sources)
        return Refusal(proposal.title, trial.verdict, alias)

    def _assess(self, patch: Patch, proposal: Proposal) -> tuple[Proposal, Assessment]:
        sources = proposal.sources
        likely = [self.screen.deciding(sources)] if proposal.may_cure_all else []
        with anticipating(*likely):
            left = self.screen.findings_left(sources, proposal.may_cure_all)
            if left is None:
                return proposal, self.screen.judged(sources, proposal.may_cure_all)
        if left.remaining:
            for credited in _credited(proposal, patch.remaining):
                if self._helped(patch, credited, left.remaining):
                    return credited, self.screen.unsound_part(sources) or left
        return proposal, left

    def _helped(self, before: Patch, proposal: Proposal, remaining: list[Finding]) -> bool:
        """Whether each of its fixes has removed its own finding, or is the first and follows the reading."""
        if proposal.follows_the_reading and remaining and not before.fixes:
            return True
        had = Counter(self._key(finding, before.sources) for finding in before.remaining)
        has = Counter(self._key(finding, proposal.sources) for finding in remaining)
        for fix in proposal.fixes:
            if SYMPTOMS[fix.finding.kind].outlives_its_cure and remaining:
                old, new = (self.screen.deciding(each).run for each in (before.sources, proposal.sources))
                return old.problem != new.problem
            key = self._key(fix.finding, before.sources)
            if has[key] >= had[key]:
                return False
        return True

    def _key(self, finding: Finding, sources: Sources) -> Hashable:
        """Names a finding by its lines in the unpatched program."""
        lines = []
        for stack in finding.stacks.values():
            span = span_before(stack[0], self.original, sources)
            lines.append((span.path, span.line))
        return finding.kind, tuple(lines)

    def _minimised(self, patch: Patch, start: Sources) -> Patch:
        """Takes back each change that a later one has made needless."""
        for change in maybe_needless(start, patch.fixes, patch.last_fixes, patch.sources):
            smaller = apply_edits(patch.sources, [undo(hunk, start, patch.sources) for hunk in change])
            is_new = self.attempts.changes(smaller) not in self.seen
            parses = all(smaller[hunk.path].parses() for hunk in change)
            if not (is_new and parses and self.attempts.admits(smaller, 0)):
                continue
            self.seen.add(self.attempts.changes(smaller))
            self._announce(TAKE_BACK, patch.sources, smaller)
            if not self.screen.deciding(smaller).run.succeeded:
                log.outcome(TAKE_BACK, f"without it, the program {self.screen.deciding(smaller).run.problem}")
                continue
            verdict = self.judge.against(smaller, self.reference)
            log.outcome(TAKE_BACK, verdict)
            shorter = replace(patch, sources=smaller, verdict=verdict)
            if shorter.is_complete and (patch is self.leaking or not self._turns_into_leak(shorter)):
                return self._minimised(shorter, start)
        return patch


def finding_before(finding: Finding, original: Sources, patched: Sources) -> Finding:
    """With its places in the program as it was without the patch."""

    def moved(span: Span) -> Span:
        return span_before(span, original, patched)

    stacks = {role: tuple(map(moved, stack)) for role, stack in finding.stacks.items()}
    return replace(finding, span=moved(finding.span), stacks=stacks)


def _credited(proposal: Proposal, findings: list[Finding]) -> Iterator[Proposal]:
    """Where one backward meets several old values, the fix that was proposed for one may remove another."""
    yield proposal
    fix, *others = proposal.fixes
    if others or not SYMPTOMS[fix.finding.kind].is_old_graph:
        return
    for finding in findings:
        if finding.kind == fix.finding.kind and finding.stack("read") == fix.finding.stack("read"):
            yield replace(proposal, fixes=(replace(fix, finding=finding),))


def _is_complete(verdict: Verdict) -> bool:
    return verdict.is_accepted or verdict.awaits_choice


# Hunks that can only be taken back together.
Change = list[Hunk]


def maybe_needless(start: Sources, fixes: Sequence[Fix], last_fixes: int, patched: Sources) -> Iterator[Change]:
    """The last step cured what was left, so it is needed, unless one of its fixes does another's work."""
    pending: list[Hunk] = []
    for hunk in hunks(start, patched):
        pending += hunk.parts()
    if len(fixes) <= 1 or len(pending) <= 1:
        return

    earlier, last = fixes[:-last_fixes], fixes[-last_fixes:]
    for fix in fixes if _may_overlap(last) else earlier:
        so_far = list(hunks(start, fix.sources))
        own = [hunk for hunk in pending if any(_touches(hunk, other) for other in so_far)]
        pending = [hunk for hunk in pending if hunk not in own]
        yield from _changes(own)


def _may_overlap(together: Sequence[Fix]) -> bool:
    """One detach may cure several old graphs, and one view or write may have got two different cures."""
    if len(together) == 1:
        return False
    cures: defaultdict[tuple[Span, ...], set[str]] = defaultdict(set)
    for fix in together:
        if SYMPTOMS[fix.finding.kind].is_old_graph:
            return True
        cause = fix.finding.stack("made") or fix.finding.stack("written")
        cures[cause[:1]].add(fix.title)
    return any(len(titles) > 1 for titles in cures.values())


def _changes(of_one_fix: list[Hunk]) -> list[Change]:
    """Half of a move would drop a statement, or run it twice."""
    is_move = any(not hunk.new for hunk in of_one_fix)
    if is_move:
        return [of_one_fix]
    return [[hunk] for hunk in of_one_fix]


def _touches(first: Hunk, second: Hunk) -> bool:
    """In the old file, where an insertion has no lines."""
    if first.path != second.path:
        return False
    return first.old.start == second.old.start or not set(first.old).isdisjoint(second.old)
