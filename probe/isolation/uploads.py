"""Recognises a program that has finished training, and then fails only because its upload was refused.

    for batch in loader:
        loss_of(batch).backward()
    model.push_to_hub("mine")  # the run ends here, as if this were the last line

A refusal inside the loop is no such end, since the program had more to train.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator

from ..failures import kind_of
from ..vocabulary import OTHER
from .notes import Notes

HUB = "the Hugging Face Hub"
# What its client raises, when it is offline, for an upload and for a file that is not in the cache.
HUB_ERRORS = ("OfflineModeIsEnabled", "LocalEntryNotFoundError")
LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Uploads:
    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        # The line at which each function stood during the latest backward, by the `id` of its code.
        self.training: dict[int, int] = {}
        self.trained_at = 0.0

    def note_backward(self) -> None:
        self.training = {id(frame.f_code): line for frame, line in traceback.walk_stack(sys._getframe())}
        self.trained_at = time.time()

    def note_hub(self, error: BaseException) -> None:
        """Notes an error of the offline Hugging Face client as a refused connection, though it has tried none."""
        if any(map(_is_hubs, _chain(error))):
            self.notes.add("connection", HUB)

    def ends_program(self, error: BaseException) -> bool:
        *_, first = _chain(error)
        if not self.training or not self._was_refused(first, self.trained_at):
            return False
        for frame, line in traceback.walk_tb(error.__traceback__):
            training_line = self.training.get(id(frame.f_code))
            if training_line and _share_a_loop(frame.f_code.co_filename, line, training_line):
                return False
        return True

    def hidden_fault(self, error: BaseException) -> BaseException | None:
        """autograd's error, if an upload in a `finally` or an `except` has raised over it."""
        is_behind_refusal = False
        for each in _chain(error):
            if is_behind_refusal and kind_of(each) != OTHER:
                return each
            is_behind_refusal = is_behind_refusal or self._was_refused(each, 0.0)
        return None

    def _was_refused(self, error: BaseException, since: float) -> bool:
        has_refusal = self.notes.has_since("connection", since) or self.notes.has_since("lookup", since)
        return has_refusal and _may_be_refusal(error)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An exception and its causes. Libraries wrap a socket's error in their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_hubs(error: BaseException) -> bool:
    return type(error).__name__ in HUB_ERRORS


def _may_be_refusal(error: BaseException) -> bool:
    """Whether an error may come from a refused connection.

    A C library passes on only the text of such an error, and another program only its exit code.
    """
    is_known = isinstance(error, (ConnectionRefusedError, socket.gaierror, subprocess.CalledProcessError))
    return is_known or _is_hubs(error) or "connection refused" in str(error).lower()


def _share_a_loop(filename: str, *lines: int) -> bool:
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(filename)))
        loops = (node for node in ast.walk(tree) if isinstance(node, LOOPS))
        return any(loop.lineno <= min(lines) and max(lines) <= (loop.end_lineno or 0) for loop in loops)
    return True
