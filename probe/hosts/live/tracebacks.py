"""The frames of an exception in real training."""

from __future__ import annotations

import os
import traceback
from types import TracebackType

from ... import places
from ...failures import COMPILER_FILES
from ...protocol import Stack
from ...torch_api import DISPATCH
from .callers import is_relay


def compiled_stack(error: BaseException) -> Stack:
    """Innermost first. Dynamo does not run the frames that it traces, and notes them on its error instead."""
    frames = list(traceback.extract_tb(error.__traceback__))
    entry = next((index for index, frame in enumerate(frames) if _is_compilers(frame.filename)), len(frames))
    inside = [*frames[entry:], *(getattr(error, "real_stack", None) or ())]
    users = (frame for frame in reversed(inside) if places.is_users(frame.filename))
    return [(os.path.realpath(frame.filename), frame.lineno or 1, -1, frame.lineno or 1, -1) for frame in users]


def _is_compilers(filename: str) -> bool:
    return any(part.startswith(COMPILER_FILES) for part in filename.split(os.sep))


def without_probe(error: BaseException) -> None:
    """Takes out the frames that the traceback would not have without safegrad."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_code.co_filename.startswith(places.OURS):
            while kept and is_relay(kept[-1].tb_frame.f_code):
                # The function that handed the call to the mode is about to be called again.
                is_dispatch = kept.pop().tb_frame.f_code.co_name == DISPATCH
                del kept[len(kept) - is_dispatch :]
        else:
            kept.append(entry)
        entry = entry.tb_next

    for earlier, later in zip(kept, [*kept[1:], None]):
        earlier.tb_next = later
    error.__traceback__ = kept[0] if kept else None
