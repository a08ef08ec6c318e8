"""Hears of each way in which a process, or one of its threads, can fail or end."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from ..failures import kind_of
from ..patches import Patches
from ..protocol import PLAN_VARIABLE
from ..vocabulary import OTHER
from .dying_threads import DyingThreads, ends_training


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
            if error is not None and (kind_of(error) != OTHER or (self.dying_threads and ends_training(error))):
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
