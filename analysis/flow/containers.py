"""Lists, tuples, dicts and strings: their members, their items and their methods."""

from typing import NamedTuple

from .graph import AbstractTensor
from .machine import Machine, PathEnds
from .values import (
    MISSING,
    NUMBER,
    UNKNOWN,
    Arguments,
    Constant,
    Items,
    Stream,
    Table,
    Value,
    certain_members,
    members_of,
)
from .views import pieces

LONGEST = 256  # Longer strings and sequences are not built from short ones.
LONGEST_MEASURED = 2**31  # Of a range.
# Methods that are worked out, and how many strings each takes.
STRING_QUERIES = {
    "startswith": 1,
    "endswith": 1,
    "find": 1,
    "lower": 0,
    "upper": 0,
    "strip": 0,
}


class Known(NamedTuple):
    members: tuple[Value, ...]
    partial: bool = False  # Whether there may be more.


def iteration(run: Machine, value: Value) -> Stream | range | Known:
    """What a loop over the value gets. This uses up an iterator."""
    if isinstance(value, Stream | range):
        return value
    if isinstance(value, AbstractTensor):
        return pieces(run, value, drops_dimension=True)
    if isinstance(value, tuple | str):
        run.heap.spend(len(value) // 4)
        return Known(tuple(value))
    if isinstance(value, Table):
        if value.escaped:
            return Known((), partial=True)
        return Known(tuple(value.entries))
    if isinstance(value, Items):
        known = Known(certain_members(value), value.partial or value.escaped)
        run.heap.spend(len(known.members) // 4)
        if value.once:
            run.heap.set(value, "members", ())
        return known
    run.heap.escape(value)
    return Stream(lambda _: UNKNOWN)


def known_members(run: Machine, value: Value) -> Known:
    found = iteration(run, value)
    if isinstance(found, Stream):
        return Known((found.member(None),), partial=True)
    if not isinstance(found, range):
        return found
    if is_longer(found, LONGEST):
        return Known((NUMBER,), partial=True)
    return Known(tuple(found))


def is_longer(numbers: range, limit: int) -> bool:
    """By slicing, as `len` overflows on a huge range."""
    return bool(numbers[limit:])


def length(value: Value) -> Value:
    if isinstance(value, Table) and not value.escaped:
        return len(value.entries)
    if isinstance(value, str):
        return len(value)
    if isinstance(value, range) and not is_longer(value, LONGEST_MEASURED):
        return len(value)
    members = members_of(value)
    return NUMBER if members is None else len(members)


def get_item(run: Machine, container: Value, index: Value) -> Value:
    members = container if isinstance(container, range | str) else members_of(container)
    if members is not None and is_exact_index(index):
        try:
            found: Value = members[index]
        except IndexError:
            raise PathEnds from None
        if isinstance(container, Items) and isinstance(index, slice):
            return run.new_list(found)
        return found
    if isinstance(container, Table) and not container.escaped and isinstance(index, Constant):
        if index not in container.entries:
            raise PathEnds
        return container.entries[index]
    if isinstance(container, Stream):
        member = container.member(None)
        if isinstance(index, slice):
            return run.new_list([member], partial=True)
        return member
    return run.unknown(container)


def set_item(run: Machine, container: Value, index: Value, value: Value) -> None:
    """Deletes the item if the value is MISSING."""
    match container:
        case Table(escaped=False) if isinstance(index, Constant):
            entries = {**container.entries, index: value}
            kept = {key: entry for key, entry in entries.items() if entry is not MISSING}
            _set_entries(run, container, kept)
        case Items(escaped=False) if value is MISSING and _is_everything(index):
            _set_members(run, container, (), partial=False)
        case Items(escaped=False, partial=False) if _is_within(index, container.members):
            members = list(container.members)
            members[index] = value
            _set_members(run, container, tuple(kept for kept in members if kept is not MISSING))
        case _:
            run.heap.escape(container, index, value)


def extend(run: Machine, items: Items, members: tuple[Value, ...], partial: bool = False) -> None:
    if items.escaped:
        run.heap.escape(members)
    else:
        _set_members(run, items, items.members + members, items.partial or partial)


def call_method(run: Machine, receiver: Value, name: str, call: Arguments) -> Value:
    result = MISSING
    if isinstance(receiver, Items) and not receiver.escaped and not call.keywords:
        result = _list_method(run, receiver, name, call.args)
    elif isinstance(receiver, Table) and not receiver.escaped and not call.keywords:
        result = _dict_method(run, receiver, name, call.args)
    elif isinstance(receiver, str):
        result = _string_method(receiver, name, call)
    if result is MISSING:
        return run.unknown(receiver, *call.values())
    return result


def is_exact_index(index: Value) -> bool:
    if isinstance(index, slice):
        parts = (index.start, index.stop, index.step)
        return index.step != 0 and all(isinstance(part, int | None) for part in parts)
    return isinstance(index, int)


def _string_method(text: str, name: str, call: Arguments) -> Value:
    is_query = STRING_QUERIES.get(name) == len(call.args) and not call.keywords
    if is_query and all(isinstance(argument, str) for argument in call.args):
        return getattr(text, name)(*call.args)
    return UNKNOWN


def _list_method(run: Machine, items: Items, name: str, args: tuple[Value, ...]) -> Value:
    match name, args:
        case "append", [member]:
            return extend(run, items, (member,))
        case "extend", [more]:
            return extend(run, items, *known_members(run, more))
        case "clear", []:
            return _set_members(run, items, (), partial=False)
        case "copy", []:
            return run.new_list(items.members, items.partial)
        case "insert", [int(index), member] if not items.partial:
            members = (*items.members[:index], member, *items.members[index:])
            return _set_members(run, items, members)
        case "pop", [] | [int()] if not items.partial:
            index = args[0] if args else -1
            member = get_item(run, items, index)
            set_item(run, items, index, MISSING)
            return member
    return MISSING


def _dict_method(run: Machine, table: Table, name: str, args: tuple[Value, ...]) -> Value:
    match name, args:
        case "keys" | "values" | "items", []:
            return run.new_list(tuple(getattr(table.entries, name)()))
        case "get" | "pop", [key, *default] if isinstance(key, Constant):
            found = table.entries.get(key, default[0] if default else None)
            if name == "pop":
                set_item(run, table, key, MISSING)
            return found
        case "update", [Table(escaped=False) as other]:
            return _set_entries(run, table, table.entries | other.entries)
        case "clear", []:
            return _set_entries(run, table, {})
        case "copy", []:
            return run.new_table(table.entries)
    return MISSING


def _set_members(run: Machine, items: Items, members: tuple[Value, ...], partial: bool | None = None) -> None:
    run.heap.spend(len(members) // 8)
    run.heap.set(items, "members", members)
    if partial is not None and partial != items.partial:
        run.heap.set(items, "partial", partial)


def _set_entries(run: Machine, table: Table, entries: dict[Constant, Value]) -> None:
    run.heap.spend(len(entries) // 8)
    run.heap.set(table, "entries", entries)


def _is_within(index: Value, members: tuple[Value, ...]) -> bool:
    return type(index) is int and -len(members) <= index < len(members)


def _is_everything(index: Value) -> bool:
    if not isinstance(index, slice):
        return False
    return index.start is None and index.stop is None and index.step is None
