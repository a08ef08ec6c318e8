"""Finds the weights that a module holds and does not register."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...probe import places, torch_api
from ...probe.log.graph import Graph, is_leaf
from ...probe.log.history import mark_behind
from ...probe.observer import Observer, Trace
from ...probe.patches import Patches
from ...probe.tracing.fault_log import PROVEN, Suspicion, When
from ...probe.vocabulary import Fact, Role
from .rule import NOT_A_LEAF, REGISTER, UNREGISTERED
from .strays import Stray, Strays
from .terms import SCALING

PLAIN = (list, tuple, dict)
MOST_NESTED = 3
MAY_BE_HIDDEN = Suspicion("open", "they may be kept out of `parameters()` on purpose, as fixed random weights are")
ALONE = Suspicion("noted", "a list of one module is a common way to keep it from the optimizer")
MAY_BE_AN_INPUT = Suspicion("noted", "the program takes derivatives by such tensors, so this may be an input too")
MAY_BE_A_CONSTRAINT = Suspicion("open", "its function may be meant to run at each step, as a constraint")
IN_EVAL_MODE = Suspicion("noted", "those modules are in eval mode, so they may be meant to stay as they are")


class Registration(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.strays = trace.observer(Strays)
        self.assignments: dict[tuple[str, str], places.Frames] = {}  # the first, by class and attribute
        self.filled_later: set[tuple[str, str]] = set()  # the containers that were empty then
        self.claimed: set[int] = set()  # the strays that are explained here

    def install(self, patches: Patches) -> None:
        def assigning(assign: Any, module: nn.Module, name: str, value: Any) -> None:
            if issubclass(type(value), (*PLAIN, torch.Tensor)) and not torch_api.is_compiling():
                self._note_assignment((type(module).__qualname__, name), value)
            return assign(module, name, value)

        def adding(add_param_group: Any, optimizer: Any, param_group: Any) -> None:
            try:
                return add_param_group(optimizer, param_group)
            except ValueError as error:
                if "non-leaf" not in str(error) or not self._make_leaves(param_group["params"]):
                    raise
            return add_param_group(optimizer, param_group)

        patches.wrap(nn.Module, "__setattr__", assigning)
        patches.wrap(torch.optim.Optimizer, "add_param_group", adding)

    def adopt(self, thing: Any) -> None:
        for name in torch_api.plain_attributes(thing) if issubclass(type(thing), nn.Module) else ():
            self.assignments.setdefault((type(thing).__qualname__, name), _assignment(type(thing), name))

    def _note_assignment(self, key: tuple[str, str], value: Any) -> None:
        if key not in self.assignments:
            self.assignments[key] = places.here()
            if type(value) in PLAIN and not value:
                self.filled_later.add(key)

    def _make_leaves(self, weights: list[torch.Tensor]) -> bool:
        for weight in weights:
            mark = mark_behind(weight)
            if mark is None:
                continue
            line = places.name_of_line(mark.operation.frames)
            stacks: dict[Role, places.Frames] = {"made": mark.operation.frames, "built": places.here()}
            facts: dict[Fact, Any] = {"container": "Parameter"}
            self.violations.add(NOT_A_LEAF, (NOT_A_LEAF, line), stacks, facts=facts)
            if [line] in self.violations.planned(NOT_A_LEAF):
                weight.detach_().requires_grad_()
        return all(weight.is_leaf for weight in weights)

    def review(self, is_last: bool) -> None:
        self.finish()

    def finish(self) -> None:
        strays = self.strays.untouched()
        has_none = any(failure["kind"] == UNREGISTERED for failure in self.faults.record["failures"])
        if not has_none and not (strays and self.trace.recorder.step_counts):
            return
        modules = list(self.trace.recorder.state.modules().values())
        declared = {id(weight) for module in modules for weight in torch_api.own_parameters(module).values()}
        for root in roots_of(modules):
            registered = {id(weight): weight for weight in torch_api.weights_in(root)}
            trainable = {key for key, weight in registered.items() if weight.requires_grad}
            # If the optimizer was not given this model's `parameters()`, what they list does not matter.
            if trainable <= self.strays.owners.keys() and not (has_none and registered):
                for _, module in torch_api.modules_in(root):
                    self._check(module, set(registered), declared, strays, has_none)

    def _check(
        self, module: nn.Module, registered: set[int], declared: set[int], strays: dict[int, Stray], has_none: bool
    ) -> None:
        """`registered` has the ids of its own model's weights, and `declared` those of all models'."""
        for name, value in torch_api.plain_attributes(module).items():
            key = (type(module).__qualname__, name)
            members = list(_members(value, MOST_NESTED))
            weights = [weight for member in members for weight in _weights(member)]
            if not self.assignments.get(key) or not weights or any(id(weight) in registered for weight in weights):
                continue
            hidden = [strays[id(weight)] for weight in weights if id(weight) in strays]
            if not (has_none or hidden) or not _are_weights(members, hidden, self.assignments[key]):
                continue
            self.claimed.update(id(stray.leaf) for stray in hidden)
            container = _container(value, members)
            is_nested = isinstance(value, PLAIN) and any(isinstance(item, PLAIN) for item in _items(value))
            facts: dict[Fact, Any] = {"container": container, "nested": is_nested}
            facts["mixed"] = container.startswith("Module") and _is_mixed(value, MOST_NESTED)
            when = hidden[0].when if hidden else When(1, 1)
            suspicion = _suspicion(module, members, key in self.filled_later)
            if has_none or _is_converted(value, weights, declared):
                suspicion = PROVEN
            if isinstance(value, torch.Tensor) and not _is_linear(value):
                suspicion = MAY_BE_A_CONSTRAINT
            if self.strays.has_inputs() and not any(isinstance(weight, nn.Parameter) for weight in weights):
                suspicion = MAY_BE_AN_INPUT
            stacks: dict[Role, places.Frames] = {"assigned": self.assignments[key]}
            intervention = (REGISTER, *key, None if facts["mixed"] else container)
            self.violations.add(UNREGISTERED, intervention, stacks, None, facts, suspicion, when)


def _assignment(kind: type, name: str) -> places.Frames:
    """The line of the constructor that sets the attribute."""
    for code, _, line in places.definition(kind.__init__):
        stores = (each for each in dis.get_instructions(code) if each.opname == "STORE_ATTR" and each.argval == name)
        offset = next((store.offset for store in stores), None)
        if offset is not None:
            lines = [start_line for start, start_line in dis.findlinestarts(code) if start <= offset and start_line]
            return ((code, offset, lines[-1] if lines else line),)
    return ()


def roots_of(modules: list[nn.Module]) -> list[nn.Module]:
    built = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in built for child in torch_api.own_children(module).values()}
    return [module for module in built if id(module) not in children]


def _items(container: Any) -> list[Any]:
    """A subclass's own methods could do anything."""
    base: Any = next(base for base in PLAIN if issubclass(type(container), base))
    return list(dict.values(container) if base is dict else base.__iter__(container))


