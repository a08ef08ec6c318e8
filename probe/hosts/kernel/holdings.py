"""Finds the torch objects of a kernel that a cell can reach, and the lines that built its optimizers."""

from __future__ import annotations

import ast
import gc
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from ...log.graph import walk
from ...torch_api.leftovers import is_spent, take_workers
from .definitions import nested_code

MOST_OBJECTS = 1_000_000  # searched from one variable
TRAINED = (torch.nn.Module, torch.optim.Optimizer)
SCHEDULERS = (torch.optim.lr_scheduler.LRScheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)

STAND_IN = "__safegrad_built__"


@dataclass(frozen=True)
class Kernel:
    namespace: dict[str, Any]
    filenames: Mapping[int, str]  # what IPython calls the code of each earlier cell
    reads: Collection[str]  # the variables that the cell takes from earlier ones
    flags: int  # for `compile`: the `__future__` imports so far
    own_files: Collection[str]  # those that IPython keeps open, and that no run needs
    leave: Callable[[], None]  # cuts a fork off from the front end, and from whatever watches the kernel


class Holdings:
    def __init__(self, kernel: Kernel) -> None:
        self.namespace = kernel.namespace
        self.seen = {id(self.namespace)}
        self.trained: list[Any] = []
        self.schedulers: list[Any] = []
        self.spent: dict[str, list[torch.Tensor]] = {}  # by the variable that leads to them
        self.workers: list[Any] = []  # the kernel's, which a run may neither use nor end
        for name in sorted(self.namespace.keys() & kernel.reads):
            for thing in self._reached_from(self.namespace[name]):
                self._note(name, thing)

    def _note(self, name: str, thing: Any) -> None:
        # `isinstance` would read `__class__`, which can run the program's code.
        kind = type(thing)
        if issubclass(kind, TRAINED):
            self.trained.append(thing)
        elif issubclass(kind, SCHEDULERS):
            self.schedulers.append(thing)
        elif issubclass(kind, torch.utils.data.DataLoader):
            self.workers.append(take_workers(thing))
        elif issubclass(kind, torch.Tensor) and _leads_to_spent_node(thing):
            self.spent.setdefault(name, []).append(thing)

    def _reached_from(self, root: Any) -> Iterator[Any]:
        limit = len(self.seen) + MOST_OBJECTS
        queue = deque([root])
        while queue and len(self.seen) < limit:
            thing = queue.popleft()
            if id(thing) not in self.seen:
                self.seen.add(id(thing))
                yield thing
                queue.extend(filter(gc.is_tracked, self._members(thing)))

    def _members(self, thing: Any) -> list[Any]:
        kind = type(thing)
        if kind is FunctionType:
            return self._used_by(thing)
        if issubclass(kind, (ModuleType, FrameType, torch.Tensor)):
            return []
        if issubclass(kind, type) and vars(thing).get("__module__") != self.namespace.get("__name__"):
            return []
        return gc.get_referents(thing)

    def _used_by(self, function: FunctionType) -> list[Any]:
        used = [function.__closure__, function.__defaults__, function.__kwdefaults__]
        if function.__globals__ is self.namespace:
            for code in nested_code(function.__code__):
                used += [self.namespace.get(name) for name in code.co_names]
        return used


def call_where_built(
    adopt: Callable[[Any], None], namespace: dict[str, Any], statements: Iterable[tuple[str, ast.stmt]]
) -> None:
    """Calls `adopt` with each optimizer that a variable holds, from code that stands where it was assigned.

    `statements` are those of the earlier cells, the latest first, each with the name of its file.
    """
    optimizers = {name: value for name, value in namespace.items() if issubclass(type(value), torch.optim.Optimizer)}
    # IPython's names for results are never assigned.
    waiting = {name for name in optimizers if not name.startswith("_")}
    for filename, statement in statements if waiting else ():
        if not isinstance(statement, ast.Assign):
            continue
        names = waiting & {target.id for target in statement.targets if isinstance(target, ast.Name)}
        for name in names:
            _call_from(filename, statement.value, partial(adopt, optimizers[name]))
        waiting -= names
        if not waiting:
            return


def _call_from(filename: str, node: ast.expr, function: Callable[[], None]) -> None:
    """Calls a function from a frame that stands at this node, since the probe takes each place from the frames."""
    name = ast.copy_location(ast.Name(STAND_IN, ast.Load()), node)
    call = ast.copy_location(ast.Call(name, [], []), node)
    eval(compile(ast.Expression(call), filename, "eval"), {STAND_IN: function})


def _leads_to_spent_node(tensor: torch.Tensor) -> bool:
    try:
        return any(map(is_spent, walk([tensor.grad_fn])))
    except RuntimeError:  # It is a view that autograd has disowned.
        return True
