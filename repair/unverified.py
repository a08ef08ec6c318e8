"""Patches findings that no run has reached. The only check on such a patch is that its finding goes away."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from ..analysis.findings import Finding
from ..codemods.registry import candidates
from ..probe.protocol import Kind
from ..source.diffs import span_before
from ..source.text import SourceFile, Sources, changed_files
from .report import Result
from .review import Reviewer
from .selection import static_findings
from .settings import Settings

MOST_REWRITES = 4  # for one finding


def patch_statically(
    found: list[Finding],
    original: Sources,
    patched: Sources,
    settings: Settings,
    nothing_ran: bool,
    reviewer: Reviewer | None,
) -> Result:
    """Clones keep every value, so they are safe unseen. Anything else needs `--unsafe-fixes`."""
    reason = "nothing was run" if nothing_ran else "no run reached the faulty state of these lines"
    result = Result("unverified", f"unverified: {reason}", tuple(found), before=patched, after=patched)
    search, was_declined = _StaticSearch(found, original, patched, settings, nothing_ran), False
    for index, finding in enumerate(found):
        if (cure := search.cure(finding, result.after)) is None:
            continue
        titles, after = cure
        title = ", and ".join(dict.fromkeys(titles)) or "the same patch"
        part = replace(result, findings=(finding,), fixes={0: title}, before=result.after, after=after)
        if titles and reviewer and not reviewer.accepts(part):
            was_declined = True
        else:
            result = replace(result, fixes={**result.fixes, index: title}, after=after)
    is_withheld = search.has_withheld and len(result.fixes) < len(found)
    details = ("--unsafe-fixes also accepts patches that could not be verified",) if is_withheld else ()
    if changed_files(patched, result.after):
        return replace(result, details=details)
    why = f"{reason}, so no patch can be verified" if is_withheld else "no codemod covers this form of the fault"
    return Result("not fixed", f"not fixed: {'the patch was declined' if was_declined else why}", tuple(found), details)


class _StaticSearch:
    def __init__(
        self, found: list[Finding], original: Sources, patched: Sources, settings: Settings, nothing_ran: bool
    ) -> None:
        self.original, self.settings, self.nothing_ran = original, settings, nothing_ran
        self.has_withheld = False
        # A file that a verified patch has changed must stay exactly as it was verified.
        self.verified = {file.path for file in changed_files(original, patched)}
        self.analyses: dict[tuple[SourceFile, ...], list[tuple[Hashable, Finding]]] = {}
        # Each trial is analysed afresh, so it reads only the files with evidence, if they show every finding.
        self.scope = {span.path for f in found for stack in f.stacks.values() for span in stack} & original.keys()
        if not {self._key(finding, original) for finding in found} <= dict(self._findings(original)).keys():
            self.scope = set(original)

    def cure(self, finding: Finding, sources: Sources) -> tuple[list[str], Sources] | None:
        """The titles of the rewrites that remove a finding and add none, and the sources with them."""
        others = dict(self._findings(sources)).keys() - {self._key(finding, self.original)}
        return next(self._cures(sources, finding.kind, others, []), None)

    def _cures(
        self, sources: Sources, kind: Kind, others: set[Hashable], titles: list[str]
    ) -> Iterator[tuple[list[str], Sources]]:
        left = [(key, finding) for key, finding in self._findings(sources) if key not in others]
        if not left:
            yield titles, sources
        # A clone may uncover the next read of a tensor. A fault of another kind is one that the patch has made.
        elif len(titles) < MOST_REWRITES and all(finding.kind == kind for _, finding in left):
            key, finding = left[0]
            for title, trial in self._trials(finding, sources):
                if self._count(key, trial) < self._count(key, sources):
                    yield from self._cures(trial, kind, others, [*titles, title])

    def _trials(self, finding: Finding, sources: Sources) -> Iterator[tuple[str, Sources]]:
        offered = (pair for pair in candidates(finding, sources) if not self.verified & {e.path for e in pair[0].edits})
        for candidate, trial in sorted(offered, key=lambda pair: not pair[0].keeps_values):
            if self.settings.unsafe_fixes or (candidate.keeps_values and self.nothing_ran):
                yield candidate.title, trial
            else:
                self.has_withheld = True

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
