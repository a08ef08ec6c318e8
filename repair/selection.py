"""Which findings the user wants to hear of: `select`, `ignore` and `# noqa`."""

import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..analysis import static
from ..analysis.findings import Finding
from ..faults.registry import SUSPICION
from ..source.text import SourceFile, Sources
from .settings import Settings

# Whatever follows the colon is a list of codes, even if they are another tool's.
NOQA = re.compile(r"#\s*noqa\b(?:\s*:(?P<codes>[^#]*))?", re.IGNORECASE)

# How closely a list of prefixes matches a code, where it is not the length of a prefix.
NO_MATCH = -1
MATCH_OF_ALL = 0


def is_enabled(code: str, settings: Settings) -> bool:
    """As in ruff, the longer of two matching prefixes wins, and `ignore` wins a tie."""
    if not settings.select and code == SUSPICION:
        return False
    return _longest_match(code, settings.select or ["ALL"]) > _longest_match(code, settings.ignore)


def _longest_match(code: str, prefixes: Iterable[str]) -> int:
    longest = NO_MATCH
    for prefix in prefixes:
        if prefix == "ALL":
            longest = max(longest, MATCH_OF_ALL)
        elif code.startswith(prefix):
            longest = max(longest, len(prefix))
    return longest


def selected(findings: Iterable[Finding], sources: Sources, settings: Settings) -> list[Finding]:
    enabled = (finding for finding in findings if is_enabled(finding.code, settings))
    return [finding for finding in enabled if not _is_silenced(finding, sources)]


def static_findings(sources: Sources, settings: Settings) -> list[Finding]:
    found = list(static.static_findings(sources))
    if is_enabled(SUSPICION, settings):
        for suspicion in static.suspicions(sources):
            message = f"possibly {suspicion.code}: {suspicion.message}"
            found.append(replace(suspicion, code=SUSPICION, message=message))
    return sorted(selected(found, sources, settings), key=lambda finding: finding.span)


def _is_silenced(finding: Finding, sources: Sources) -> bool:
    file = sources.get(finding.span.path)
    if file is None:
        return False
    lines = range(finding.span.line, finding.span.end_line + 1)
    # Only the tokenizer can tell a comment from a string, but it is slow, so it is asked last.
    if not any(NOQA.search(text) for text in file.lines[lines.start - 1 : lines.stop - 1]):
        return False

    for comment in _comments(file, lines):
        for noqa in NOQA.finditer(comment):
            codes = noqa["codes"]
            if codes is None or finding.code in re.findall(r"\w+", codes.upper()):
                return True
    return False


def _comments(file: SourceFile, lines: range) -> Iterator[str]:
    for token in tokenize.generate_tokens(io.StringIO(file.text, newline=None).readline):
        line, _ = token.start
        if line >= lines.stop:
            return
        if token.type == tokenize.COMMENT and line in lines:
            yield token.string
