"""Calls the functions of the C library that Python does not offer."""

from __future__ import annotations

import ctypes
import os

SET_NO_NEW_PRIVILEGES = 38  # from linux/prctl.h


def call(name: str, *arguments: int | bytes | None) -> int:
    """Raises `OSError` where the function gives -1."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    # A plain int would leave the upper half of its register undefined.
    result = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def give_up_privileges() -> None:
    """An unprivileged process may restrict itself only once it can gain no privileges."""
    call("prctl", SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
