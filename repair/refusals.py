"""Says what rules a candidate out, in the program's own terms."""

from ..analysis.findings import Finding
from ..analysis.wording import quote
from ..probe.vocabulary import Role
from ..source.text import Sources
from ..verification.comparing.aliases import first_cut_alias
from ..verification.judge import Judge
from ..verification.readings.references import Reference
from ..verification.trial import Trial

# What can be to blame for a fault, and how that is worded. The first that is known counts.
CULPRITS: tuple[tuple[Role, str], ...] = (
    ("stepped", "the step is"),
    ("spent", "the earlier backward is"),
    ("written", "the write is"),
)


def remaining_fault(finding: Finding, sources: Sources) -> str:
    """It quotes code and gives no place, for the lines are those of a patch that the user does not see."""
    when = f" at step {finding.step}" if finding.step else ""
    reason = f"a fault remains{when}: {finding.message}"
    for role, words in CULPRITS:
        span = next((span for span in finding.stack(role) if span.path in sources), None)
        if span and span != finding.span:
            return f"{reason}; {words} {quote(span, sources)}"
    return reason


def cut_alias(judge: Judge, reference: Reference, finding: Finding, patched: Sources) -> str | None:
    """The alias that a refuted patch for a write takes that write from.

    This costs a short run of each version, so it is only for a refusal that is shown.
    """
    if not finding.stack("written") or reference.is_by_slope:
        return None
    trial = Trial(judge.examination, reference.completed(), judge.patched(patched))
    before, after = trial.briefly("sample-aliases")
    return first_cut_alias(before.run, after.run)
