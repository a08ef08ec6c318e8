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
from ...probe.protocol import Fault, Place, Role, Site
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
    modules: list[Site] = field(default_factory=list)  # the calls in it of modules that have weights


class Eager(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.backwards = trace.observer(Backwards)
        self.active: list[tuple[Region, Frames]] = []
        self.jvps: list[tuple[Fault, int]] = []
        self.entry_depth = 0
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
                fault = self.backwards.report_edge(COMPILED_SPENT, mark, spenders[-1], call.operation, spenders[-1])
                fault["facts"]["carried"] = True

    def on_operation(self, call: Call) -> None:
        if call.is_tracked and self.faults.record["compiled"] and any(result.requires_grad for result in call.results):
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
        compiler = "fullgraph" if options.get("fullgraph") else "compile"
        return self._wrap(model, compiler, backend if isinstance(backend, str) else "a backend of its own")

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

        return torch_api.compiled_module(target, run) if is_module else functools.wraps(target)(run)

    def _note_differentiable(self, frames: Frames, inputs: list[torch.Tensor]) -> None:
        if not self.active or self.disabled:
            self.eager_paths.add(frames[:1])
            return
        region = self.active[0][0]
        settings = f"{region.backend}, fullgraph" if region.compiler == "fullgraph" else region.backend
        self.faults.record["compilation"]["lines"][places.key(frames[:1])] = settings
        self.compiled_weights.update(id(tensor) for tensor in inputs if isinstance(tensor, torch.nn.Parameter))

    def finish(self) -> None:
        compilation = self.faults.record["compilation"]
        eager_lines, training_lines = (set(map(places.key, paths)) for paths in (self.eager_paths, self.training))
        compilation["eager_lines"] = sorted(eager_lines - training_lines)
        compilation["weights"] = len(self.compiled_weights)

    def _wrap(self, target: Any, compiler: str, backend: str = "aot_autograd") -> Any:
        self.faults.record["compiled"] = True
        is_module = isinstance(target, torch.nn.Module)
        region = Region(compiler, places.here(), _definition(target), backend)

        def run(*args: Any, **kwargs: Any) -> Any:
            self.active.append((region, places.here()))
            outer, self.entry_depth = self.entry_depth, torch_api.module_depth() + is_module
            try:
                return target(*args, **kwargs)
            finally:
                self.active.pop()
                self.entry_depth = outer

        return torch_api.compiled_module(target, run) if is_module else functools.wraps(target)(run)

    def _note_training_call(self, name: Role) -> None:
        self.training.add(places.here()[:1])
        for region, called in self.active:
            if region.compiler != "compile":
                stacks: dict[Role, Frames] = {"compiled": region.made, name: places.here()}
                fault = self.faults.add(COMPILED_STEP, region.made[:1], stacks, facts={"compiler": region.compiler})
                fault["facts"]["definition"] = region.definition
                extend(fault, "modules", region.modules)
                extend(fault, "calls", [Site(place=place, layout="other") for place in places.resolve(called[:1])])

    @contextlib.contextmanager
    def _jvp(self) -> Iterator[None]:
        if not self.active:
            yield
            return
        frames = places.here()
        fault = self.faults.add(COMPILED_JVP, frames[:1], {"compiled": self.active[0][0].made, "jvp": frames})
        self.jvps.append((fault, torch_api.module_depth()))
        try:
            yield
        finally:
            self.jvps.pop()

    def _enter_module(self, module: torch.nn.Module, args: Any) -> None:
        if not self.active:
            return
        depth = torch_api.module_depth() - 1
        in_jvp, in_region = self.jvps and self.jvps[-1][1] == depth, self.entry_depth == depth
        if (in_jvp or in_region) and (place := places.innermost(places.here())):
            layout = "buffers" if list(module.buffers()) else "parameters" if list(module.parameters()) else None
            site = Site(place=place, layout=layout)
            if layout and in_jvp:
                extend(self.jvps[-1][0], "modules", [site])
            if layout and in_region and site not in self.active[-1][0].modules:
                self.active[-1][0].modules.append(site)


def _definition(target: Callable[..., Any]) -> Place | None:
    """The line at which the compiled function, or the compiled module's `forward`, begins."""
    owner = getattr(target, "__self__", target)
    is_whole_module = isinstance(owner, torch.nn.Module) and (owner is target or target.__name__.startswith("_call"))
    function = owner.forward if is_whole_module else target  # pyright: ignore[reportFunctionMemberAccess]
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return None if code is None else places.innermost(((code, -1, code.co_firstlineno),))


OBSERVER = Eager
