"""Tells whose exception ended a process: the program's, a launcher's, another rank's, or the probe's own."""

from __future__ import annotations

import dis
import os
import re
import signal
from types import TracebackType
from typing import Any

from .places import OURS, PACKAGE, is_users

PROBE = os.path.dirname(__file__)
# These stand in for the interpreter and the file system, so their calls fail on the program's behalf.
STAND_INS = (os.path.join(PROBE, "hosts", ""), os.path.join(PROBE, "isolation", ""))
# The methods that Python calls unasked, when an object is looked at.
INSPECTING = ("__getattr__", "__getattribute__", "__class__", "__eq__", "__hash__", "__bool__", "__len__", "__repr__")
READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
PASSES_ON = "CALL_FUNCTION_EX"  # the instruction of `function(*args)`
# What a rank raises because another one has gone.
LOST_PEER = re.compile(r"(?i)(gloo|nccl).*(connection (closed|reset) by|broken pipe|remote process exited)")


def place_in_probe(error: BaseException) -> str | None:
    """Where the probe's own code broke. None if the exception is the program's, and only passed through."""
    if "safegrad cannot" in str(error):
        return "probe/isolation"
    if isinstance(error, Exception) and (prying := _prying(error.__traceback__)):
        return _place_of(prying)
    # These surface wherever the process happens to be.
    if isinstance(error, (KeyboardInterrupt, RecursionError)) or "CUDA error" in str(error):
        return None

    deepest = None
    entry = error.__traceback__
    while entry is not None:
        filename = entry.tb_frame.f_code.co_filename
        if filename.startswith(OURS):
            deepest = entry
        elif is_users(filename):
            deepest = None
        entry = entry.tb_next
    if deepest is None or _acts_for_program(deepest):
        return None
    return _place_of(deepest)


def _place_of(entry: TracebackType) -> str:
    path = os.path.relpath(entry.tb_frame.f_code.co_filename, PACKAGE)
    return f"{path}:{entry.tb_lineno}"


def _prying(entry: TracebackType | None) -> TracebackType | None:
    """Where the probe looked at one of the program's objects, and so ran code that the program itself did not."""
    while entry is not None and entry.tb_next is not None:
        callee = entry.tb_next.tb_frame.f_code
        if entry.tb_frame.f_code.co_filename.startswith(OURS) and is_users(callee.co_filename):
            instruction = _instruction(entry)
            if instruction in READS_ATTRIBUTE or (callee.co_name in INSPECTING and instruction != PASSES_ON):
                return entry
        entry = entry.tb_next
    return None


def _instruction(entry: TracebackType) -> str:
    reached = [each for each in dis.get_instructions(entry.tb_frame.f_code) if each.offset <= entry.tb_lasti]
    return reached[-1].opname if reached else ""


def _acts_for_program(entry: TracebackType) -> bool:
    """Torch's C++ has no frames, so the running instruction has to tell what the probe was doing."""
    code = entry.tb_frame.f_code
    instruction = _instruction(entry)
    # The probe raises only what torch would have, and `function(*args)` passes on the program's call.
    if "RAISE" in instruction or instruction == PASSES_ON:
        return True
    # A wrapper holds the function that it replaces in its closure.
    is_wrapper = bool(code.co_freevars) or code.co_filename.startswith(STAND_INS)
    return is_wrapper and "CALL" in instruction


def ranks_end(error: Any) -> str | None:
    """How the rank ended that a launcher's exception reports. None for any other exception."""
    name = type(error).__name__
    if not type(error).__module__.startswith("torch."):
        return None
    if name == "ProcessRaisedException":
        return f"rank {error.error_index} fails with {_exception_in(str(error))}"
    if name == "ProcessExitedException":
        return f"rank {error.error_index} {_ending(error.exit_code)}"
    if name != "ChildFailedError" or not getattr(error, "failures", None):
        return None

    # The launcher ends the other ranks with SIGTERM, unless they fail first for lack of their peer.
    codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
    code = min(codes.values(), key=lambda code: (code == -signal.SIGTERM, code == 1))
    ranks = [rank for rank in codes if codes[rank] == code]
    who = f"rank {ranks[0]}" if len(ranks) == 1 else "a rank"
    return f"{who} {_ending(code)}"


def _exception_in(traceback: str) -> str:
    """What follows the last frame of a printed traceback."""
    after_last_file = traceback.rpartition('\n  File "')[2]
    found = re.search(r"^\S", after_last_file.partition("\n")[2], re.MULTILINE)
    return found.string[found.start() :].strip() if found else traceback.strip()


def _ending(code: int) -> str:
    if code >= 0:
        return f"exits with status {code}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-code) or f'signal {-code}'}"
