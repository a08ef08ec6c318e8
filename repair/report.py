"""What `check`, `fix` and `verify` return."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..analysis.findings import Finding
from ..source.diffs import unified_diff
from ..source.text import Sources, changed_files
from ..verification.verdicts import Verdict

Status = Literal["clean", "verified", "choice", "unverified", "not fixed", "refuted", "failed", "found"]

# The fix of a finding that the patch for another one removes too.
SAME_PATCH = "the same patch"


@dataclass(frozen=True)
class Rewrite:
    """One of the steps in which a patch was made."""

    finding: Finding  # the very object that the result has
    title: str
    before: Sources
    after: Sources


@dataclass(frozen=True)
class Result:
    """What became of one program, or of the findings that no program reached."""

    status: Status
    summary: str
    findings: tuple[Finding, ...] = ()
    details: tuple[str, ...] = ()
    # What the patch does, by the index of the finding.
    fixes: Mapping[int, str] = field(default_factory=dict)
    verdict: Verdict | None = None
    # The sources without this result's patch and with it. Empty unless the patch is part of the report's.
    before: Sources = field(default_factory=dict, repr=False)
    after: Sources = field(default_factory=dict, repr=False)
    rewrites: tuple[Rewrite, ...] = field(default=(), repr=False, compare=False)
    program: str | None = None  # the command that was run

    @property
    def patch(self) -> tuple[Sources, Sources]:
        """The sources without the patch and with it, also where it is only shown."""
        if self.after or not self.rewrites:
            return self.before, self.after
        return self.rewrites[0].before, self.rewrites[-1].after

    @property
    def is_settled(self) -> bool:
        if self.status == "unverified":
            return bool(self.after) and len(self.fixes) == len(self.findings)
        return self.status in ("clean", "verified", "choice")


def as_notes(texts: Iterable[str]) -> list[Result]:
    """Results that leave the exit code alone."""
    return [Result("clean", f"note: {text}") for text in texts]


@dataclass(frozen=True)
class Report:
    results: tuple[Result, ...]
    original: Sources = field(repr=False)
    patched: Sources = field(repr=False)
    problems: tuple[str, ...] = ()  # files that could not be read
    written: bool = False

    @property
    def findings(self) -> list[Finding]:
        return [finding for result in self.results for finding in result.findings]

    @property
    def has_patch(self) -> bool:
        return bool(changed_files(self.original, self.patched))

    def diff(self, base: Path | None = None) -> bytes:
        """The patch in each file's own encoding, for `git apply` to take in `base`, by default the current folder."""
        return unified_diff(self.original, self.patched, (base or Path()).resolve())

    @property
    def exit_code(self) -> int:
        if self.problems:
            return 2
        if self.has_patch and not self.written:
            return 1
        return 0 if all(result.is_settled for result in self.results) else 1
