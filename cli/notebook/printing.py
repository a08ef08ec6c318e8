"""Prints under a cell."""

import contextlib
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

from ...probe.interruptions import is_interruption
from ...source.errors import InputError
from ...source.notebook import KERNEL_FILE
from ..output import terminal
from ..output.terminal import BAD, Line

logger = logging.getLogger("safegrad")


def show(lines: Iterable[Line | str], stream: TextIO | None = None) -> None:
    """Prints lines, with each place as `cell 2:3`, without the made-up name of the kernel's file."""
    styled = (Line(line) if isinstance(line, str) else line for line in lines)
    terminal.show(
        (line._replace(text=line.text.replace(f"{KERNEL_FILE}:", "")) for line in styled), stream or sys.stdout
    )


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """A failure of safegrad's own must not pass for the cell's, nor replace the traceback that `%debug` would open."""
    try:
        yield
    except InputError as error:
        show([Line(f"safegrad: {error}", BAD)], sys.stderr)
    except Exception as error:
        if is_interruption(error):
            raise
        logger.debug("safegrad itself failed", exc_info=True)
        problem = f"{type(error).__name__}: {error}"
        show([Line(f"safegrad itself failed, which says nothing about the cell. {problem}", BAD)], sys.stderr)
