"""The one owner of everything that the probe changes in torch and the standard library."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute of a module, a class or any other object, until `undo`."""
        # `getattr` on a class would unwrap a classmethod, and would take an inherited method for the class's own.
        is_class = isinstance(owner, type)
        original = vars(owner).get(name, _ABSENT) if is_class else getattr(owner, name, _ABSENT)
        setattr(owner, name, value)
        if original is _ABSENT:
            self.on_undo(delattr, owner, name)
        else:
            self.on_undo(setattr, owner, name, original)

    def enter(self, context: contextlib.AbstractContextManager[Any]) -> None:
        """Enters a mode, or keeps the handle of a hook, until `undo`."""
        self._undoing.enter_context(context)

    def on_undo(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._undoing.callback(function, *arguments)

    def undo(self) -> None:
        """Takes everything back, the last change first."""
        self._undoing.close()
