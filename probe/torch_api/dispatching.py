"""Finds the function that has handed a call to a mode.

torch passes the mode whatever goes by that function's name now. If the program has patched it, that is the patch:

    backward = torch.Tensor.backward
    torch.Tensor.backward = lambda loss: backward(loss / 2)

A mode that calls what it is given would halve the loss twice.
"""

# pyright: reportAttributeAccessIssue=false
from __future__ import annotations

from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any

import torch

from .. import places
from ..peeking import variables_of

DISPATCH = "handle_torch_function"  # the function by which Python code hands a call over
IN_C = (
    BuiltinFunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
)
TENSOR_BASE = torch.Tensor.__base__


def dispatcher(given: Callable[..., Any], caller: FrameType) -> Callable[..., Any]:
    """`given` is what the mode got, and `caller` the frame that called the mode."""
    kind = type(given)
    if kind in IN_C or (kind is FunctionType and not places.is_users(given.__code__.co_filename)):
        return given
    if caller.f_code.co_name == DISPATCH and caller.f_back:
        # The program's own functions may hand calls over too.
        return given if places.is_users(caller.f_back.f_code.co_filename) else _function_of(caller.f_back)
    # C++ looks its methods up in `torch.Tensor`, and its functions where no program patches them.
    names = (name for name, member in vars(torch.Tensor).items() if member is given and hasattr(TENSOR_BASE, name))
    return next((getattr(TENSOR_BASE, name) for name in names), given)


def _function_of(frame: FrameType) -> FunctionType:
    """A frame does not know its function, so this builds one like it. Its defaults are the frame's own arguments."""
    code, variables = frame.f_code, variables_of(frame)
    positional = code.co_varnames[: code.co_argcount]
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    closure = tuple(CellType(variables.get(name)) for name in code.co_freevars)
    function = FunctionType(code, frame.f_globals, None, tuple(map(variables.get, positional)), closure)
    function.__kwdefaults__ = {name: variables.get(name) for name in keywords}
    return function
