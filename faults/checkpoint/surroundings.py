"""What a checkpointed function can read besides its tensors: the variables that it closes over, and attributes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from ...probe import torch_api
from .rule import CALLEE

MOST_MODULES = 200
SCALARS = (bool, int, float, str, type(None))


class Noted(NamedTuple):
    identity: int | None  # None for a scalar, which goes by its value
    value: torch_api.Reference


class Surroundings:
    """Each value goes by the expression that names it."""

    def __init__(self, function: Any, hold: Callable[[Any], torch_api.Reference]) -> None:
        variables = dict(_variables(function))
        attributes: dict[str, Any] = {}
        for name, value in (*variables.items(), (CALLEE, _receiver(function))):
            attributes.update(_attributes(name, value))
        self.variables = {name: _noted(value, hold) for name, value in variables.items()}
        self.attributes = {name: _noted(value, hold) for name, value in attributes.items()}

    def rebound_in(self, later: Surroundings) -> list[str]:
        return _changed(self.variables, later.variables)

    def reassigned_in(self, later: Surroundings) -> list[str]:
        rebound = tuple(f"{name}." for name in self.rebound_in(later))
        return [name for name in _changed(self.attributes, later.attributes) if not name.startswith(rebound)]


def python_function(function: Any) -> Any:
    while issubclass(type(function), functools.partial):
        function = function.func
    return function


def _receiver(function: Any) -> Any:
    function = python_function(function)
    return function.__self__ if type(function) is MethodType else function


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    function = python_function(function)
    if type(function) is not FunctionType:
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        # A cell is empty until its variable is bound.
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    for name in function.__code__.co_names:
        if name in function.__globals__:
            yield name, function.__globals__[name]


def _attributes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not issubclass(type(value), torch.nn.Module):
        return
    for path, module in islice(torch_api.modules_in(value), MOST_MODULES):
        steps = [f"[{step}]" if step.isdigit() else f".{step}" for step in path.split(".") if step]
        members = {**dict(torch_api.own_buffers(module).items()), **torch_api.plain_attributes(module)}
        members["training"] = torch_api.is_training(module)
        for attribute, member in members.items():
            yield f"{name}{''.join(steps)}.{attribute}", member


def _noted(value: Any, hold: Callable[[Any], torch_api.Reference]) -> Noted:
    if type(value) in SCALARS:
        return Noted(None, torch_api.strongly(value))
    try:
        return Noted(id(value), hold(value))
    except TypeError:  # A list or a dict has no weak references, and goes by its id alone.
        return Noted(id(value), torch_api.strongly(None))


def _changed(earlier: dict[str, Noted], later: dict[str, Noted]) -> list[str]:
    return [name for name, noted in earlier.items() if name in later and not _is_same(noted, later[name])]


def _is_same(first: Noted, second: Noted) -> bool:
    if first.identity != second.identity:
        return False
    return first.value() == second.value() if first.identity is None else first.value() is second.value()
