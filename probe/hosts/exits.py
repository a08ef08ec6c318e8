"""Hears of each way in which a process, or one of its threads, can fail or end."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any, NoReturn

from ..failures import kind_of
from ..patches import Patches
from ..places import is_users
from ..protocol import PLAN_VARIABLE
from ..vocabulary import OTHER

# How `sys.unraisablehook` is told of a thread from `_thread.start_new_thread`.
BARE_THREAD = "in thread started by"


class Exits:
    def __init__(self, fail: Callable[[BaseException], None], finish: Callable[[], None]) -> None:
        """`finish` may be called more than once."""
        self.fail = fail
        self.write_record = finish
        self.is_finishing = False
        self.is_terminated = False
        # In real training, only autograd's errors are safegrad's business, and it patches no more than those need.
        self.dying_threads = DyingThreads(fail) if PLAN_VARIABLE in os.environ else None

    def finish(self) -> None:
        """A SIGTERM that comes meanwhile takes effect afterwards."""
        if self.is_finishing:
            return
        self.is_finishing = True
        try:
            if self.dying_threads:
                self.dying_threads.finish()
            self.write_record()
        finally:
            self.is_finishing = False
            if self.is_terminated:
                signal.raise_signal(signal.SIGTERM)

    def install(self, patches: Patches) -> None:
        self._watch_exceptions(patches)
        self._watch_workers(patches)
        if self.dying_threads:
            self.dying_threads.install(patches)
        atexit.register(self.finish)
        patches.on_undo(atexit.unregister, self.finish)
        exit_at_once = os._exit

        @functools.wraps(exit_at_once)
        def finish_and_exit(status: int) -> NoReturn:
            try:
                self.finish()
            finally:
                exit_at_once(status)

        patches.replace(os, "_exit", finish_and_exit)

    def _watch_exceptions(self, patches: Patches) -> None:
        show_error = sys.excepthook
        show_threads_error = threading.excepthook

        def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
            self.fail(error)
            show_error(kind, error, traceback)

        def threads_excepthook(raised: Any) -> None:
            error = raised.exc_value
            if error is not None and (kind_of(error) != OTHER or (self.dying_threads and _ends_training(error))):
                self.fail(error)
            show_threads_error(raised)

        patches.replace(sys, "excepthook", excepthook)
        patches.replace(threading, "excepthook", threads_excepthook)

    def _watch_workers(self, patches: Patches) -> None:
        bootstrap = vars(BaseProcess)["_bootstrap"]

        @functools.wraps(bootstrap)
        def watched(process: Any, *args: Any, **kwargs: Any) -> Any:
            # On the instance, since a subclass may override `run`.
            process.run = functools.partial(self._run_worker, process, process.run)
            try:
                return bootstrap(process, *args, **kwargs)
            finally:
                self.finish()

        patches.replace(BaseProcess, "_bootstrap", watched)

    def _run_worker(self, process: Any, run: Callable[[], None]) -> None:
        # The worker may pickle itself, for a process of its own.
        del process.run
        try:
            run()
        except SystemExit as leaving:
            # `torch.multiprocessing.spawn` turns a child's exception into an exit.
            if leaving.code and leaving.__context__:
                self.fail(leaving.__context__)
            raise
        except BaseException as error:
            self.fail(error)
            raise

    def watch_termination(self, patches: Patches) -> None:
        """A pool ends its workers with SIGTERM, and so does a parent its daemons."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminate)
            patches.on_undo(signal.signal, signal.SIGTERM, signal.SIG_DFL)

    def _terminate(self, *_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.is_terminated = True
        self.finish()


def _ends_training(error: BaseException) -> bool:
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
    """Python goes on without a thread that dies, and exits 0.

    These are the ones that `threading.excepthook` never hears of: bare threads, and the tasks of a pool.
    """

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
            if BARE_THREAD in (raised.err_msg or "") and _ends_training(raised.exc_value):
                self.fail(raised.exc_value)
            show(raised)

        patches.replace(sys, "unraisablehook", unraisablehook)

    def _watch_futures(self, patches: Patches) -> None:
        # Imported late, so that a process under `safegrad run` is spared it.
        from concurrent.futures import Future

        keep = Future.set_exception

        @functools.wraps(keep)
        def set_exception(future: Future[Any], exception: BaseException | None) -> None:
            if isinstance(exception, BaseException) and _ends_training(exception):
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
