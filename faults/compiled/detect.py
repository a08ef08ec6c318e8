"""The eager reference: nothing is compiled, and what compiled code could not have done is noted."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ...probe import places, torch_api
from ...probe.log.history import between, sites, tick
from ...probe.observer import BackwardCall, Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.places import Frames
from ...probe.protocol import Fault, RecordedSite
from ...probe.recording.recorder import RunBackward
from ...probe.tracing.fault_log import extend
from ...probe.vocabulary import Fact, Role
from .passes import Entry, Passes, Region, definition_of, form_of
from .rule import COMPILED_JVP, COMPILED_STEP


class Jvp(NamedTuple):
    fault: Fault
    depth: int  # in module calls
    start: int  # by the history's clock


class Eager(Observer):
    is_for_judge = True

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.active: list[Entry] = []  # outermost first
        self.jvps: list[Jvp] = []  # those under way
        self.entry_depth = 0  # in module calls, of the innermost region's own code
        self.disabled = 0  # how many calls of functions that are exempt from compilation are under way
        self.compiled_weights: set[int] = set()
        self.eager_paths: dict[int, tuple[Frames, set[int]]] = {}  # by id, each with its weights
        self.passes = Passes(self.faults)
        self.watches_modules = False
        self.training: set[Frames] = set()  # the calls of backward and step, which have to leave compiled code

    def install(self, patches: Patches) -> None:
        patches.replace(torch, "compile", self._compile)
        torch_api.replace_aot(
            patches,
            lambda fn, *_, **__: self._wrap(fn, "aot_function"),
            lambda mod, *_, **__: self._wrap(mod, "aot_module"),
        )
        torch_api.replace_disable(patches, self._disable)
        torch_api.watch_jvp(patches, self._jvp)
        self.patches = patches

    def on_operation(self, call: Call) -> None:
        if self.jvps:
            self._note_captured(call)
        if not self.faults.record["compiled"]:
            return
        has_graph = call.is_tracked and any(result.requires_grad for result in call.results)
        is_in_transform = any(torch_api.unwrapped(result) is not result for result in call.results)
        if has_graph or is_in_transform:
            self._note_differentiable(call)

    def before_backward(self, backward: BackwardCall) -> None:
        self._note_training_call("backward")
        if self.faults.record["compiled"]:
            self.passes.before_backward(backward)

    def run_backward(self, backward: BackwardCall, run: RunBackward) -> Any:
        result = run(backward.roots, backward.retains_graph)
        if self.faults.record["compiled"]:
            with torch_api.unobserved():
                self.passes.note_gradients(backward, result)
        return result

    def after_step(self, parameters: list[torch.Tensor]) -> None:
        self._note_training_call("step")

    def _compile(self, model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(self._compile, **options)
        if options.get("disable"):
            return model
        backend = options.get("backend") or "inductor"
        if not isinstance(backend, str):
            backend = "a backend of its own"
        compiler = "fullgraph" if options.get("fullgraph") else "compile"
        return self._wrap(model, compiler, backend)

    def _disable(self, target: Any) -> Any:
        """None for what is not the program's own: torch exempts much of itself."""
        is_module = isinstance(target, torch.nn.Module)
        code = getattr(target, "__code__", None)
        if not is_module and not (code and places.is_users(code.co_filename)):
            return None

        return _disguised(self._exempt, target)

    def _exempt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            self.disabled += 1
            try:
                return function(*args, **kwargs)
            finally:
                self.disabled -= 1

        return run

    def _note_differentiable(self, call: Call) -> None:
        frames = call.operation.frames
        inputs = map(torch_api.unwrapped, call.inputs)
        weights = [id(tensor) for tensor in inputs if isinstance(tensor, torch.nn.Parameter)]
        if not self.active or self.disabled:
            _, used = self.eager_paths.setdefault(id(frames), (frames, set()))
            used.update(weights)
            return
        region, _ = self.active[0]
        settings = region.backend
        if region.compiler == "fullgraph":
            settings += ", fullgraph"
        self.faults.record["compilation"]["lines"][places.key(frames[:1])] = settings
        self.compiled_weights.update(weights)
        self.passes.note_results(self.active[0], call.results)

    def finish(self) -> None:
        self.passes.finish()
        eager_lines = set()
        for path, (frames, weights) in self.eager_paths.items():
            # A call that is differentiated twice has to leave, while other calls keep its module compiled.
            has_to_leave = path in self.passes.twice_paths and weights and weights <= self.compiled_weights
            if not has_to_leave:
                eager_lines.add(places.key(frames[:1]))

        compilation = self.faults.record["compilation"]
        training_lines = set(map(places.key, self.training))
        compilation["eager_lines"] = sorted(eager_lines - training_lines)
        compilation["weights"] = len(self.compiled_weights)

    def _wrap(self, target: Any, compiler: str, backend: str = "aot_autograd") -> Any:
        if not self.watches_modules:
            # A global hook slows down every module call, so it waits until something is compiled.
            self.patches.enter(torch.nn.modules.module.register_module_forward_pre_hook(self._enter_module))
            self.watches_modules = True
        self.faults.record["compiled"] = True
        region = Region(compiler, places.here(), definition_of(target), backend, form_of(target))
        return _disguised(functools.partial(self._entering, region), target)

    def _entering(self, region: Region, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            self.active.append(Entry(region, places.here()))
            self.history.compiled_calls += 1
            outer = self.entry_depth
            self.entry_depth = torch_api.module_depth()
            if region.form == "module":
                self.entry_depth += 1  # for the call of the target itself
            try:
                return function(*args, **kwargs)
            finally:
                self.active.pop()
                self.history.compiled_calls -= 1
                self.entry_depth = outer

        return run

    def _note_training_call(self, name: Role) -> None:
        frames = places.here()
        self.training.add(frames[:1])
        for region, called in self.active:
            # Only a plain `torch.compile` may break its graph at such a call.
            if region.compiler == "compile":
                continue
            stacks: dict[Role, Frames] = {"compiled": region.made, name: frames}
            facts: dict[Fact, Any] = {"compiler": region.compiler}
            fault = self.faults.add(COMPILED_STEP, region.made[:1], stacks, facts=facts)
            fault["facts"]["definition"] = region.definition
            calls = [RecordedSite(place=place, layout="other") for place in places.resolve(called[:1])]
            extend(fault, "modules", region.modules)
            extend(fault, "calls", calls)

    @contextlib.contextmanager
    def _jvp(self) -> Iterator[None]:
        if not self.active:
            yield
            return
        frames = places.here()
        region, _ = self.active[0]
        fault = self.faults.add(COMPILED_JVP, frames[:1], {"compiled": region.made, "jvp": frames})
        self.jvps.append(Jvp(fault, torch_api.module_depth(), tick()))
        try:
            yield
        finally:
            self.jvps.pop()

    def _note_captured(self, call: Call) -> None:
        """Notes the expressions by which a `jvp`'s function reads weights. Its own arguments come wrapped."""
        fault, depth, start = self.jvps[-1]
        if depth != torch_api.module_depth():
            return
        for tensor in call.inputs:
            if tensor.requires_grad and torch_api.unwrapped(tensor) is tensor:
                reads = between(self.history.storage(tensor).reads, start, call.operation.clock)
                extend(fault, "reads", sites(reads))

    def _enter_module(self, module: torch.nn.Module, args: Any) -> None:
        """Notes the modules that a region or a `jvp` calls itself, and not through another module."""
        if not self.active:
            return
        depth = torch_api.module_depth() - 1  # without this module's own call
        in_jvp = bool(self.jvps) and self.jvps[-1].depth == depth
        in_region = self.entry_depth == depth
        if not (in_jvp or in_region):
            return
        place = places.innermost(places.here())
        if place is None:
            return
        layout = _state_of(module)
        if layout is None:
            return

        site = RecordedSite(place=place, layout=layout)
        if in_jvp:
            extend(self.jvps[-1].fault, "modules", [site])
        region, _ = self.active[-1]
        if in_region and site not in region.modules:
            region.modules.append(site)


def _state_of(module: torch.nn.Module) -> str | None:
    if list(module.buffers()):
        return "buffers"
    if list(module.parameters()):
        return "parameters"
    return None


def _disguised(wrap: Callable[[Callable[..., Any]], Callable[..., Any]], target: Any) -> Any:
    """What `wrap` makes of the target, with the attributes that the program expects of it."""
    if isinstance(target, torch.nn.Module):
        return torch_api.compiled_module(target, wrap)
    return functools.wraps(target)(wrap(target))


OBSERVERS = (Eager,)
