"""The records of the repair loop that `--verbose` shows. None of them may start a run."""

import logging
from collections.abc import Iterable

from ...source.text import Sources
from ...verification.readings.names import meaning
from ...verification.readings.references import Reference
from ..wording.explanation import change_lines

logger = logging.getLogger("safegrad")


def readings(references: Iterable[Reference]) -> None:
    if not logger.isEnabledFor(logging.DEBUG):
        return
    for reference in references:
        lines = [f"reading {reference.name}: {meaning(reference.name)}"]
        for doubt in reference.doubts:
            lines.append(f"   doubt: {doubt.reason}")
        if reference.flaw:
            lines.append(f"   flaw: {reference.flaw.reason}")
        logger.debug("%s", "\n".join(lines))


def search(reference: Reference) -> None:
    logger.debug("searching for a patch that follows `%s`", reference.name)


def candidate(title: str, before: Sources, after: Sources) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("candidate: %s\n%s", title, "\n".join(change_lines(before, after)))


def outcome(title: str, what: object) -> None:
    """What became of a candidate. It is named again, because other records come between."""
    logger.debug("outcome of '%s': %s", title, what)
