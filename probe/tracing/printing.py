"""Records what the program prints, and can disturb its clocks to show which of that is only a measurement."""

from __future__ import annotations

import inspect
import logging
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .. import places
from ..observer import BackwardCall, Observer, Trace
from ..patches import Patches
from ..protocol import SCRATCH_NAME, Printed

MOST_LINES = 2000  # from one call path
LONGEST_TEXT = 50_000  # characters: enough for the fields that are compared
# What these print is about the code, and changes with a right patch.
ABOUT_CODE = ("warnings", "_py_warnings", "traceback", "torch")

CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
CUDA_MEMORY = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
RATE = 2  # of a disturbed clock
JUMP = 1.37  # seconds, at each reading
TIME_ZONE = "XXX-13:37:19"
BALLAST = 111 * 2**20  # bytes


class Printing(Observer):
    """Each process has a list of its own, so the order in which ranks print does not matter."""

    is_for_judge = True

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.counts: Counter[places.Frames] = Counter()
        self.unfinished: dict[str, Printed] = {}  # the line that each stream is in
        self.trainers: set[int] = set()  # the threads that have run a backward

    def install(self, patches: Patches) -> None:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if hasattr(stream, "__dict__"):
                patches.replace(stream, "write", self._watched(name, stream.write))

    def _watched(self, stream: str, write: Callable[[str], int]) -> Callable[[str], int]:
        def watched(text: str) -> int:
            written = write(text)
            if self._is_in_order() and not _is_about_code():
                self._note(stream, text)
            return written

        return watched

    def before_backward(self, backward: BackwardCall) -> None:
        self.trainers.add(threading.get_ident())

    def _is_in_order(self) -> bool:
        """A thread in the background prints whenever it gets to it."""
        return threading.current_thread() is threading.main_thread() or threading.get_ident() in self.trainers

    def _note(self, stream: str, text: str) -> None:
        line = self.unfinished.pop(stream, None)
        if "\r" in text.replace("\r\n", "\n") or "\x1b[A" in text:
            # A progress bar is redrawn as often as time allows.
            if line:
                line["text"] = ""
            return

        line = line or self._begin_line(text)
        if line is None:
            return
        if len(line["text"]) < LONGEST_TEXT:
            line["text"] += text.replace(self.trace.plan["scratch"] or SCRATCH_NAME, SCRATCH_NAME)[:LONGEST_TEXT]
        if not text.endswith("\n"):
            self.unfinished[stream] = line

    def _begin_line(self, text: str) -> Printed | None:
        if not text.strip():
            return None
        frames = places.here()
        if not places.in_project(frames):
            return None
        record = self.faults.record
        line = Printed(text="", call="", iteration=record["iterations"])
        self.counts[frames] += 1
        if self.counts[frames] <= MOST_LINES:
            line["call"] = places.key(frames)
            record["printed"].append(line)
        return line


def _is_about_code() -> bool:
    frame = places.caller()
    while frame is not None and not places.is_users(frame.f_code.co_filename):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in ABOUT_CODE:
            return True
        frame = frame.f_back
    return False


class Measurements(Observer):
    """Two runs may both print `took 0.1s`, and a third `took 0.2s`. In this run, every such number is another one."""

    needs = "disturb-measurements"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.readings = 0
        self.ballast = b"\x01" * BALLAST

    def install(self, patches: Patches) -> None:
        for name in CLOCKS:
            patches.replace(time, name, self._hurried(getattr(time, name), second=1))
            patches.replace(time, f"{name}_ns", self._hurried(getattr(time, f"{name}_ns"), second=10**9))
        _change_time_zone(patches)
        for name in CUDA_MEMORY:
            patches.wrap(torch.cuda, name, _more_memory)
        patches.replace(torch.Tensor, "grad_fn", _without_graphs(inspect.getattr_static(torch.Tensor, "grad_fn")))

        patches.on_undo(logging.setLogRecordFactory, logging.getLogRecordFactory())
        logging.setLogRecordFactory(_on_next_line(logging.getLogRecordFactory()))

    def _hurried(self, clock: Callable[[], Any], second: int) -> _Clock:
        start = clock()

        def hurry(now: Any) -> Any:
            self.readings += 1
            return type(now)(start + RATE * (now - start) + self.readings * JUMP * second)

        return _Clock(clock, hurry)


class _Clock:
    """It is no function, for a class that keeps `time.time` as an attribute would make a method of one."""

    def __init__(self, clock: Callable[[], Any], hurry: Callable[[Any], Any]) -> None:
        self.clock = clock
        self.hurry = hurry

    def __call__(self) -> Any:
        now = self.clock()
        # The timeouts of torch and of the standard library keep the true time.
        return self.hurry(now) if places.is_users(sys._getframe(1).f_code.co_filename) else now


def _change_time_zone(patches: Patches) -> None:
    """`datetime.now` reads the clock in C."""
    patches.on_undo(time.tzset)
    if "TZ" in os.environ:
        patches.on_undo(os.environ.update, {"TZ": os.environ["TZ"]})
    else:
        patches.on_undo(os.environ.pop, "TZ", None)
    os.environ["TZ"] = TIME_ZONE
    time.tzset()


def _more_memory(measure: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    return 2 * measure(*args, **kwargs) + 10 * BALLAST


def _without_graphs(grad_fn: Any) -> property:
    """A right patch changes the graph, so what the project finds by looking at one is a measurement too."""

    def hidden(tensor: torch.Tensor) -> Any:
        frame = sys._getframe(1)
        is_the_projects = places.in_project(((frame.f_code, -1, frame.f_lineno),))
        return None if is_the_projects else grad_fn.__get__(tensor)

    return property(hidden)


def _on_next_line(make_record: Callable[..., logging.LogRecord]) -> Callable[..., logging.LogRecord]:
    """A patch moves the lines that a log names."""

    def moved(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        record.lineno = (record.lineno or 0) + 1
        return record

    return moved
