"""Saved-tensor hooks, of which torch runs only the innermost."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..patches import Patches


class DefaultHooks(threading.local):
    """As a context, hooks that stand aside for `torch.func.grad` and its kin, which refuse to run under any."""

    def __init__(self, hooks: torch.autograd.graph.saved_tensors_hooks) -> None:
        self.hooks = hooks
        self.is_on = False  # on this thread

    def install(self, patches: Patches) -> None:
        disable = torch.autograd.graph.disable_saved_tensors_hooks

        @contextlib.contextmanager
        def stand_aside(message: str) -> Iterator[None]:
            with contextlib.ExitStack() as restoring:
                if self.is_on:
                    self.__exit__()
                    restoring.callback(self.__enter__)
                with disable(message):
                    yield

        patches.replace(torch.autograd.graph, "disable_saved_tensors_hooks", stand_aside)

    def __enter__(self) -> None:
        self.hooks.__enter__()
        self.is_on = True

    def __exit__(self, *_: Any) -> None:
        self.is_on = False
        self.hooks.__exit__()


def wrap_own_hooks(patches: Patches, wrap: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """Passes the saved-tensor hooks that the program installs from now on through `wrap(pack, unpack)`."""
    kind = torch.autograd.graph.saved_tensors_hooks
    initialise = kind.__init__

    def wrapping(hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
        # Checkpointing saves nothing, and recomputes under hooks of its own.
        if "checkpoint" not in type(hooks).__module__:
            pack_hook, unpack_hook = wrap(pack_hook, unpack_hook)
        initialise(hooks, pack_hook, unpack_hook)

    patches.replace(kind, "__init__", wrapping)


def wrap_checkpoint_hooks(patches: Patches, wrap: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """The same for the hooks of checkpointing: those of its forward, and those under which it recomputes."""
    kind = torch.autograd.graph.saved_tensors_hooks
    initialise = kind.__init__

    def wrapping(hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
        if type(hooks).__module__ == "torch.utils.checkpoint":
            pack_hook, unpack_hook = wrap(pack_hook, unpack_hook)
        initialise(hooks, pack_hook, unpack_hook)

    patches.replace(kind, "__init__", wrapping)


class OpenHooks(threading.local):
    """Counts the contexts of saved-tensor hooks that are open on this thread, for torch shows only the innermost."""

    def __init__(self) -> None:
        self.count = 0

    def install(self, patches: Patches) -> None:
        kind = torch.autograd.graph.saved_tensors_hooks

        def entering(enter: Any, hooks: Any) -> None:
            enter(hooks)
            self.count += 1

        def leaving(leave: Any, hooks: Any, *exception: Any) -> None:
            leave(hooks, *exception)
            self.count -= 1

        patches.wrap(kind, "__enter__", entering)
        patches.wrap(kind, "__exit__", leaving)
