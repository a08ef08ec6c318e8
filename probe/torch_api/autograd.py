"""The graph's nodes, and the engine that runs them."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ..interruptions import is_interruption
from ..patches import Patches
from .compiler import uncompiled

Node = Any
RAW = "_raw_saved_"
SHOWS_SAVED_DATA = hasattr(torch._C._autograd.SavedTensor, "data")


def kind_of_node(node: Node) -> str:
    """Such as "MulBackward0"."""
    return type(node).__name__.rpartition("::")[2]


def holds_saved_tensors(node: Node) -> bool:
    """Whether running a node again, after a backward has freed it, raises."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return bool(node._raw_saved_tensors)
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


def numbers_nodes() -> bool:
    """Whether this torch shows the order in which graph nodes were made. 2.0 does not."""
    return hasattr(torch.autograd, "_get_sequence_nr")


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def intercept_backward(patches: Patches, around: Callable[..., Any], create_graphs: bool = False) -> None:
    """Sends `backward` and `autograd.grad` through `around(run, roots, retain, inputs, accumulates)`."""
    engine = torch.autograd.Variable._execution_engine

    class Engine:
        def __getattr__(self, name: str) -> Any:
            return getattr(engine, name)

        @uncompiled
        def run_backward(
            self, roots: Any, seeds: Any, retain: bool, create: bool, inputs: Any, *rest: Any, **flags: Any
        ) -> Any:
            def run(roots: Any, retain: bool) -> Any:
                creates = create or create_graphs
                return patches.call(engine.run_backward, roots, seeds, retain, creates, inputs, *rest, **flags)

            return around(run, roots, retain, inputs, flags["accumulate_grad"])

    patches.replace(torch.autograd.Variable, "_execution_engine", Engine())
