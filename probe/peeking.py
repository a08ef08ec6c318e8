"""Reads the program's objects and variables without running its code, and without keeping anything alive."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

# A function that calls one of these may hold the dict in which Python shows its variables.
READ_THEIR_VARIABLES = frozenset(("locals", "vars", "exec", "eval"))


def attributes_of(thing: Any) -> Mapping[str, Any]:
    """As `vars`, which would run a proxy's `__getattr__` and make a lazy module load."""
    for kind in type(thing).__mro__:
        descriptor = vars(kind).get("__dict__")
        if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType):
            return descriptor.__get__(thing)  # pyright: ignore[reportOptionalMemberAccess]
    return {}


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a copy of a function's variables on its frame.

    After `del activations`, that copy would keep them alive. And after `config = locals()`, it is the program's own.
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if not READ_THEIR_VARIABLES.isdisjoint(code.co_names):
        return {}
    shown = frame.f_locals
    variables = dict(shown)
    # A debugger that has stopped in the frame writes the copy back when it goes on.
    if type(shown) is dict and frame.f_trace is None:
        shown.clear()
    return variables
