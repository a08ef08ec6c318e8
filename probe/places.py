"""Where the user's code stands when something happens. Frames are cheap to take and are resolved only on demand."""

from __future__ import annotations

import dis
import linecache
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from itertools import islice
from types import CodeType, FrameType, TracebackType

from .protocol import Place, Stack

Frames = tuple[tuple[CodeType, int, int], ...]
DEPTH = 12
project_files: set[str] = set()
# The frames as they were taken, which keeps their code and so its id alive, and the first ones at the same places.
_by_instructions: dict[tuple[tuple[int, int], ...], tuple[Frames, Frames]] = {}
_by_places: dict[tuple[Place, ...], Frames] = {}


@cache
def is_users(filename: str) -> bool:
    """Whether a file is neither torch's, the probe's nor the standard library's."""
    spec = find_spec("torch")
    torch_folder = os.path.dirname(spec.origin) if spec and spec.origin else os.devnull
    functorch_folder = os.path.join(os.path.dirname(torch_folder), "functorch")
    probe_folder = os.path.dirname(__file__)
    faults_folder = os.path.join(os.path.dirname(probe_folder), "faults")
    ours = (torch_folder, functorch_folder, probe_folder, faults_folder)
    if filename.startswith(("<", *(folder + os.sep for folder in ours))):
        return False
    return "-packages" in filename or not filename.startswith(os.path.dirname(os.__file__) + os.sep)


def user_frames() -> Iterator[FrameType]:
    frame = sys._getframe(1)
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def here() -> Frames:
    frames = tuple([(frame.f_code, frame.f_lasti, frame.f_lineno) for frame in islice(user_frames(), DEPTH)])
    # Every graph node keeps its frames, and a loop makes the same ones again and again.
    instructions = tuple([(id(code), instruction) for code, instruction, _ in frames])
    if instructions not in _by_instructions:
        # Once Python has specialised a hot call, it makes the call from another instruction at the same place.
        _by_instructions[instructions] = (frames, _by_places.setdefault(tuple(resolve(frames)), frames))
    return _by_instructions[instructions][1]


def raised_at(traceback: TracebackType | None) -> Frames:
    frames = []
    while traceback is not None:
        if is_users(traceback.tb_frame.f_code.co_filename):
            frames.append((traceback.tb_frame.f_code, traceback.tb_lasti, traceback.tb_lineno))
        traceback = traceback.tb_next
    return tuple(reversed(frames))


def resolve(frames: Frames) -> Stack:
    return [_place(code.co_filename, code, instruction, line) for code, instruction, line in frames]


def innermost(frames: Frames) -> Place | None:
    return resolve(frames[:1])[0] if frames else None


def in_project(frames: Frames) -> Frames:
    """The innermost frame that is the project's own, past those of a library such as numpy."""
    return next(
        (frames[index : index + 1] for index in range(len(frames)) if _is_projects(frames[index][0].co_filename)), ()
    )


@cache
def _is_projects(filename: str) -> bool:
    return os.path.realpath(filename) in project_files


def describe(frames: Frames) -> str:
    place = innermost(in_project(frames) or frames)
    return f"{os.path.basename(place[0])}:{place[1]}" if place else "an unknown line"


def key(frames: Frames) -> str:
    """Names a call path by the text of its lines, so that it keeps its name in a program that is patched elsewhere."""
    return "\n".join(_text(code, line) for code, _, line in frames)


def line_text(frames: Frames) -> str:
    """The innermost line that is the project's own, or nothing."""
    return next((_text(code, line) for code, _, line in in_project(frames)), "")


def _text(code: CodeType, line: int) -> str:
    return linecache.getline(code.co_filename, line or 1).strip()


@cache
def _place(filename: str, code: CodeType, instruction: int, line: int) -> Place:
    path = os.path.realpath(filename)
    if hasattr(code, "co_positions") and instruction >= 0:
        start, end, column, end_column = next(islice(code.co_positions(), instruction // 2, None))
        if start and end and column is not None and end_column is not None:
            return (path, start, column, end, end_column)
    elif instruction >= 0:
        # Before Python 3.11, code has no columns. Instrumented code loads an expression's place right after it.
        later = (op for op in dis.get_instructions(code) if op.offset > instruction and op.opname != "EXTENDED_ARG")
        loaded = getattr(next(later, None), "argval", None)
        if isinstance(loaded, tuple) and loaded[:1] == (path,):
            return loaded
    return (path, line or 1, -1, line or 1, -1)
