"""The eager reference: nothing is compiled, and what compiled code could not have done is noted."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...probe import places, torch_api
from ...probe.observer import BackwardCall, Call, Observer, Trace
from ...probe.patches import Patches
from ...probe.places import Frames
from ...probe.protocol import Fact, Fault, Place, RecordedSite, Role
from ...probe.recording.graph import Graph
from ...probe.tracing.fault_log import extend
from ...probe.tracing.history import Operation, mark_behind, mark_of
from ..stale_graph.rule import COMPILED_SPENT
from ..stale_graph.watch import Backwards
from .rule import COMPILED_JVP, COMPILED_STEP


@dataclass(eq=False)
class Region:
    """A function or module that the program asked to have compiled."""

    compiler: str  # "compile", "fullgraph", "aot_function" or "aot_module"
    made: Frames
    definition: Place | None
    backend: str
    modules: list[RecordedSite] = field(default_factory=list)  # the calls in it of modules that have weights


class Eager(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.backwards = trace.observer(Backwards)
        self.active: list[tuple[Region, Frames]] = []  # outermost first, each with where it was called
        self.jvps: list[tuple[Fault, int]] = []  # those under way, each with its depth in module calls
        self.entry_depth = 0  # in module calls, of the innermost region's own code
        self.disabled = 0  # how many calls of functions that are exempt from compilation are under way
        self.compiled_weights: set[int] = set()
        self.eager_paths: set[Frames] = set()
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
        patches.enter(torch.nn.modules.module.register_module_forward_pre_hook(self._enter_module))

    def before_operation(self, call: Call) -> None:
        """Compiled code is one node, so its backward runs into every input's graph, needed by the loss or not."""
        previous = self.backwards.previous
        if not (self.active and call.is_tracked and previous and "retain" in self.aids):
            return
        for tensor in call.inputs:
            mark = mark_behind(tensor)
            if mark is None or mark.operation.clock >= previous.clock:
                continue
            marks = filter(None, map(mark_of, Graph([tensor]).nodes))
            spenders = [behind.freed for behind in marks if behind.freed]
            if spenders:
                last = spenders[-1]
                fault = self.backwards.report_edge(COMPILED_SPENT, mark, last, call.operation, last)
                fault["facts"]["carried"] = True

    def on_operation(self, call: Call) -> None:
        if not (call.is_tracked and self.faults.record["compiled"]):
            return
        if any(result.requires_grad for result in call.results):
            self._note_differentiable(call.operation.frames, call.inputs)

    def before_backward(self, backward: BackwardCall) -> None:
        self._note_training_call("backward")
        if self.faults.record["compiled"] and "retain" in self.aids:
            self._note_second_backward(backward.roots)

    def _note_second_backward(self, roots: Any) -> None:
        """Two results of one compiled call share its node, though their eager graphs may have nothing in common."""
        previous = self.backwards.previous
        if previous is None or self.backwards.retained:
            return
        with torch_api.unobserved():
            mark = mark_of(getattr(roots[0], "grad_fn", None))
        if mark is not None and mark.operation.clock < previous.clock:
            backward = Operation("backward", places.here())
            fault = self.backwards.report_edge(COMPILED_SPENT, mark, previous, backward, backward)
            fault["facts"]["freed"] = True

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

        def run(*args: Any, **kwargs: Any) -> Any:
            self.disabled += 1
            try:
                return target(*args, **kwargs)
            finally:
                self.disabled -= 1

        return _disguised(run, target)

    def _note_differentiable(self, frames: Frames, inputs: list[torch.Tensor]) -> None:
        if not self.active or self.disabled:
            self.eager_paths.add(frames[:1])
            return
        region, _ = self.active[0]
        settings = region.backend
        if region.compiler == "fullgraph":
            settings += ", fullgraph"
        self.faults.record["compilation"]["lines"][places.key(frames[:1])] = settings
        for tensor in inputs:
            if isinstance(tensor, torch.nn.Parameter):
                self.compiled_weights.add(id(tensor))

    def finish(self) -> None:
        compilation = self.faults.record["compilation"]
        eager_lines = set(map(places.key, self.eager_paths))
        training_lines = set(map(places.key, self.training))
        compilation["eager_lines"] = sorted(eager_lines - training_lines)
        compilation["weights"] = len(self.compiled_weights)

    def _wrap(self, target: Any, compiler: str, backend: str = "aot_autograd") -> Any:
        self.faults.record["compiled"] = True
        is_module = isinstance(target, torch.nn.Module)
        region = Region(compiler, places.here(), _definition(target), backend)

        def run(*args: Any, **kwargs: Any) -> Any:
            self.active.append((region, places.here()))
            outer = self.entry_depth
            self.entry_depth = torch_api.module_depth()
            if is_module:
                self.entry_depth += 1  # for the call of the target itself
            try:
                return target(*args, **kwargs)
            finally:
                self.active.pop()
                self.entry_depth = outer

        return _disguised(run, target)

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
        self.jvps.append((fault, torch_api.module_depth()))
        try:
            yield
        finally:
            self.jvps.pop()

    def _enter_module(self, module: torch.nn.Module, args: Any) -> None:
        """Notes the modules that a region or a `jvp` calls itself, and not through another module."""
        if not self.active:
            return
        depth = torch_api.module_depth() - 1  # without this module's own call
        in_jvp = bool(self.jvps) and self.jvps[-1][1] == depth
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
            fault, _ = self.jvps[-1]
            extend(fault, "modules", [site])
        region, _ = self.active[-1]
        if in_region and site not in region.modules:
            region.modules.append(site)


def _state_of(module: torch.nn.Module) -> str | None:
    if list(module.buffers()):
        return "buffers"
    if list(module.parameters()):
        return "parameters"
    return None


def _disguised(run: Callable[..., Any], target: Any) -> Any:
    """`run`, with the attributes that the program expects of the target."""
    if isinstance(target, torch.nn.Module):
        return torch_api.compiled_module(target, run)
    return functools.wraps(target)(run)


def _definition(target: Callable[..., Any]) -> Place | None:
    """The line at which the compiled function, or the compiled module's `forward`, begins."""
    function = target
    owner = getattr(target, "__self__", target)
    # `Module.compile` compiles the bound method `_call_impl`.
    if isinstance(owner, torch.nn.Module) and (owner is target or target.__name__.startswith("_call")):
        function = owner.forward
    function = getattr(function, "__wrapped__", function)
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    return places.innermost(((code, -1, code.co_firstlineno),))


OBSERVER = Eager