def _members(value: Any, depth: int) -> Iterator[Any]:
    if issubclass(type(value), (nn.Module, torch.Tensor)):
        yield value
    elif issubclass(type(value), PLAIN) and depth:
        for item in _items(value):
            yield from _members(item, depth - 1)


def _is_mixed(value: Any, depth: int) -> bool:
    if not issubclass(type(value), PLAIN) or not depth:
        return value is not None and not issubclass(type(value), nn.Module)
    keys = dict.keys(value) if issubclass(type(value), dict) else ()
    has_odd_key = any(type(key) is not str or not key or "." in key or hasattr(nn.ModuleDict, key) for key in keys)
    return has_odd_key or any(_is_mixed(item, depth - 1) for item in _items(value))


def modules_among(container: Any) -> list[nn.Module]:
    return [member for member in _members(container, MOST_NESTED) if isinstance(member, nn.Module)]


def _weights(member: Any) -> list[torch.Tensor]:
    if isinstance(member, nn.Module):
        return [weight for weight in torch_api.weights_in(member) if weight.requires_grad]
    return Graph([member]).leaves if member.requires_grad else []


def _are_weights(members: list[Any], hidden: list[Stray], assignment: places.Frames) -> bool:
    """A module may also keep inputs that require grad, and activations."""
    if all(isinstance(member, (nn.Module, nn.Parameter)) for member in members):
        return True
    is_in_constructor = any(code.co_name == "__init__" for code, _, _ in assignment)
    is_simple = all(isinstance(member, torch.Tensor) and len(_weights(member)) == 1 for member in members)
    is_lasting = all(isinstance(stray.leaf, nn.Parameter) or stray.backwards > 1 for stray in hidden)
    return is_in_constructor and is_simple and is_lasting


def _is_converted(value: Any, weights: list[torch.Tensor], declared: set[int]) -> bool:
    """`self.w = nn.Parameter(w).to(device)` calls it a parameter, and leaves no way to reach that parameter."""
    is_computed = isinstance(value, torch.Tensor) and not value.is_leaf
    return is_computed and all(isinstance(weight, nn.Parameter) and id(weight) not in declared for weight in weights)


def _is_linear(value: torch.Tensor) -> bool:
    """A cast or a scale only sets a weight up. A `sigmoid` saves its result, and may be meant to keep it in bounds."""
    graph = Graph([value])
    computed = (node for node in graph.nodes if not is_leaf(node) and torch_api.holds_saved_tensors(node))
    return all(torch_api.kind_of_node(node).startswith(SCALING) for node in computed)


def _suspicion(owner: nn.Module, members: list[Any], is_filled_later: bool) -> Suspicion:
    """Forgotten layers look just like random priors that are meant to stay: `self.priors = [mlp(), mlp()]`."""
    modules = [member for member in members if isinstance(member, nn.Module)]
    if modules and torch_api.is_training(owner) and not any(map(torch_api.is_training, modules)):
        return IN_EVAL_MODE
    return ALONE if len(modules) == len(members) == 1 and not is_filled_later else MAY_BE_HIDDEN


def _container(value: Any, members: list[Any]) -> str:
    if isinstance(value, torch.Tensor):
        return "Parameter"
    held = "Module" if isinstance(members[0], nn.Module) else "Parameter"
    return held + ("Dict" if isinstance(value, dict) else "List")
