"""Modules, optimizers, schedulers and scalers."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch

from ..patches import Patches
from .compiler import Exempt, is_compiling, never_compile_alone, uncompiled

_CALL_MODULE = torch.nn.Module._call_impl.__code__
GRAD_SCALER: Any = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
LOADER_ITERATOR: Any = torch.utils.data.dataloader._BaseDataLoaderIter
# Each clipping by the norm calls this, since torch 2.6. Unlike `clip_grad_norm_`, it never warns of its caller's line.
TOTAL_NORM = "_get_total_norm"
_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def module_depth() -> int:
    """How many module calls are under way."""
    return _depth_of(_CALL_MODULE)


def step_depth() -> int:
    """How many optimizer steps are under way. It reads the stack, since a step that raises calls no closing hook."""
    return _depth_of(_STEP)


def _depth_of(code: CodeType) -> int:
    depth = 0
    frame = sys._getframe()
    while frame is not None:
        if frame.f_code is code:
            depth += 1
        frame = frame.f_back
    return depth


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return vars(module).get("_buffers", {})


def own_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return vars(module).get("_parameters", {})


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}


def module_members(module: torch.nn.Module) -> dict[str, Any]:
    """A module's children, parameters, buffers and plain attributes."""
    registered = (own_children(module), own_parameters(module), own_buffers(module))
    return {name: member for each in (*registered, plain_attributes(module)) for name, member in each.items()}


def is_training(module: torch.nn.Module) -> bool:
    """A scripted module keeps its mode in C++, and counts as training."""
    return bool(vars(module).get("training", True))


