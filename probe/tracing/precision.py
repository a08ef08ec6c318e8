"""Notes how coarsely a program rounds, and can run it in float64 to tell rounding from a real difference."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import torch_api
from ..log.history import Operation, map_tensors
from ..observer import BackwardCall, Call, Observer
from ..patches import Patches
from ..recording.recorder import RunBackward
from ..torch_api import HALF_EPSILONS, TF32_EPSILON
from ..torch_facts import QUERIES, is_in_place

WIDE_TYPES = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
DRAWING = ("rand", "randn", "rand_like", "randn_like", "uniform_", "normal_", "kaiming_uniform_", "exponential_")
WIDE_NAMES = {"half": "double", "bfloat16": "double", "float": "double", "chalf": "cdouble", "cfloat": "cdouble"}
WIDE_METHODS = {getattr(torch.Tensor, narrow): getattr(torch.Tensor, wide) for narrow, wide in WIDE_NAMES.items()}


class Precision(Observer):
    is_for_judge = True

    def on_operation(self, call: Call) -> None:
        for result in call.results:
            if result.dtype in HALF_EPSILONS:
                self._note(HALF_EPSILONS[result.dtype])

    def finish(self) -> None:
        if torch_api.may_round_products(self.faults.record["devices"]) and "float64" not in self.interventions:
            self._note(TF32_EPSILON)

    def _note(self, epsilon: float) -> None:
        record = self.faults.record
        record["coarsest"] = max(record["coarsest"], epsilon)


class Widening(Observer):
    """Runs a program in float64 and complex128, whatever precision it asks for. Autocast leaves float64 alone."""

    needs = "float64"

    def install(self, patches: Patches) -> None:
        patches.on_undo(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        patches.replace(torch, "FloatTensor", torch.DoubleTensor)
        # No mode sees the backward of a custom Function.
        for narrow, wide in WIDE_METHODS.items():
            patches.replace(torch.Tensor, narrow.__name__, wide)
        self._adapt_scalers(patches)
        # No mode sees this one.
        from_numpy = torch.from_numpy
        patches.replace(torch, "from_numpy", lambda array: _widened(from_numpy(array)))

    def _adapt_scalers(self, patches: Patches) -> None:
        """Their kernels take no float64, which needs no scaling either."""
        torch_api.disable_grad_scalers(patches)

    def on_call(self, call: Call) -> None:
        # A copy of a tensor that is written to, or only viewed, would not share its memory.
        if is_in_place(call.operation.name) or call.operation.name == "__getitem__":
            args = (*call.args[:1], *map(_argument, call.args[1:]))
        else:
            args = tuple(map(_argument, call.args))
        kwargs = {}
        for key, value in call.kwargs.items():
            kwargs[key] = value if key == "out" else _argument(value)
        call.set_arguments(args, kwargs)
        call.function = WIDE_METHODS.get(call.function, call.function)

    def run_operation(self, call: Call, run: Callable[[Call], Any]) -> Any:
        """A float64 takes more random bits than a float32, so the program would get other data and other weights."""
        name = call.operation.name
        if name == "normal" and len(call.inputs) == len(call.args) == 2 and not torch.is_grad_enabled():
            # This is `Normal.sample`, which has to draw what `rsample` does.
            mean, scale = torch.broadcast_tensors(*call.args)
            return mean + scale * torch.randn(mean.shape, dtype=torch.float32, device=mean.device, **call.kwargs)
        if name not in DRAWING or torch_api.in_transform() or call.kwargs.get("out") is not None:
            return run(call)
        if not is_in_place(name):
            options = {**call.kwargs, "dtype": torch.float32, "requires_grad": False}
            wanted = call.kwargs.get("dtype") or (call.inputs[0].dtype if call.inputs else torch.float64)
            if wanted != torch.float64:
                return run(call)
            return call.function(*call.args, **options).double().requires_grad_(call.kwargs.get("requires_grad", False))

        target = call.inputs[0]
        if target.dtype != torch.float64 or (target.requires_grad and torch.is_grad_enabled() and call.args):
            return run(call)
        narrow = torch.empty_like(target, dtype=torch.float32)
        args, kwargs = map_tensors(lambda _: narrow, (call.args, call.kwargs))
        with torch.no_grad():
            return target.copy_(call.function(*args, **kwargs))


class ThoroughWidening(Widening):
    """For `compare`, which calls whatever float64 removes rounding. So this takes away nothing else."""

    def _adapt_scalers(self, patches: Patches) -> None:
        """A program that clips its gradients while they are scaled has to do so here too."""
        torch_api.scale_in_float64(patches)

    def run_backward(self, backward: BackwardCall, run: RunBackward) -> Any:
        """The tracker's mode is off in a backward, where custom Functions and checkpoints run the program's code."""
        with _WideningMode(self):
            return run(backward.roots, backward.retains_graph)


class _WideningMode(TorchFunctionMode):
    def __init__(self, widening: Widening) -> None:
        super().__init__()
        self.widening = widening

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = torch_api.dispatcher(func, sys._getframe(1))
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") or name in QUERIES:
            return func(*args, **(kwargs or {}))
        call = Call(Operation(name, ()), func, args, kwargs or {})
        self.widening.on_call(call)
        return self.widening.run_operation(call, Call.run)


def _argument(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return WIDE_TYPES.get(value, value)
    return map_tensors(_widened, value)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(WIDE_TYPES[tensor.dtype]) if tensor.dtype in WIDE_TYPES else tensor
