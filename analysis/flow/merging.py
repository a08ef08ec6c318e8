"""Merges the states in which several paths end, keeping only what holds on all of them."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from .graph import AbstractStorage, AbstractTensor, Moment, Write, common_graph
from .heap import Cell, Changes, Heap
from .values import MISSING, NUMBER, UNKNOWN, Constant, External, Items, Names, Table, Value, is_number

DEEPEST_TUPLE = 3


class Merger:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.lost: list[Value] = []  # What the merged state cannot keep track of. It escapes.
        self.forgot = False  # Whether less is known of some value than on the last path.

    def merge(self, outcomes: Sequence[tuple[Changes, Value]], finished: Names | None = None) -> Value:
        """Applies alternative paths to the state that they began in, and merges their results."""
        paths = [changes for changes, _ in outcomes]
        owners: dict[Cell, Any] = {}
        for changes in paths:
            for cell, (owner, _) in changes.items():
                if owner is not finished:
                    owners[cell] = owner
        self.heap.spend(len(owners) * len(paths) // 4)

        # Every cell is read before any is written, as `live` is a cell too.
        options = {cell: _options(cell, owner, paths) for cell, owner in owners.items()}
        # Tensors are compared by their fields, so those must be settled first.
        for cell in sorted(owners, key=lambda cell: not isinstance(owners[cell], AbstractTensor)):
            _, key, is_field = cell
            if is_field:
                self._merge_field(owners[cell], key, options[cell])
            else:
                self.heap.bind(owners[cell], key, reduce(self.join, options[cell]))

        result = reduce(self.join, [result for _, result in outcomes])
        self.heap.escape(*self.lost)
        return result

    def join(self, first: Value, second: Value, depth: int = 0) -> Value:
        if first is second or _same_constant(first, second):
            return first
        if is_number(first) and is_number(second) and bool not in (type(first), type(second)):
            self.forgot |= second is not NUMBER
            return NUMBER
        if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
            self.heap.spend(len(first))
            if depth < DEEPEST_TUPLE:
                pairs = zip(first, second, strict=True)
                return tuple(self.join(one, other, depth + 1) for one, other in pairs)

        # The merged value is another name for one of these, by which they could change unnoticed.
        self.lost += [first, second]
        if isinstance(first, AbstractTensor) and isinstance(second, AbstractTensor):
            return self._join_tensors(first, second)
        self.forgot |= second is not UNKNOWN and second is not MISSING
        return UNKNOWN

    def _join_tensors(self, first: AbstractTensor, second: AbstractTensor) -> AbstractTensor:
        node = common_graph(first.graph, second.graph)
        joined = AbstractTensor(AbstractStorage(), first.made, grad=None, node=node)
        if first.rank == second.rank:
            joined.rank = first.rank
        if first.requires_grad and second.requires_grad:
            joined.grad = True
        elif second.requires_grad:
            self.forgot = True
        return joined

    def _merge_field(self, owner: Any, field: str, options: list[Value]) -> None:
        first = options[0]
        if field == "escaped":
            if any(options):
                self.lost.append(owner)
        elif all(option is first for option in options):
            self.heap.set(owner, field, first)
        elif isinstance(owner, Items):
            self._merge_items(owner, field, options)
        elif isinstance(owner, Table):
            self._merge_table(owner, options)
        elif field == "node":
            self.heap.set(owner, field, reduce(common_graph, options))
        elif field in ("write", "spent"):
            self.heap.set(owner, field, min(options, key=_time))
        elif field in ("possible_write", "possibly_spent"):
            self.heap.set(owner, field, max(options, key=_time))
        elif field in ("has_grad", "leaf", "dense", "expanded"):
            self.heap.set(owner, field, False)
        elif field in ("grad", "rank", "origin"):
            self.heap.set(owner, field, None)
        else:
            self.heap.set(owner, field, AbstractStorage() if field == "storage" else first)
            self.lost.append(owner)

    def _merge_items(self, items: Items, field: str, options: list[Value]) -> None:
        if field == "partial":
            self.heap.set(items, field, True)
            return
        self.heap.spend(sum(map(len, options)))
        if len(set(map(len, options))) == 1:
            columns = zip(*options, strict=True)
            self.heap.set(items, field, tuple(reduce(self.join, column) for column in columns))
            return

        # The lengths differ, so only the members that every path has are kept.
        self.forgot |= not items.partial
        shared = set.intersection(*(set(map(id, option)) for option in options))
        for option in options:
            self.lost += [member for member in option if id(member) not in shared]
        shortest = min(options, key=len)
        self.heap.set(items, field, tuple(member for member in shortest if id(member) in shared))
        self.heap.set(items, "partial", True)

    def _merge_table(self, table: Table, options: list[dict[Constant, Value]]) -> None:
        self.heap.spend(sum(map(len, options)))
        if any(list(option) != list(options[0]) for option in options):
            self.forgot |= not table.escaped
            self.lost.append(table)
            for option in options:
                self.lost += option.values()
            return

        merged = {}
        for key in options[0]:
            merged[key] = reduce(self.join, [option[key] for option in options])
        self.heap.set(table, "entries", merged)


def _options(cell: Cell, owner: Any, paths: list[Changes]) -> list[Value]:
    """The cell's value at the end of each path on which its owner exists."""
    identity, key, is_field = cell
    old = getattr(owner, key) if is_field else owner.get(key, MISSING)
    creation = (identity, "live", True)
    options = []
    for changes in paths:
        if owner.live or creation in changes:
            _, value = changes.get(cell, (owner, old))
            options.append(value)
    return options or [old]


def _same_constant(first: Value, second: Value) -> bool:
    # Equality is not enough: 1 == 1.0 == True.
    is_same_type = type(first) is type(second)
    return is_same_type and isinstance(first, Constant | External) and first == second


def _time(event: Write | Moment | None) -> int:
    if event is None:
        return -1
    if isinstance(event, Write):
        return event.place.time
    return event.time
