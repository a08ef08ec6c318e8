"""The graph's nodes, the engine that runs them, and saved-tensor hooks, of which torch runs only the innermost."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..interruptions import is_interruption
from ..patches import Patches
from .compiler import Exempt, uncompiled

Node = Any
RAW = "_raw_saved_"
SHOWS_SAVED_DATA = hasattr(torch._C._autograd.SavedTensor, "data")


def kind_of_node(node: Node) -> str:
    """Such as "MulBackward0"."""
    return type(node).__name__.rpartition("::")[2]


def holds_saved_tensors(node: Node) -> bool:
    """Whether running a node again, after a backward has freed it, raises."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        try:
            return bool(node._raw_saved_tensors)
        except RuntimeError as error:  # They are freed already.
            if is_interruption(error):
                raise
            return True
    return hides_saved_tensors(node) or bool(_saved_names(type(node)))


def hides_saved_tensors(node: Node) -> bool:
    """The node of a write to a view hides the operation's own node."""
    return type(node).__name__ == "CopySlices"


def saved_unchecked(node: Node) -> list[torch.Tensor]:
    """What a node still has saved, with no version check and no hook. An older torch shows nothing."""
    saved = []
    for name in _saved_names(type(node)):
        # A custom Function's node raises once it is freed.
        with contextlib.suppress(RuntimeError):
            saved += [getattr(each, "data", None) for each in _as_list(getattr(node, RAW + name))]
    return [each for each in saved if isinstance(each, torch.Tensor)]


def saved_by(node: Node) -> dict[str, torch.Tensor]:
    """What a node has saved, by name, but for what hooks keep. An older torch shows only what it can unpack."""
    found = {}
    for name in _saved_names(type(node)):
        try:
            saved = _peek(node, name)
        except RuntimeError as error:  # It is freed, or overwritten.
            if is_interruption(error):
                raise
            continue
        for index, tensor in enumerate(saved):
            if isinstance(tensor, torch.Tensor):
                found[f"{name} {index}"] = tensor
    return found


def dtypes_in(node: Node) -> set[torch.dtype]:
    """Of its operation's results, and of what it has saved. Only those show what compiled code computes in."""
    results = {each.dtype for each in getattr(node, "_input_metadata", ())}
    return results | {tensor.dtype for tensor in saved_unchecked(node)}


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix(RAW) for name in dir(kind) if name.startswith(RAW)]


def _peek(node: Node, name: str) -> list[Any]:
    if not SHOWS_SAVED_DATA:
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        return _as_list(getattr(node, "saved_tensors" if is_custom else f"_saved_{name}"))
    return [None if each is None or each.unpack_hook else each.data for each in _as_list(getattr(node, RAW + name))]


def _as_list(saved: Any) -> list[Any]:
    return list(saved) if isinstance(saved, tuple) else [saved]


def has_hooked_tensors(node: Node) -> bool:
    """Whether running it calls the program's saved-tensor hooks, or may. A checkpoint's allow only one call."""
    saved = (each for name in _saved_names(type(node)) for each in _as_list(getattr(node, RAW + name)))
    return any(getattr(each, "unpack_hook", True) for each in saved)


def running_node() -> Node | None:
    """The one whose hooks are being called."""
    return torch._C._current_autograd_node() if hasattr(torch._C, "_current_autograd_node") else None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@functools.cache
def numbers_nodes() -> bool:
    """Whether this torch shows the order in which graph nodes were made. 2.0 does not."""
    return hasattr(torch.autograd, "_get_sequence_nr")


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def intercept_backward(patches: Patches, around: Callable[..., Any], create_graphs: bool = False) -> Exempt:
    """Sends `backward` and `autograd.grad` through `around(run, roots, retain, inputs, accumulates)`."""
    engine = torch.autograd.Variable._execution_engine

    class Engine:
        def __getattr__(self, name: str) -> Any:
            return getattr(engine, name)

        def run_backward(
            self, roots: Any, seeds: Any, retain: bool, create: bool, inputs: Any, *rest: Any, **flags: Any
        ) -> Any:
            caller = sys._getframe(1)

            def run(roots: Any, retain: bool) -> Any:
                arguments = (roots, seeds, retain, create or create_graphs, inputs, *rest)
                return patches.call(engine.run_backward, arguments, flags, caller)

            return around(run, roots, retain, inputs, flags["accumulate_grad"])

    patches.replace(torch.autograd.Variable, "_execution_engine", Engine())
    return lambda: setattr(Engine, "run_backward", uncompiled(Engine.run_backward))


def wrap_function_backward(patches: Patches, around: Callable[..., Any]) -> None:
    """Sends the backward of each custom Function through `around(backward, ctx, *gradients)`."""
    patches.wrap(torch.autograd.function.BackwardCFunction, "apply", around)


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
