"""Follows the program into its threads. torch keeps modes and saved-tensor hooks for each thread apart."""

from __future__ import annotations

import _thread
import functools
import threading
from collections.abc import Callable
from typing import Any

from .patches import Patches
from .protocol import Record

LONGEST_WAIT = 60  # seconds for a turn, before the threads are taken to wait for each other
UNKNOWN_THREAD = "it trains on a thread that Python did not start"
DEADLOCK = "its threads wait for each other inside an operation, a backward or a step"


class Threads:
    """As a context, this is a thread's *turn*: the probe follows one operation, backward or step at a time."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.installers: list[Callable[[Patches], None]] = []  # each is called on every new thread
        self.begin()

    def begin(self) -> None:
        """With this thread alone, as after a fork."""
        self.lock = threading.Lock()
        # How many turns each thread is in. Autograd's own threads are not here: they work in the backward's turn.
        self.depths = {threading.get_ident(): 0}
        self.holders: set[int] = set()
        self.idle: set[int] = set()  # those that have recorded no graph, as one that loads data never does
        self.is_deadlocked = False

    def install(self, patches: Patches) -> None:
        start_bare = _thread.start_new_thread

        @functools.wraps(start_bare)
        def start_followed(function: Callable[..., Any], *arguments: Any) -> int:
            return start_bare(self._followed(function), *arguments)

        patches.replace(_thread, "start_new_thread", start_followed)
        # `run` would not do, since subclasses override it.
        bootstrap = vars(threading.Thread)["_bootstrap_inner"]
        patches.replace(threading.Thread, "_bootstrap_inner", self._followed(bootstrap))

    def _followed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def followed(*args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            self.depths[thread] = 0
            self.idle.add(thread)
            own = Patches()
            try:
                for install in self.installers:
                    install(own)
                return function(*args, **kwargs)
            finally:
                own.undo()
                self._forget(thread)

        return followed

    def _forget(self, thread: int) -> None:
        # A step that raises never ends its turn.
        self._release(thread)
        self.depths.pop(thread, None)
        self.idle.discard(thread)

    def __enter__(self) -> None:
        thread = threading.get_ident()
        if thread not in self.depths:
            return
        self.depths[thread] += 1
        if self.depths[thread] > 1 or self.is_deadlocked:
            return
        if self.lock.acquire(timeout=LONGEST_WAIT):
            self.holders.add(thread)
        else:
            self.is_deadlocked = True
            self._note_unobserved(DEADLOCK)

    def __exit__(self, *_: Any) -> None:
        thread = threading.get_ident()
        if self.depths.get(thread):
            self.depths[thread] -= 1
            if not self.depths[thread]:
                self._release(thread)

    def _release(self, thread: int) -> None:
        if thread in self.holders:
            self.holders.remove(thread)
            self.lock.release()

    def note_training(self) -> None:
        """Called outside a backward, where this thread turns out to have made or run a graph."""
        if threading.get_ident() not in self.depths:
            self._note_unobserved(UNKNOWN_THREAD)

    def _note_unobserved(self, reason: str) -> None:
        if reason not in self.record["unobserved"]:
            self.record["unobserved"].append(reason)
