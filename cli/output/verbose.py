"""`--verbose`: prints the records of the "safegrad" logger."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from . import terminal


class _TerminalHandler(logging.Handler):
    """Records quote source text and programs' output, which a `StreamHandler` would not escape."""

    def emit(self, record: logging.LogRecord) -> None:
        # `splitlines` would also break at the control characters that have to be shown.
        lines = self.format(record).rstrip("\n").split("\n")
        terminal.show((terminal.Line(line, terminal.ASIDE) for line in lines), sys.stderr)


@contextmanager
def log_shown() -> Iterator[None]:
    logger = logging.getLogger("safegrad")
    handler = _TerminalHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
