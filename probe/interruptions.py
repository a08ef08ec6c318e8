"""Tells an exception that only happened to arrive inside the probe from a failure of the probe's own.

    def on_sigterm(number, frame):
        raise Preempted

Python runs this handler wherever the main thread is. The program has to get its exception, or it saves no checkpoint.
"""

from __future__ import annotations

import functools
import inspect
import signal
import sys
import traceback
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from . import places


def is_interruption(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(map(_is_handler, frames[1:], frames)) or _is_from_another_thread(error, frames)


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """A handler may delete its arguments, or take itself off before it raises, so either sign counts."""
    if frame.f_code.co_filename.startswith(places.OURS):
        return False
    for value in frame.f_locals.values():
        if value is caller or (type(value) is tuple and any(item is caller for item in value)):
            return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(frame.f_code is _code_of(handler) for handler in handlers)


def _code_of(handler: Any) -> CodeType | None:
    if type(handler) is functools.partial:
        return _code_of(handler.func)
    if type(handler) is MethodType:
        return _code_of(handler.__func__)
    if type(handler) is FunctionType:
        return handler.__code__
    method = inspect.getattr_static(handler, "__call__", None)
    return method.__code__ if type(method) is FunctionType else None


def _is_from_another_thread(error: Exception, frames: list[FrameType]) -> bool:
    """Libraries for timeouts make a thread raise their exception, and leave no frame of theirs behind."""
    module = type(error).__module__
    if not places.is_users(places.file_of(sys.modules.get(module))):
        return False
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    return module.partition(".")[0] not in packages
