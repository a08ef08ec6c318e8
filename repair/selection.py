"""Which findings the user wants to hear of: `select`, `ignore` and `# noqa`."""

import io
import re
import tokenize
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from ..analysis import static
from ..analysis.findings import Finding
from ..faults.registry import SUSPICION
from ..source.text import SourceFile, Sources
from .settings import Settings

# Whatever follows the colon is a list of codes, even if they are another tool's.
NOQA = re.compile(r"#\s*noqa\b(?:\s*:(?P<codes>[^#]*))?", re.IGNORECASE)


def is_enabled(code: str, settings: Settings) -> bool:
    """As in ruff, the longer of two matching prefixes wins, and `ignore` wins a tie."""

    def match(prefixes: Iterable[str]) -> int:
        return max((0 if p == "ALL" else len(p) for p in prefixes if p == "ALL" or code.startswith(p)), default=-1)

    by_default = -1 if code == SUSPICION else 0
    return (match(settings.select) if settings.select else by_default) > match(settings.ignore)


def selected(findings: Iterable[Finding], sources: Sources, settings: Settings) -> list[Finding]:
    enabled = (finding for finding in findings if is_enabled(finding.code, settings))
    return [f for f in enabled if f.span.path not in sources or not _is_silenced(f, sources[f.span.path])]


def static_findings(sources: Sources, settings: Settings) -> list[Finding]:
    found = list(static.static_findings(sources))
    if is_enabled(SUSPICION, settings):
        found += [
            replace(f, code=SUSPICION, message=f"possibly {f.code}: {f.message}") for f in static.suspicions(sources)
        ]
    return sorted(selected(found, sources, settings), key=lambda finding: finding.span)


def _is_silenced(finding: Finding, file: SourceFile) -> bool:
    lines = range(finding.span.line, finding.span.end_line + 1)
    if not any(NOQA.search(text) for text in file.lines[lines.start - 1 : lines.stop - 1]):
        return False
    tokens = tokenize.generate_tokens(io.StringIO(file.text, newline=None).readline)
    comments = (
        token for token in takewhile(lambda t: t.start[0] < lines.stop, tokens) if token.type == tokenize.COMMENT
    )
    directives = (noqa for comment in comments if comment.start[0] in lines for noqa in NOQA.finditer(comment.string))
    return any(
        noqa["codes"] is None or finding.code in re.findall(r"\w+", noqa["codes"].upper()) for noqa in directives
    )
