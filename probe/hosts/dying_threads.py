"""Hears of a training thread that dies of an exception. Python goes on without it, and exits 0."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ..failures import kind_of
from ..patches import Patches
from ..places import is_users
from ..vocabulary import OTHER

# How `sys.unraisablehook` is told of a thread from `_thread.start_new_thread`.
BARE_THREAD = "in thread started by"


def ends_training(error: BaseException) -> bool:
    """Asked on the thread that dies. Many threads only log or upload, and a program does well without those."""
    if isinstance(error, SystemExit) and not error.code:
        return False
    return kind_of(error) != OTHER or _has_made_a_graph() or _would_run_backward(error)


def _has_made_a_graph() -> bool:
    # Imported late, since this module is loaded before the program has imported torch.
    from .. import torch_api

    # Each thread numbers its own nodes, from 0.
    return torch_api.numbers_nodes() and torch_api.next_node_number() > 0


def _would_run_backward(error: BaseException) -> bool:
    """For a thread that dies before its first forward, as when its data is missing."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not is_users(frame.f_code.co_filename):
            continue
        named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
        codes = [frame.f_code, *(each.__code__ for each in named if type(each) is FunctionType)]
        if any("backward" in code.co_names for code in codes):
            return True
    return False


class DyingThreads:
    """Those that `threading.excepthook` never hears of: bare threads, and the tasks of a pool."""

    def __init__(self, fail: Callable[[BaseException], None]) -> None:
        self.fail = fail
        self.unasked: dict[Any, BaseException] = {}  # by future

    def install(self, patches: Patches) -> None:
        self._watch_bare_threads(patches)
        self._watch_futures(patches)
        # A forked child must not report its parent's tasks.
        os.register_at_fork(after_in_child=self.unasked.clear)

    def finish(self) -> None:
        """A pool keeps a task's exception for whoever asks for its result. Nobody has."""
        while self.unasked:
            _, error = self.unasked.popitem()
            self.fail(error)

    def _watch_bare_threads(self, patches: Patches) -> None:
        show = sys.unraisablehook

        def unraisablehook(raised: Any) -> None:
            if BARE_THREAD in (raised.err_msg or "") and ends_training(raised.exc_value):
                self.fail(raised.exc_value)
            show(raised)

        patches.replace(sys, "unraisablehook", unraisablehook)

    def _watch_futures(self, patches: Patches) -> None:
        # Imported late, so that a process under `safegrad run` is spared it.
        from concurrent.futures import Future

        keep = Future.set_exception

        @functools.wraps(keep)
        def set_exception(future: Future[Any], exception: BaseException | None) -> None:
            if isinstance(exception, BaseException) and ends_training(exception):
                self.unasked[future] = exception
            keep(future, exception)

        patches.replace(Future, "set_exception", set_exception)
        for name in ("result", "exception"):
            patches.replace(Future, name, self._asking(getattr(Future, name)))

    def _asking(self, ask: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(ask)
        def asking(future: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return ask(future, *args, **kwargs)
            finally:
                self.unasked.pop(future, None)

        return asking
