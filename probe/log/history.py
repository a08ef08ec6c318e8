"""What has happened to each storage and each graph node: who made it, who read it, who wrote to it, and when."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .. import torch_api
from ..interruptions import is_interruption
from ..places import Frames
from ..protocol import Place, RecordedSite
from ..torch_api import Node
from ..vocabulary import Kind
from .events import tick
from .graph import Graph, is_leaf, walk

MOST_EVENTS = 200_000  # in one list; past it, the older half is dropped
# A graph can have millions of nodes. Dataclasses have slots only since Python 3.10.
COMPACT: dict[str, Any] = {"slots": True} if sys.version_info >= (3, 10) else {}
# Each marked node holds one reference to this, and nothing else does.
_ALIVE = object()


@dataclass(eq=False, **COMPACT)
class Operation:
    name: str
    frames: Frames
    clock: int = field(default_factory=tick)
    is_view: bool = False
    is_scalar: bool = False
    module: Frames = ()  # where the module was built whose `inplace` setting caused this write
    recipe: Any = None  # how to redo it: see `replay`


class Read(NamedTuple):
    """An expression that evaluated to a tensor, or to a container of it."""

    clock: int
    place: Place
    layout: Any = "tensor"
    extent: tuple[int, int] = (0, 0)


@dataclass(eq=False, **COMPACT)
class Storage:
    reads: list[Read] = field(default_factory=list)
    writes: list[Operation] = field(default_factory=list)
    last_use: int = 0  # the clock of the last operation that was given it
    made_leaf: Frames = ()  # where it was told to require grad
    # In a replay: the clock of the operation that gave it its values, if those come from trainable weights.
    computed_at: int | None = None
    # Set where the program itself would have made a tensor that cannot be written to or saved.
    restriction: tuple[Kind, Operation] | None = None


@dataclass(eq=False, **COMPACT)
class Mark:
    """Kept in a node's metadata."""

    operation: Operation
    output: int | None = None  # which result of the operation, unless the node is internal to it
    reads: list[Read] = field(default_factory=list)
    visit: Operation | None = None  # the first backward that ran it
    last_visit: Operation | None = None
    freed: Operation | None = None  # the first that would have freed its saved tensors
    outdated: Operation | None = None  # the step that changed a weight behind it
    # The expressions that named its tensor at a backward: where, their text, and calls that may detach it.
    holders: tuple[tuple[Place, str, list[str]], ...] = ()


class History:
    def __init__(self) -> None:
        self.storages: dict[int, Storage] = {}
        self.last_run: dict[Frames, int] = {}  # when each call path last made a node
        # In a replay: whether each operation behind a loss was redone, by its clock.
        self.redone: dict[int, bool] = {}
        self.last_backward: Operation | None = None  # that has ended
        self.was_retained = False  # whether the program told that one to keep its graph
        self.compiled_calls = 0  # under way, of code that the program asked to have compiled

    def storage(self, tensor: torch.Tensor) -> Storage:
        address = torch_api.address(tensor)
        # Tensors without a storage all have the address 0, and must not share a past.
        if address not in self.storages or not address:
            self.storages[address] = Storage()
        return self.storages[address]

    def note_use(self, addresses: set[int], operation: Operation) -> None:
        for address in addresses & self.storages.keys():
            self.storages[address].last_use = operation.clock

    def has_run_since(self, operation: Operation, event: Operation) -> bool:
        """Whether the lines that made a node have made another since the event."""
        return self.last_run.get(operation.frames, 0) > event.clock

    def renew(self, address: int) -> None:
        """Forgets the storage that was freed from this address."""
        self.storages.pop(address, None)

    def mark(self, node: Node, operation: Operation) -> Mark | None:
        """Gives the node, and the unmarked nodes behind it, to the operation."""
        for each in unmarked([node]):
            each.metadata.update(safegrad=Mark(operation), safegrad_alive=_ALIVE)
            self.last_run[operation.frames] = operation.clock
        return mark_of(node)

    def note_backward(self, backward: Operation, graph: Graph, retains: bool) -> None:
        """Once it has run. `retains` is what the program asked for, whatever the interventions."""
        freed_by = None if retains else backward
        for node in graph.nodes:
            if not is_leaf(node) and (mark := mark_of(node)):
                mark.visit = mark.visit or backward
                mark.last_visit = backward
                mark.freed = mark.freed or freed_by
        self.last_backward = backward
        self.was_retained = retains


def unmarked(tops: Iterable[Node | None], older: Container[Node] = ()) -> Iterator[Node]:
    """Given the nodes of an operation's results, those that it has made. Any in `older` were there before."""
    return walk(tops, lambda node: not is_leaf(node) and "safegrad" not in node.metadata and node not in older)


def nodes_alive() -> int:
    """Up to a constant."""
    return sys.getrefcount(_ALIVE)


def mark_of(node: Node) -> Mark | None:
    return None if node is None else node.metadata.get("safegrad")


def mark_behind(tensor: torch.Tensor) -> Mark | None:
    return mark_of(node_of(tensor))


def node_of(tensor: torch.Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError as error:
        if is_interruption(error):
            raise
        # A view that autograd has disowned. The program hears of that only if it uses the view.
        return None


def append(events: list[Any], event: Any) -> None:
    events.append(event)
    if len(events) > MOST_EVENTS:
        del events[: MOST_EVENTS // 2]


def first_after(events: list[Any], clock: int) -> int:
    """The index of the first event later than the clock. `bisect` takes no key before Python 3.10."""
    low, high = 0, len(events)
    while low < high:
        middle = (low + high) // 2
        if events[middle].clock > clock:
            high = middle
        else:
            low = middle + 1
    return low


def between(events: list[Any], start: int, end: int, most: int = 64) -> list[Any]:
    """After `start`, up to and including `end`. Earliest first."""
    first = first_after(events, start)
    return events[first : min(first_after(events, end), first + most)]


def before(events: list[Any], clock: int, most: int = 64) -> list[Any]:
    """Latest first."""
    end = first_after(events, clock)
    return events[max(end - most, 0) : end][::-1]


def sites(reads: Iterable[Read]) -> list[RecordedSite]:
    layouts: dict[Place, Any] = {}
    for read in reads:
        layouts.setdefault(read.place, read.layout)
    return [RecordedSite(place=place, layout=layout) for place, layout in layouts.items()]


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Enough to tell two slices of one storage apart, and the same for a tensor and its transpose."""
    if not torch_api.address(tensor):
        return (0, 0)
    return (int(tensor.storage_offset()), tensor.numel())


def tensors_in(values: Any, depth: int = 2) -> list[torch.Tensor]:
    # `isinstance` would ask anything else for its `__class__`, which can run the program's code.
    kind = type(values)
    if issubclass(kind, torch.Tensor):
        return [values]
    tensors = []
    if depth and issubclass(kind, (list, tuple)):
        for value in values:
            if issubclass(type(value), (torch.Tensor, list, tuple)):
                tensors += tensors_in(value, depth - 1)
    return tensors


def results_of(result: Any, args: Any) -> list[torch.Tensor]:
    """`__setitem__` returns nothing: its result is its first argument."""
    return tensors_in(args[0] if result is None and args else result)


def map_tensors(function: Any, value: Any, kind: type = torch.Tensor) -> Any:
    """Rebuilds only the plain containers, since a subclass may have another constructor."""
    if issubclass(type(value), kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, member, kind) for member in value)
    if type(value) in (dict, OrderedDict):
        items = ((key, map_tensors(function, member, kind)) for key, member in value.items())
        return type(value)(items)
    return value