def own_children(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    return vars(module).get("_modules", {})


def modules_in(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """As `named_modules`, which a program may override, and which fails on a module that is still being built."""
    seen = set()
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield path, module
        for name, child in reversed(list(own_children(module).items())):
            if child is not None:
                pending.append((f"{path}.{name}".lstrip("."), child))


def named_weights_in(root: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Likewise, as `named_parameters`."""
    found = {}
    for path, module in modules_in(root):
        for name, weight in own_parameters(module).items():
            if weight is not None:
                found.setdefault(id(weight), (f"{path}.{name}".lstrip("."), weight))
    return list(found.values())


def weights_in(root: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for _, weight in named_weights_in(root)]


def watch_modules(patches: Patches, callback: Callable[[torch.nn.Module], object], copies_too: bool = False) -> None:
    """Calls back with each module as it is built, except while Dynamo traces."""
    call_after(patches, torch.nn.Module, "__init__", callback)
    if copies_too:
        # Neither `deepcopy` nor unpickling calls `__init__`.
        call_after(patches, torch.nn.Module, "__setstate__", callback)


def wrap_module_calls(patches: Patches, around: Callable[..., Any]) -> None:
    """Unlike a pair of global hooks, this also sees a call that raises, as a checkpoint's second one does."""
    patches.wrap(torch.nn.Module, "_call_impl", around)
    if torch.nn.Module.__call__.__code__ is _CALL_MODULE:  # torch 2.0
        patches.wrap(torch.nn.Module, "__call__", around)


def watch_schedulers(patches: Patches, callback: Callable[[Any], None]) -> None:
    schedulers = torch.optim.lr_scheduler
    # The second has a constructor that does not call its base's.
    for kind in (schedulers.LRScheduler, schedulers.ReduceLROnPlateau):
        call_after(patches, kind, "__init__", callback)


def watch_steps(
    patches: Patches, before: Callable[..., Any], after: Callable[..., None], keeps_graphs: bool = False
) -> Exempt:
    """With `keeps_graphs`, a step that Dynamo would put into a graph with the code around it goes unseen."""
    # `torch.optim` deletes its attribute for this module.
    hooks = importlib.import_module("torch.optim.optimizer")
    handles = [hooks.register_optimizer_step_pre_hook(before), hooks.register_optimizer_step_post_hook(after)]
    for handle in handles:
        patches.enter(handle)

    def exempt() -> None:
        # In place, since a step may be going through the hooks.
        for handle in handles:
            registry = handle.hooks_dict_ref()
            hook = uncompiled(registry[handle.id])
            registry[handle.id] = _only_at_graph_breaks(hook) if keeps_graphs else hook

    return exempt


def _only_at_graph_breaks(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Calling the hook breaks the graph. So do the steps of most of torch's optimizers, and few of any others."""
    kinds = (kind for kind in vars(torch.optim).values() if isinstance(kind, type))
    breaking = tuple(kind for kind in kinds if _breaks_graph(getattr(kind, "step", None)))

    def hook_of_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if is_compiling() and type(optimizer) not in breaking:
            return None
        return hook(optimizer, args, kwargs)

    never_compile_alone(hook_of_step)
    return hook_of_step


def _breaks_graph(step: Any) -> bool:
    return step is not None and (
        "graph_break" in step.__code__.co_names or _breaks_graph(vars(step).get("__wrapped__"))
    )


class _Prologue:
    """A closure that is called once, before the update. It is then no part of the step."""

    def __init__(self, closure: Callable[..., Any], then: Callable[[], None]) -> None:
        self.closure = closure
        self.then = then

    def __call__(self, *args: Any) -> Any:
        loss = self.closure(*args)
        self.then()
        return loss


def has_closure(args: Any, kwargs: Any) -> bool:
    """Whether a step may run the program's code amid its update. The first of a step hook's `args` is the optimizer."""
    return any(callable(each) and type(each) is not _Prologue for each in (*args[1:], *kwargs.values()))


def after_closure(args: Any, kwargs: Any, before_step: Callable[..., None]) -> tuple[Any, Any] | None:
    """Arguments with which the step calls that hook after its closure, as if they were two calls of a plain loop.

    None unless it is known to call a closure just once, as all of torch's own optimizers do but LBFGS.
    """
    optimizer, *others = (*args, *kwargs.values())
    kind = type(optimizer)
    is_known = kind.__module__.startswith("torch.optim.") and kind is not torch.optim.LBFGS
    if not is_known or len(others) != 1 or set(kwargs) - {"closure"} or not has_closure(args, kwargs):
        return None
    then = functools.partial(uncompiled(before_step), optimizer, (optimizer,), {})
    closure = _Prologue(others[0], then)
    return ((optimizer,), {"closure": closure}) if kwargs else ((optimizer, closure), {})


def dataset_of(iterator: Any) -> Any:
    """Given a DataLoader's iterator."""
    return vars(iterator).get("_dataset")


def norms(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """On a GPU, in one kernel for many tensors."""
    return torch._foreach_norm(tensors)


def joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """As `torch.cat` of the flattened tensors, in one call."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def overflow_flag(optimizer: Any) -> torch.Tensor | None:
    """GradScaler calls a fused optimizer even after an overflow, and leaves it to the kernel to do nothing.

    During such a call, this is the number that tells the kernel. It is on the device, and zero if all is well.
    """
    found_inf = vars(optimizer).get("found_inf")
    return found_inf if isinstance(found_inf, torch.Tensor) else None


def unscaled(gradient: torch.Tensor | None, optimizer: Any) -> torch.Tensor | None:
    """GradScaler leaves it to a fused optimizer's kernel to unscale the gradients, too."""
    scale = vars(optimizer).get("grad_scale")
    return gradient if gradient is None or scale is None else gradient / scale.to(gradient.device)


def skips_step(optimizer: Any) -> bool:
    flag = overflow_flag(optimizer)
    return flag is not None and bool(flag.any())


def disable_grad_scalers(patches: Patches) -> None:
    call_after(patches, GRAD_SCALER, "__init__", lambda scaler: setattr(scaler, "_enabled", False))


def scale_in_float64(patches: Patches) -> None:
    """GradScaler's kernels take their factors and flags only in float32. These take any."""
    update_scale = torch._amp_update_scale_

    def unscale(gradients: list[torch.Tensor], found_inf: torch.Tensor, inverse: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            for gradient in gradients:
                found_inf.masked_fill_(~gradient.isfinite().all(), 1.0)
                gradient.mul_(inverse)

    def update(scale: torch.Tensor, tracker: torch.Tensor, found_inf: torch.Tensor, *settings: Any) -> None:
        with torch._C.DisableTorchFunction():
            narrow = scale.to(torch.float32)
            update_scale(narrow, tracker, found_inf.to(torch.float32), *settings)
            scale.copy_(narrow)

    def leave_no_unscaling_to_kernel(_: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        optimizer._step_supports_amp_scaling = False

    patches.replace(torch, "_amp_foreach_non_finite_check_and_unscale_", unscale)
    patches.replace(torch, "_amp_update_scale_", update)
    call_before(patches, GRAD_SCALER, "step", leave_no_unscaling_to_kernel)


def is_still_scaled(scaler: Any, optimizer: Any) -> bool:
    """Whether the optimizer's gradients await `unscale_`."""
    state = scaler._per_optimizer_states.get(id(optimizer)) if scaler.is_enabled() else None
    return scaler.is_enabled() and (state is None or state["stage"].name == "READY")


def scale_without_gradients(patches: Patches) -> None:
    """GradScaler refuses to step an optimizer that has no gradient at all."""
    unscale = GRAD_SCALER._unscale_grads_

    def unscale_any(scaler: Any, optimizer: Any, inverse: Any, found_inf: Any, allows_half: bool) -> Any:
        return unscale(scaler, optimizer, inverse, found_inf, allows_half) or {found_inf.device: found_inf}

    patches.replace(GRAD_SCALER, "_unscale_grads_", unscale_any)


def watch_buffer_broadcast(patches: Patches, callback: Callable[[Any], None]) -> None:
    """Calls back with the wrapper whenever DistributedDataParallel is about to rewrite its module's buffers."""
    call_before(patches, torch.nn.parallel.DistributedDataParallel, "_sync_buffers", callback)


def watch_registration(patches: Patches, callback: Callable[[torch.nn.Module, str, Any], None]) -> None:
    """Calls back before a module gets a child or a weight. torch's hooks for that cannot be removed while they run."""

    def before_assignment(parent: torch.nn.Module, name: str, value: Any) -> None:
        if issubclass(type(value), torch.nn.Module):
            callback(parent, name, value)

    # The names of the parameters are torch's, for a caller may use them.
    call_before(patches, torch.nn.Module, "__setattr__", before_assignment)
    call_before(patches, torch.nn.Module, "add_module", lambda self, name, module: callback(self, name, module))
    call_before(patches, torch.nn.Module, "register_parameter", lambda self, name, param: callback(self, name, param))


def watch_parameter_attributes(patches: Patches, callback: Callable[[torch.Tensor, str, Any], None]) -> None:
    """Calls back before any attribute of a parameter is set. No mode sees one that torch does not know."""

    def set_attribute(weight: torch.Tensor, name: str, value: Any) -> None:
        callback(weight, name, value)
        torch.Tensor.__setattr__(weight, name, value)

    patches.replace(torch.nn.Parameter, "__setattr__", set_attribute)


def call_before(patches: Patches, kind: type, name: str, callback: Callable[..., None]) -> None:
    """Calls back with all the arguments."""

    def watched(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            callback(*args, **kwargs)
        return method(*args, **kwargs)

    patches.wrap(kind, name, watched)


def call_after(patches: Patches, kind: type, name: str, callback: Callable[[Any], object]) -> None:
    """Calls back with the instance."""

    def watched(method: Any, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(instance, *args, **kwargs)
        if not is_compiling():
            callback(instance)
        return result

    patches.wrap(kind, name, watched)
