"""What the interpreter knows of a Python value.

Constants, ranges, slices and tuples stand for themselves.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ...source.text import SourceFile

Value = Any
Constant = int | float | str | None


class Vague(Enum):
    UNKNOWN = "any value"
    NUMBER = "a Python number"
    MISSING = "no value"


UNKNOWN, NUMBER, MISSING = Vague.UNKNOWN, Vague.NUMBER, Vague.MISSING


class RunEnds(Exception):
    """The run cannot go on soundly, or has used up its budget. What it has found so far stands."""


class Mutable:
    """State that changes only through the heap, so that a branch can be undone."""

    live = True  # False on the paths that never created it.
    escaped = False  # Unknown code holds it, and may change it at any time.


class Names(dict[str, Value], Mutable):
    """Variables or attributes."""


@dataclass(eq=False)
class Environment:
    file: SourceFile
    parent: Environment | None
    names: Names
    outer: dict[str, Environment] = field(default_factory=dict)  # From `global` and `nonlocal`.
    exposed: set[str] = field(default_factory=set)  # Read by a function that unknown code holds.
    volatile: set[str] = field(default_factory=set)  # Rebound by such a function.
    # For a module that is not run: what has been looked up in it.
    declared: dict[str, Value] | None = None
    captured: bool = False  # A function may read its variables after it has ended.
    is_class: bool = False
    is_comprehension: bool = False
    method: tuple[Class, Value] | None = None  # What `super()` means.

    def chain(self) -> list[Environment]:
        scopes: list[Environment] = [self]
        while scopes[-1].parent:
            scopes.append(scopes[-1].parent)
        return scopes


@dataclass(eq=False)
class Items(Mutable):
    """A list."""

    members: tuple[Value, ...]
    partial: bool = False  # It may have other members too, anywhere.
    once: bool = False  # It is an iterator, which a loop empties.
    module: Instance | None = None  # The module whose `parameters()` it is.


@dataclass(eq=False)
class Table(Mutable):
    """A dict with constant keys. `entries` is replaced, never changed."""

    entries: dict[Constant, Value]


class Selection(tuple[Value, Value]):
    """The `values` and `indices` that `max` or `topk` returns."""


@dataclass(frozen=True)
class Stream:
    """A sequence of unknown length. `member` gets the position, or None if that is unknown."""

    member: Callable[[int | None], Value]
    source: Value = None


@dataclass(frozen=True)
class External:
    """Something imported from outside the project, or a builtin, by its dotted name."""

    name: str


@dataclass(eq=False)
class UserFunction(Mutable):
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Environment
    defaults: dict[str, Value]
    owner: Class | None = None
    binding: str = "method"  # Or "staticmethod", "classmethod", "property".
    modes: tuple[GradMode, ...] = ()


@dataclass(eq=False)
class Class(Mutable):
    names: Names
    ancestors: tuple[Class, ...]  # The project's own, in lookup order.
    native: str  # The modelled class behind them, such as "Module".
    fields: tuple[str, ...] | None = None  # Of a dataclass.

    @property
    def lookup_order(self) -> tuple[Class, ...]:
        return (self, *self.ancestors)


@dataclass(eq=False)
class Instance(Mutable):
    kind: Class
    names: Names


@dataclass(frozen=True, eq=False)
class Bound:
    function: UserFunction
    receiver: Value


@dataclass(frozen=True, eq=False)
class Method:
    """An attribute that the project does not define. It is modelled, if at all, when called."""

    receiver: Value
    name: str


@dataclass(frozen=True, eq=False)
class Super:
    after: Class
    receiver: Instance


@dataclass(frozen=True)
class Mode:
    grad: bool | None = True
    inference: bool | None = False
    casts: bool = False  # Under autocast an operation may save a copy of its operand.


@dataclass(frozen=True, eq=False)
class GradMode:
    """A context manager such as `no_grad`."""

    changes: dict[str, bool | None]
    previous: Mode | None = None  # Set if making it has already changed the mode.


@dataclass(frozen=True)
class Arguments:
    args: tuple[Value, ...] = ()
    keywords: dict[str, Value] = field(default_factory=dict)

    def get(self, position: int | None, name: str, default: Value = None) -> Value:
        """The position is None for a parameter that can only be given by name."""
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.keywords.get(name, default)

    def after(self, *first: Value) -> Arguments:
        return Arguments((*first, *self.args), self.keywords)

    def values(self) -> tuple[Value, ...]:
        return (*self.args, *self.keywords.values())


def is_number(value: Value) -> bool:
    return value is NUMBER or isinstance(value, int | float)


def is_vague(value: Value) -> bool:
    """Whether even its type is unknown."""
    return value is UNKNOWN or isinstance(value, External | Method | Stream)


def members_of(value: Value) -> tuple[Value, ...] | None:
    """Every member of a list or tuple, if all are known."""
    if isinstance(value, Items) and not (value.partial or value.escaped):
        return value.members
    return value if isinstance(value, tuple) else None


def certain_members(value: Value) -> tuple[Value, ...]:
    """Those that a list is known to have, though it may have more. Nothing for any other value."""
    if isinstance(value, Items) and not value.escaped:
        return value.members
    return ()


def as_value(answer: bool | None) -> Value:
    """An answer as the program would get it. To the program None is a value, and not "unknown"."""
    return UNKNOWN if answer is None else answer


def as_answer(value: Value) -> bool | None:
    return value if isinstance(value, bool) else None
