"""Keeps instrumented functions usable by the libraries that read a function's bytecode.

    @numba.njit
    def decay(step):
        return 1.0 / (step + 1.0)

numba compiles `decay.__code__`, and cannot compile the probe's reports. Python announces each read of `__code__` to
audit hooks just before it happens, so the function gets its plain code back then, however it reached the compiler.

A pickler such as cloudpickle sends the code to another process. There it should still report, if that has the probe.
Triton and TorchScript read source, which the probe leaves as it is.
"""

from __future__ import annotations

import ast
import builtins
import functools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from ..places import is_users
from .instrument import RAN, REACH, ROUTINE, TAP, TURN

# A module that takes bytecode apart has imported one of these. Most readers of `__code__` only want a signature.
BYTECODE_MODULES = ("dis", "opcode", "marshal")
PICKLERS = ("pickle", "dill")
SILENT_REPORTS = f"""
import builtins
vars(builtins).setdefault("{ROUTINE}", ())
vars(builtins).setdefault("{TAP}", lambda value, place: value)
for name in ("{RAN}", "{REACH}", "{TURN}"):
    vars(builtins).setdefault(name, lambda *_: None)
"""
OTHER_LAMBDA = "__safegrad_other__"


class _Report:
    """One of the probe's builtins. It unpickles as that of the other process, which gets silent ones if it has none."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.report = getattr(builtins, name)

    def __call__(self, *args: Any) -> Any:
        return self.report(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (f"exec({SILENT_REPORTS!r}, dict()) or {self.name}", {})


@functools.cache
def watch_readers() -> None:
    """Once for each process, since Python cannot remove an audit hook. It touches only instrumented functions."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "object.__getattr__" and arguments[1] == "__code__":
        _before_read(arguments[0], sys._getframe().f_back)


def _before_read(function: Any, reader: FrameType | None) -> None:
    # The reads below come here too, and leave at once, since this file is not the user's.
    if reader is None or type(function) is not FunctionType or not _reads_bytecode(reader):
        return
    code = function.__code__
    if ROUTINE not in code.co_names and RAN not in code.co_names:
        return
    if any(pickler in _module_name(reader) for pickler in PICKLERS):
        _make_portable(function)
    elif plain := _plain_code(code):
        function.__code__ = plain


def _make_portable(function: FunctionType) -> None:
    # dill pickles the builtins that a function names, and would take the whole probe along.
    for name in (TAP, RAN, REACH, TURN):
        if type(getattr(builtins, name)) is not _Report:
            setattr(builtins, name, _Report(name))
    # cloudpickle takes no builtins, but a function's attributes.
    vars(function).setdefault(RAN, getattr(builtins, RAN))


def _reads_bytecode(reader: FrameType) -> bool:
    if _module_name(reader) == "dis":
        return True
    code = reader.f_code
    if not is_users(code.co_filename):
        return False
    return "co_code" in code.co_names or any(name in reader.f_globals for name in BYTECODE_MODULES)


def _module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _plain_code(instrumented: CodeType) -> CodeType | None:
    """Compiled again from the text that ran, which linecache has also for a patched file or a cell."""
    filename = instrumented.co_filename
    tree = ast.parse("".join(linecache.getlines(filename)), filename)
    if instrumented.co_name == "<lambda>":
        _mark_other_lambdas(tree, instrumented)
    module = compile(tree, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    for code in _code_in(module):
        if _identity(code) == _identity(instrumented) and OTHER_LAMBDA not in code.co_varnames:
            return code
    return None


def _identity(code: CodeType) -> tuple[Any, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars


def _mark_other_lambdas(tree: ast.Module, instrumented: CodeType) -> None:
    """Lambdas on one line differ only in their bodies. An instrumented one holds the place of its own."""
    places = [constant[1:] for constant in instrumented.co_consts if isinstance(constant, tuple)]
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Lambda):
            body = node.body
            if (body.lineno, body.col_offset, body.end_lineno, body.end_col_offset) in places:
                continue
            node.args.kwonlyargs.append(ast.copy_location(ast.arg(OTHER_LAMBDA), node))
            node.args.kw_defaults.append(None)
        pending += ast.iter_child_nodes(node)


def _code_in(outer: CodeType) -> Iterator[CodeType]:
    for constant in outer.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_in(constant)
