"""Makes weights train that the program leaves out, and disturbs a cut to see whether it feeds a term of the loss."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ...probe import places
from ...probe.log.graph import Graph
from ...probe.log.history import map_tensors
from ...probe.observer import BackwardCall, Call, Intervener, Trace
from ...probe.patches import Patches
from ...probe.torch_facts import CUTS
from .registration import PLAIN, modules_among
from .rule import ADOPT, DISTURB, NO_GRAD, REGISTER

DISTURBANCE = 1e-2


class Registering(Intervener):
    """Runs `self.layers = [...]` as `self.layers = nn.ModuleList([...])`, on the first line that sets the attribute."""

    names = (REGISTER,)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.containers = {(owner, name): container for owner, name, container in self.planned(REGISTER)}
        self.first_lines: dict[tuple[str, str], places.Frames] = {}

    def install(self, patches: Patches) -> None:
        patches.wrap(nn.Module, "__setattr__", self._assign)

    def _assign(self, assign: Any, module: nn.Module, name: str, value: Any) -> None:
        key = (type(module).__qualname__, name)
        if key in self.containers and isinstance(value, (*PLAIN, torch.Tensor)):
            line = places.here()[:1]
            if self.first_lines.setdefault(key, line) == line:
                if container := self.containers[key]:
                    value = _registered(value, container)
                else:
                    assign(module, f"{name}_modules", ModulesAmong(value))
        assign(module, name, value)


def _registered(value: Any, container: str) -> Any:
    if container == "Parameter":
        return nn.Parameter(value.detach())
    if container.startswith("Module"):
        return _as_modules(value)
    return getattr(nn, container)(value)


def _as_modules(value: Any) -> Any:
    if isinstance(value, dict):
        return ModuleDict({key: _as_modules(item) for key, item in value.items()})
    return ModuleList(map(_as_modules, value)) if isinstance(value, PLAIN) else value


class ModuleList(nn.ModuleList):
    """The program may go on to add plain containers to it."""

    def add_module(self, name: str, module: Any) -> None:
        super().add_module(name, _as_modules(module))


class ModuleDict(nn.ModuleDict):
    def add_module(self, name: str, module: Any) -> None:
        super().add_module(name, _as_modules(module))


class ModulesAmong(nn.ModuleList):
    """Stands beside a container that has to stay plain, as `[layer, torch.tanh]` does, and that may yet be filled."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.find = functools.partial(modules_among, plain)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        self.extend(self.find()[len(self) :])
        return super().named_modules(*args, **kwargs)


class Adopting(Intervener):
    """Gives weights to an optimizer as soon as they have a gradient. They go by name."""

    names = (ADOPT,)

    def after_backward(self, backward: BackwardCall) -> None:
        recorder = self.trace.recorder
        for number, group, names in self.planned(ADOPT):
            optimizer = recorder.optimizer(number)
            for leaf in recorder.nested_leaves or ():
                if optimizer and id(leaf) not in recorder.owners and recorder.name(leaf) in names:
                    if group == len(optimizer.param_groups):
                        optimizer.param_groups.append({**optimizer.defaults, "params": []})
                    optimizer.param_groups[group]["params"].append(leaf)
                    recorder.owners[id(leaf)] = number


class Disturbing(Intervener):
    """Adds noise to what one `.item()` or `detach` takes out of the graph, or to all weights under `no_grad`."""

    names = (DISTURB,)

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.cuts = self.planned(DISTURB)  # each with the iteration from which to disturb it
        self.generator = torch.Generator(device="cpu").manual_seed(0)

    def on_call(self, call: Call) -> None:
        if not any(tensor.requires_grad for tensor in call.inputs):
            return
        if call.operation.name in CUTS:
            frames = places.in_project(call.operation.frames)
            self._disturb(call, list(places.resolve(frames)[0]) if frames else None)
        elif not torch.is_grad_enabled() and not call.targets():
            self._disturb(call, NO_GRAD)

    def _disturb(self, call: Call, cut: Any) -> None:
        if any(cut == wanted and self.trace.recorder.iteration >= start for wanted, start in self.cuts):
            call.set_arguments(*map_tensors(self._disturbed, (call.args, call.kwargs)))

    def _disturbed(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad or not self.trace.recorder.owners_of(Graph([tensor]).leaves):
            return tensor
        noise = torch.rand(tensor.shape, generator=self.generator, device="cpu").to(tensor)
        return tensor.detach() * (1 + DISTURBANCE * noise) + DISTURBANCE * noise
