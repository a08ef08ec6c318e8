"""The enable-grad reference: a derivative that is taken with grad mode off gets the graph that it needs.

The program's tensors stay without a graph, so that nothing else trains through them. Each has a *shadow*, which shares
its memory and has the graph. A shadow ends with its `no_grad` block, so an inner block still makes a constant.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...probe import torch_api
from ...probe.log.history import History, map_tensors, tensors_in
from ...probe.observer import Call
from ...probe.torch_facts import is_in_place
from .grad_mode import GradMode

# These are about the tensor itself, and not about its values.
OWN_AFFAIRS = frozenset(
    ("__repr__", "__format__", "__deepcopy__", "__reduce_ex__", "numpy", "__array__", "register_hook", "retain_grad")
)
# These change it in a way that its shadow would not share.
PARTING = frozenset(
    ("requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_")
    + ("resize_", "resize_as_", "set_", "as_strided_")
)


class Shadows:
    def __init__(self, mode: GradMode, history: History) -> None:
        self.mode = mode
        self.history = history

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The shadow, or the tensor itself if it has none."""
        return self.mode.scopes[-1].get(tensor, tensor)

    def operate(self, call: Call, run: Callable[[Call], Any]) -> Any:
        """Runs an operation for which grad mode is off."""
        name = call.operation.name
        if name in OWN_AFFAIRS or torch.is_inference_mode_enabled() or torch_api.in_transform():
            return run(call)
        if not any(self.of(tensor).requires_grad for tensor in call.inputs):
            return run(call)
        target = call.inputs[0]
        if name in PARTING:
            self.mode.scopes[-1].pop(target, None)
            return run(call)

        if _writes(call):
            # An update of a weight is what `no_grad` is for.
            if target.requires_grad or call.args[0] is not target:
                return run(call)
            self.mode.scopes[-1].setdefault(target, target.detach())
        try:
            return self.run(call)
        except RuntimeError:
            # Autograd refuses an operation before it runs, as it does one with `out=`.
            return run(call)

    def run(self, call: Call) -> Any:
        """Runs a call on the shadows, and gives its results without a graph."""
        originals = {id(self.of(tensor)): tensor for tensor in call.inputs}
        args, kwargs = map_tensors(self.of, (call.args, call.kwargs))
        with torch.enable_grad():
            result = call.function(*args, **kwargs)
        for tensor in tensors_in(args[:1] if result is None else result):
            self.history.mark(tensor.grad_fn, call.operation)

        def without_graph(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)]
            if tensor.grad_fn is None:
                return tensor
            value = tensor.detach()
            self.mode.scopes[-1][value] = tensor
            return value

        if isinstance(result, tuple):
            # It may be a named tuple of torch's, as that of `max` is.
            return type(result)([map_tensors(without_graph, member) for member in result])
        return map_tensors(without_graph, result)


def _writes(call: Call) -> bool:
    return bool(call.args) and (is_in_place(call.operation.name) or bool(call.kwargs.get("inplace")))
