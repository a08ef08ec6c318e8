"""Finds the expressions by which the running code could name a tensor."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .. import torch_api
from ..places import is_users, user_frames

MOST_OBJECTS = 20_000
MOST_ITEMS = 256
INDEXED_MODULES = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ParameterList)
KEYED_MODULES = (torch.nn.ModuleDict, torch.nn.ParameterDict)

# Each step from a variable down to a tensor: the expression so far, and its value.
Route = tuple[tuple[str, Any], ...]


def routes(frame: FrameType) -> Iterator[Route]:
    """The routes from a frame's variables to tensors, shortest first."""
    used = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    variables = {**used, **frame.f_locals}
    queue: deque[Route] = deque(((name, value),) for name, value in variables.items() if name.isidentifier())
    seen: set[int] = set()
    while queue and len(seen) < MOST_OBJECTS:
        route = queue.popleft()
        expression, value = route[-1]
        if issubclass(type(value), torch.Tensor):
            yield route
        elif id(value) not in seen and not expression.startswith("__"):
            seen.add(id(value))
            queue.extend((*route, (expression + suffix, member)) for suffix, member in _members(value))


def names_on_this_line(tensor: torch.Tensor) -> list[str]:
    """The variables that hold this very tensor, of those that the user's running line mentions."""
    frame = next(user_frames(), None)
    if frame is None:
        return []
    code = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("#")[0]
    variables = {**frame.f_globals, **frame.f_locals}
    return [name for name in dict.fromkeys(re.findall(r"(?<![.\w])\w+", code)) if variables.get(name) is tensor]


def _members(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return [(_suffix(value, name), member) for name, member in torch_api.module_members(value).items()]
    if issubclass(kind, (list, tuple, deque)) and len(value) <= MOST_ITEMS:
        return [(f"[{index}]", member) for index, member in enumerate(value)]
    if issubclass(kind, dict) and len(value) <= MOST_ITEMS:
        return [(f"[{key!r}]", member) for key, member in dict.items(value) if isinstance(key, (str, int))]
    if _is_users_class(kind) or kind.__name__ == "SimpleNamespace":
        return [(f".{name}", member) for name, member in getattr(value, "__dict__", {}).items()]
    return []


def _suffix(module: torch.nn.Module, name: str) -> str:
    if isinstance(module, INDEXED_MODULES) and name.isdigit():
        return f"[{name}]"
    return f"[{name!r}]" if isinstance(module, KEYED_MODULES) else f".{name}"


def _is_users_class(kind: type) -> bool:
    return is_users(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<built-in>")


def detaching_calls(route: Route) -> list[str]:
    """Calls of the methods, on objects along a route, whose names say that they detach."""
    return [
        f"{expression}.{name}()"
        for expression, value in route[:-1]
        for kind in type(value).__mro__
        if _is_users_class(kind)
        for name, member in vars(kind).items()
        if "detach" in name and inspect.isfunction(member)
    ]
