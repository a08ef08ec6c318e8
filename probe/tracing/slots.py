"""Finds the variables, attributes and items that a running statement names, and gives them other values.

Two readings are about names and not about tensors: `copy`, where other names do not see a write, and `reset`.
"""

from __future__ import annotations

import ast
import ctypes
import linecache
import sys
from collections.abc import Hashable, Iterator
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from .. import places, torch_api
from ..peeking import attributes_of
from ..protocol import Place

ABSENT = object()


class Slot(NamedTuple):
    """`h` in a frame, `self.h` in an object, or `states[0]` in a list or a dict."""

    owner: Any
    key: Any
    value: Any

    @property
    def identity(self) -> Hashable:
        """A variable is the same one in each call of its function."""
        owner = self.owner.f_code if type(self.owner) is FrameType else self.owner
        return id(owner), self.key

    def assign(self, value: Any) -> None:
        if type(self.owner) is FrameType:
            _assign_variable(self.owner, self.key, value)
        elif issubclass(type(self.owner), (list, dict, tuple)):
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)


def _assign_variable(frame: FrameType, name: str, value: Any) -> None:
    if name not in frame.f_locals:
        frame.f_globals[name] = value
        return
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        # Until then, `f_locals` is only a copy of a function's variables.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


@cache
def statement_at(filename: str, place: Place) -> ast.stmt | None:
    """The innermost one around the place."""
    _, line, column, *_ = place
    found = None
    for node in _statements(filename):
        if is_around(node, line, column) or (column < 0 and node.lineno <= line <= (node.end_lineno or 0)):
            found = node
    return found


def is_around(node: Any, line: int, column: int) -> bool:
    return (node.lineno, node.col_offset) <= (line, column) < (node.end_lineno, node.end_col_offset)


@cache
def _statements(filename: str) -> list[ast.stmt]:
    """Each comes before those inside it."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def slots_in(frame: FrameType, statement: ast.stmt) -> Iterator[Slot]:
    """From left to right, and `self.layers` before `self.layers[i]`. Of a block, only its first line counts."""
    variables = frame.f_locals
    for path in _paths(statement):
        slot = _slot(frame, variables, path)
        if slot is not None and slot.value is not ABSENT:
            yield slot


def names_in_this_statement(tensor: torch.Tensor) -> list[str]:
    """The expressions, in the user's running statement, that hold this very tensor."""
    for frame, place in zip(places.user_frames(), places.resolve(places.here()[:1])):
        if statement := statement_at(frame.f_code.co_filename, place):
            slots = {ast.unparse(path): _slot(frame, frame.f_locals, path) for path in _paths(statement)}
            return [name for name, slot in slots.items() if slot and slot.value is tensor]
    return []


@cache
def _paths(statement: ast.stmt) -> list[ast.expr]:
    parts = [part for part in ast.iter_child_nodes(statement) if isinstance(part, (ast.expr, ast.withitem))]
    nodes = [node for part in parts for node in ast.walk(part)]
    paths = [node for node in nodes if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))]
    return sorted(paths, key=lambda node: (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset))


def _slot(frame: FrameType, variables: Any, path: ast.expr) -> Slot | None:
    if isinstance(path, ast.Name):
        return Slot(frame, path.id, variables.get(path.id, frame.f_globals.get(path.id, ABSENT)))
    if not isinstance(path, (ast.Attribute, ast.Subscript)):
        return None
    outer = _slot(frame, variables, path.value)
    if outer is None or outer.value is ABSENT or issubclass(type(outer.value), torch.Tensor):
        return None
    if isinstance(path, ast.Attribute):
        return Slot(outer.value, path.attr, _members(outer.value).get(path.attr, ABSENT))
    return _item(outer.value, _index(frame, variables, path.slice))


def _members(owner: Any) -> Any:
    return torch_api.module_members(owner) if issubclass(type(owner), torch.nn.Module) else attributes_of(owner)


def _index(frame: FrameType, variables: Any, index: ast.expr) -> Any:
    try:
        return ast.literal_eval(index)
    except ValueError:
        slot = _slot(frame, variables, index)
        return ABSENT if slot is None else slot.value


def _item(owner: Any, key: Any) -> Slot | None:
    if type(key) not in (int, str):
        return None
    if issubclass(type(owner), dict):
        return Slot(owner, key, dict.get(owner, key, ABSENT))
    if issubclass(type(owner), (list, tuple, torch.nn.ModuleList, torch.nn.Sequential)) and type(key) is int:
        return Slot(owner, key, owner[key]) if -len(owner) <= key < len(owner) else None
    return None
