"""Every use of torch's private API. tests/integration/test_torch_api.py checks each assumption."""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false
from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo

from .imports import after_import
from .patches import Patches

Node = Any


def unobserved() -> Any:
    """A context in which no `TorchFunctionMode` sees the probe's own work."""
    return torch._C.DisableTorchFunction()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch._dynamo.disable(function)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    guard = torch._C._DisableFuncTorch()
    # In torch 2.0 the guard is no context manager, and holds until it is freed.
    with guard if hasattr(guard, "__enter__") else contextlib.nullcontext():
        yield


def in_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a compiler's stand-in, without values."""
    tensor = unwrapped(tensor)
    if type(tensor).__name__ in ("FakeTensor", "FunctionalTensor"):
        return True
    return torch._is_functional_tensor(tensor) or tensor.is_meta


def has_values(tensor: torch.Tensor) -> bool:
    """False for a stand-in, and for a tensor whose storage sharding has freed."""
    if is_lazy(tensor) or is_traced(tensor) or tensor.is_nested:
        return False
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or not tensor.numel():
        # These may have no address, though nothing is missing.
        return True
    return bool(address(unwrapped(tensor)))


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a lazy module, and has no shape yet."""
    return isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)


def version(tensor: torch.Tensor) -> int:
    """How often a tensor's storage was written in place. An inference tensor has no counter."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def address(tensor: torch.Tensor) -> int:
    """Where a tensor's storage starts, or 0 for a tensor that has none of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


def kind_of_node(node: Node) -> str:
    """Such as "MulBackward0"."""
    return type(node).__name__.rpartition("::")[2]


def holds_saved_tensors(node: Node) -> bool:
    """Whether running a node again, after a backward has freed it, raises."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return bool(node._raw_saved_tensors)
    return _type_saves(type(node))


@functools.cache
def _type_saves(kind: type) -> bool:
    # The node of a write to a view hides the operation's own node, and so shows no saved tensor.
    if kind.__name__ == "CopySlices":
        return True
    return any(name.startswith("_raw_saved_") for name in dir(kind))


def module_depth() -> int:
    """How many module calls are under way."""
    depth = 0
    frame = sys._getframe()
    while frame is not None:
        if frame.f_code is _CALL_MODULE:
            depth += 1
        frame = frame.f_back
    return depth


_CALL_MODULE = torch.nn.Module._call_impl.__code__


def watch_modules(patches: Patches, callback: Callable[[torch.nn.Module], None], copies_too: bool = False) -> None:
    """Calls back with each module as it is built, except while Dynamo traces."""
    _call_after(patches, torch.nn.Module, "__init__", callback)
    if copies_too:
        # Neither `deepcopy` nor unpickling calls `__init__`.
        _call_after(patches, torch.nn.Module, "__setstate__", callback)


def watch_schedulers(patches: Patches, callback: Callable[[Any], None]) -> None:
    schedulers = torch.optim.lr_scheduler
    # The second has a constructor that does not call its base's.
    for kind in (schedulers.LRScheduler, schedulers.ReduceLROnPlateau):
        _call_after(patches, kind, "__init__", callback)


def _call_after(patches: Patches, kind: type, name: str, callback: Callable[[Any], None]) -> None:
    method = getattr(kind, name)

    @functools.wraps(method)
    def watched(instance: Any, *args: Any, **kwargs: Any) -> None:
        method(instance, *args, **kwargs)
        if not torch._dynamo.is_compiling():
            callback(instance)

    patches.replace(kind, name, watched)


def skips_step(optimizer: Any) -> bool:
    """GradScaler calls a fused optimizer even after an overflow, and leaves it to the kernel to do nothing."""
    found_inf = getattr(optimizer, "found_inf", None)
    return isinstance(found_inf, torch.Tensor) and bool(found_inf.any())


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return vars(module).get("_buffers", {})


def own_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return vars(module).get("_parameters", {})


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}


def module_members(module: torch.nn.Module) -> dict[str, Any]:
    """A module's children, parameters, buffers and plain attributes."""
    return {**module._modules, **module._parameters, **module._buffers, **plain_attributes(module)}


_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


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
                return engine.run_backward(roots, seeds, retain, creates, inputs, *rest, **flags)

            return around(run, roots, retain, inputs, flags["accumulate_grad"])

    patches.replace(torch.autograd.Variable, "_execution_engine", Engine())


def watch_steps(patches: Patches, before: Callable[..., None], after: Callable[..., None]) -> None:
    # `torch.optim` deletes its attribute for this module.
    hooks = importlib.import_module("torch.optim.optimizer")
    patches.enter(hooks.register_optimizer_step_pre_hook(uncompiled(before)))
    patches.enter(hooks.register_optimizer_step_post_hook(uncompiled(after)))


def hook_saved_tensors(patches: Patches, hooks: torch.autograd.graph.saved_tensors_hooks) -> None:
    """Installs default hooks that stand aside for `torch.func.grad` and its kin, which refuse to run under any."""
    disable = torch.autograd.graph.disable_saved_tensors_hooks
    depth = 0

    @contextlib.contextmanager
    def stand_aside(message: str) -> Iterator[None]:
        nonlocal depth
        if depth == 0:
            hooks.__exit__()
        depth += 1
        try:
            with disable(message):
                yield
        finally:
            depth -= 1
            if depth == 0:
                hooks.__enter__()

    patches.replace(torch.autograd.graph, "disable_saved_tensors_hooks", stand_aside)
    patches.enter(hooks)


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


