"""Patches findings that no run has reached.

The only check on such a patch is that its finding goes away.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path

from ...analysis.findings import Finding
from ...codemods.candidate import Candidate
from ...codemods.registry import candidates
from ...probe.vocabulary import Kind
from ...source.diffs import span_before
from ...source.text import SourceFile, Sources, changed_files
from ..report import SAME_PATCH, Result, Rewrite
from ..review import Reviewer
from ..selection import static_findings
from ..settings import Settings
from ..wording.explanation import joined_titles
from . import log

MOST_REWRITES = 4  # for one finding

# The titles of the rewrites that remove a finding, and the sources with them.
Cure = tuple[list[str], Sources]


def patch_statically(
    found: list[Finding],
    original: Sources,
    patched: Sources,
    settings: Settings,
    nothing_ran: bool,
    reviewer: Reviewer | None,
) -> Result:
    """A clone that provably keeps every value is safe unseen. Anything else needs `--unsafe-fixes`."""
    reason = "no run reached the faulty state of these lines"
    if nothing_ran:
        reason = "nothing was run"
    result = Result("unverified", f"unverified: {reason}", tuple(found), before=patched, after=patched)

    search = _StaticSearch(found, original, patched, settings, nothing_ran)
    was_declined = False
    for index, finding in enumerate(found):
        cure = search.cure(finding, result.after)
        if cure is None:
            continue
        # There are no titles if the patch for an earlier finding has removed this one too.
        titles, after = cure
        title = joined_titles(titles) or SAME_PATCH
        part = replace(result, findings=(finding,), fixes={0: title}, before=result.after, after=after)
        if titles and reviewer and not reviewer.accepts(part):
            was_declined = True
        else:
            rewrites = (*result.rewrites, Rewrite(finding, title, result.after, after))
            result = replace(result, fixes={**result.fixes, index: title}, after=after, rewrites=rewrites)

    is_withheld = search.has_withheld and len(result.fixes) < len(found)
    hint = "--unsafe-fixes also accepts patches that could not be verified"
    details = (hint,) if is_withheld else ()
    if changed_files(patched, result.after):
        return replace(result, details=details)

    if was_declined:
        why = "the patch was declined"
    elif is_withheld:
        why = f"{reason}, so no patch can be verified"
    else:
        why = "safegrad cannot write this change"
    return Result("not fixed", f"not fixed: {why}", tuple(found), details)


class _StaticSearch:
    def __init__(
        self,
        found: list[Finding],
        original: Sources,
        patched: Sources,
        settings: Settings,
        nothing_ran: bool,
    ) -> None:
        self.original = original
        self.settings = settings
        self.nothing_ran = nothing_ran
        self.has_withheld = False
        # A file that a verified patch has changed must stay exactly as it was verified.
        self.verified = {file.path for file in changed_files(original, patched)}
        self.analyses: dict[tuple[SourceFile, ...], list[tuple[Hashable, Finding]]] = {}

        # Each trial is analysed afresh, so it reads only the files with evidence,
        # if they show every finding.
        self.scope = _files_with_evidence(found) & original.keys()
        keys = {self._key(finding, original) for finding in found}
        if not keys <= self._keys(original):
            self.scope = set(original)

    def cure(self, finding: Finding, sources: Sources) -> Cure | None:
        """The first rewrites that remove a finding and add none."""
        others = self._keys(sources) - {self._key(finding, self.original)}
        return next(self._cures(sources, finding.kind, others, []), None)

    def _cures(self, sources: Sources, kind: Kind, others: set[Hashable], titles: list[str]) -> Iterator[Cure]:
        left = [(key, finding) for key, finding in self._findings(sources) if key not in others]
        if not left:
            yield titles, sources
            return
        # A clone may uncover the next read of a tensor.
        # A fault of another kind is one that the patch has made.
        if len(titles) >= MOST_REWRITES or any(finding.kind != kind for _, finding in left):
            return

        key, finding = left[0]
        for title, trial in self._trials(finding, sources):
            if self._count(key, trial) >= self._count(key, sources):
                log.outcome(title, "its finding stays")
                continue
            log.outcome(title, "unverified: its finding goes away")
            yield from self._cures(trial, kind, others, [*titles, title])
            # Only the first cure is ever taken, so the search gets here only if there was none.
            log.outcome(title, "dropped, since it leaves a fault that no further fix removes")

    def _trials(self, finding: Finding, sources: Sources) -> Iterator[tuple[str, Sources]]:
        """The candidates that may be written. Those that keep every value come first."""
        offered = sorted(candidates(finding, sources), key=lambda pair: not pair[0].keeps_values)
        for candidate, trial in offered:
            log.candidate(candidate.title, sources, trial)
            if self._edits_verified_file(candidate):
                log.outcome(candidate.title, "not tried: its file has a verified patch")
            elif self.settings.unsafe_fixes or (candidate.keeps_values and self.nothing_ran):
                yield candidate.title, trial
            else:
                log.outcome(candidate.title, "not tried: it needs --unsafe-fixes")
                self.has_withheld = True

    def _edits_verified_file(self, candidate: Candidate) -> bool:
        return any(edit.path in self.verified for edit in candidate.edits)

    def _keys(self, sources: Sources) -> set[Hashable]:
        return {key for key, _ in self._findings(sources)}

    def _count(self, key: Hashable, sources: Sources) -> int:
        return sum(key == other for other, _ in self._findings(sources))

    def _findings(self, sources: Sources) -> list[tuple[Hashable, Finding]]:
        files = tuple(file for path, file in sources.items() if path in self.scope)
        if files not in self.analyses:
            found = static_findings({file.path: file for file in files}, self.settings)
            self.analyses[files] = [(self._key(finding, sources), finding) for finding in found]
        return self.analyses[files]

    def _key(self, finding: Finding, sources: Sources) -> Hashable:
        """Names a finding in a way that outlasts edits to other lines."""
        span = span_before(finding.span, self.original, sources)
        return finding.message, span.path, span.line


def _files_with_evidence(found: list[Finding]) -> set[Path]:
    paths = set()
    for finding in found:
        for stack in finding.stacks.values():
            paths.update(span.path for span in stack)
    return paths