def is_entered(mode: torch.overrides.TorchFunctionMode) -> bool:
    """Whether a mode is on this thread's stack."""
    return any(mode is other for other in torch.overrides._get_current_function_mode_stack())


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def replace_disable(patches: Patches, wrap: Callable[[Any], Any]) -> None:
    """`torch.compiler.disable` gives what `wrap` makes of its argument, unless that is None."""
    disable = torch._dynamo.disable

    def replacement(fn: Any = None, *args: Any, **kwargs: Any) -> Any:
        if fn is None:
            return lambda target: replacement(target, *args, **kwargs)
        return wrap(fn) or disable(fn, *args, **kwargs)

    patches.replace(torch._dynamo, "disable", replacement)


def disable_grad_scalers(patches: Patches) -> None:
    """Their kernels take no float64, which needs no scaling either."""
    kind = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    _call_after(patches, kind, "__init__", lambda scaler: setattr(scaler, "_enabled", False))


def replace_aot(patches: Patches, aot_function: Callable[..., Any], aot_module: Callable[..., Any]) -> None:
    """Takes effect on `functorch.compile`, which is imported later and copies these names."""

    def replace(module: Any) -> None:
        patches.replace(module, "aot_function", aot_function)
        patches.replace(module, "aot_module", aot_module)

    # Importing it takes half a second, and few programs do.
    after_import(patches, "torch._functorch.aot_autograd", replace)


def watch_buffer_broadcast(patches: Patches, callback: Callable[[Any], None]) -> None:
    """Calls back with the wrapper whenever DistributedDataParallel is about to rewrite its module's buffers."""
    kind = torch.nn.parallel.DistributedDataParallel
    broadcast = kind._sync_buffers

    def _sync_buffers(self: Any) -> None:
        callback(self)
        broadcast(self)

    patches.replace(kind, "_sync_buffers", _sync_buffers)


def watch_jvp(patches: Patches, around: Callable[[], Any]) -> None:
    """Enters a context around each `jvp`, under whichever name the program imported it."""
    module = importlib.import_module("torch._functorch.eager_transforms")
    jvp = module._jvp_with_argnums

    def watched(*args: Any, **kwargs: Any) -> Any:
        with around():
            return jvp(*args, **kwargs)

    patches.replace(module, "_jvp_with_argnums", watched)


def has_compiled() -> bool:
    return bool(torch._dynamo.utils.counters["frames"] or torch._dynamo.utils.counters["stats"])


def dynamo_graphs() -> int:
    return torch._dynamo.utils.counters["stats"].get("unique_graphs", 0)


def suppresses_errors() -> bool:
    return bool(torch._dynamo.config.suppress_errors)


def may_use_tf32() -> bool:
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        # The program has used `fp32_precision`, after which the older flags refuse to be read.
        return True


def keep_random_streams(patches: Patches) -> None:
    """Makes compiled code draw the numbers that eager code draws."""
    patches.replace(importlib.import_module("torch._inductor.config"), "fallback_random", True)
    if hasattr(torch._dynamo.config, "use_numpy_random_stream"):
        patches.replace(torch._dynamo.config, "use_numpy_random_stream", True)


def load_cuda_checkpoints_in_place(patches: Patches) -> None:
    """Leaves on the CPU the storages that a checkpoint places on a GPU."""

    def restore(storage: Any, location: str) -> Any:
        return storage if location.startswith("cuda") else None

    serialization = torch.serialization
    # Nothing can be unregistered, so the entry goes into a copy. The lowest priority number is asked first.
    patches.replace(serialization, "_package_registry", list(serialization._package_registry))
    serialization.register_package(0, lambda _: None, restore)


def compiled_module(module: torch.nn.Module, wrap: Callable[[Any], Callable[..., Any]]) -> torch.nn.Module:
    """torch's own wrapper of a compiled module, whose `forward` is what `wrap` makes of the module's call."""

    class OptimizedModule(torch._dynamo.eval_frame.OptimizedModule):
        # The inherited one warns of the probe's global hooks.
        __call__ = torch.nn.Module.__call__

        def _initialize(self) -> None:
            self.forward = wrap(self._orig_mod.__call__)

    # A copy of the wrapper copies its context too, unless that is a plain function.
    context: Any = lambda call: wrap(call)  # noqa: E731
    return OptimizedModule(module, context)


def is_observed() -> bool:
    """False inside `unobserved`."""
    return torch._C._is_torch_function_enabled()


def mode_count() -> int:
    return torch._C._len_torch_function_stack()


def top_mode() -> Any:
    return torch.overrides._get_current_function_mode()


class OpenHooks:
    """Counts the contexts of saved-tensor hooks that are open, for torch shows only the innermost."""

    def __init__(self) -> None:
        self.count = 0

    def install(self, patches: Patches) -> None:
        kind = torch.autograd.graph.saved_tensors_hooks
        enter, leave = kind.__enter__, kind.__exit__

        def entering(hooks: Any) -> None:
            enter(hooks)
            self.count += 1

        def leaving(hooks: Any, *exception: Any) -> None:
            self.count -= 1
            leave(hooks, *exception)

        patches.replace(kind, "__enter__", entering)
        patches.replace(kind, "__exit__", leaving)


def numbers_nodes() -> bool:
    """Whether this torch shows the order in which graph nodes were made. 2.0 does not."""
    return hasattr(torch.autograd, "_get_sequence_nr")


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()
