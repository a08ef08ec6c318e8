"""Python's builtin functions."""

import ast

from . import attributes, autograd, containers, operators, tensors
from .containers import LONGEST, Known, is_longer, iteration, known_members
from .graph import AbstractTensor
from .machine import Machine, PathEnds
from .modules import contents, is_module, native_name
from .values import (
    MISSING,
    NUMBER,
    UNKNOWN,
    Arguments,
    Class,
    External,
    GradMode,
    Instance,
    Items,
    Method,
    RunEnds,
    Stream,
    Super,
    Table,
    Value,
    as_value,
    is_number,
    is_vague,
)

# These can change any variable.
REFLECTIVE = {"exec", "eval", "globals", "locals", "breakpoint"}
# These neither keep nor change their arguments.
READERS = {"print", "display", "repr", "str", "format", "id", "callable", "any", "all"}
TYPES = {"tuple": tuple, "list": Items, "dict": Table, "str": str, "torch.Tensor": AbstractTensor}


def call_builtin(run: Machine, name: str, call: Arguments) -> Value:
    if name in REFLECTIVE or (name == "vars" and not call.args):
        raise RunEnds
    if name in ("exit", "quit"):
        raise PathEnds
    if name in READERS:
        return UNKNOWN
    if name == "open":
        if call.keywords.get("opener"):
            return UNKNOWN
        return GradMode({})  # A file is a context manager that changes no mode.
    if name == "dict" and not call.args:
        return run.new_table({**call.keywords})
    if name == "zip" and call.args:
        return _zip(run, call.args)
    if name == "enumerate" and call.args:
        return _enumerate(run, call.args[0], call.get(1, "start", 0))
    if not call.keywords:
        for family in (_sequence_builtin, _number_builtin, _object_builtin):
            result = family(run, name, call.args)
            if result is not MISSING:
                return result
    return run.unknown(*call.values())


def is_tensor(value: Value) -> Value:
    if is_vague(value):
        return UNKNOWN
    return isinstance(value, AbstractTensor)


def _sequence_builtin(run: Machine, name: str, args: tuple[Value, ...]) -> Value:
    """MISSING if the call has no model here, as for the other families."""
    match name, args:
        case "range", [_] | [_, _] | [_, _, _]:
            return _range(args)
        case "slice", [_, _] | [_, _, _]:
            return slice(*args)
        case "len", [value]:
            size = run.special(value, "__len__")
            if size is MISSING:
                return containers.length(contents(value))
            return size
        case "list", []:
            return run.new_list(())
        case "tuple", []:
            return ()
        case "list" | "tuple", [value]:
            members, partial = known_members(run, iterable(value))
            if name == "tuple" and not partial:
                return members
            return run.new_list(members, partial)
        case "reversed", [range() as numbers]:
            return numbers[::-1]
        case "reversed", [Stream() as stream]:
            return Stream(lambda _: _member(run, stream, None), stream)
        case "reversed", [value]:
            members, partial = known_members(run, iterable(value))
            return run.new_list(members[::-1], partial, once=True)
        case "next", [Items(once=True, escaped=False, members=[AbstractTensor(), *_]) as iterator]:
            first, *rest = iterator.members
            run.heap.set(iterator, "members", tuple(rest))
            if iterator.partial:
                return autograd.view_or_copy(run, first)
            return first
    return MISSING


def _number_builtin(run: Machine, name: str, args: tuple[Value, ...]) -> Value:
    match name, args:
        case "sum", [values]:
            return _sum(run, values, 0)
        case "sum", [values, start, *_]:
            return _sum(run, values, start)
        case "float" | "int", [value]:
            if isinstance(value, AbstractTensor):
                autograd.note_cut(run, value)
            return value if type(value).__name__ == name else NUMBER
        case "min", [int() | float(), int() | float()]:
            return min(args)
        case "max", [int() | float(), int() | float()]:
            return max(args)
        case "min" | "max" | "abs" | "round", _ if args and all(map(is_number, args)):
            return NUMBER
        case "abs", [AbstractTensor()]:
            return tensors.call_function(run, name, Arguments(args))
    return MISSING


def _object_builtin(run: Machine, name: str, args: tuple[Value, ...]) -> Value:
    match name, args:
        case "super", [] if run.scope.method and isinstance(run.scope.method[1], Instance):
            return Super(*run.scope.method)
        case "super", []:
            return run.unknown(*run.scope.names.values())
        case "super", [Class() as kind, Instance() as instance]:
            return Super(kind, instance)
        case "isinstance", [value, tuple(kinds)]:
            answers = [_is_instance(value, kind) for kind in kinds]
            if True in answers:
                return True
            return UNKNOWN if None in answers else False
        case "isinstance", [value, kind]:
            return as_value(_is_instance(value, kind))
        case "hasattr", [owner, attribute]:
            return as_value(_has_attribute(owner, attribute))
        case "getattr", [owner, str(attribute)]:
            return run.attribute(owner, attribute)
        case "getattr", [owner, str(attribute), default, *_]:
            has = _has_attribute(owner, attribute)
            if has is not None:
                return run.attribute(owner, attribute) if has else default
        case "setattr", [owner, str(attribute), value]:
            return attributes.put(run, owner, attribute, value)
    return MISSING


def iterable(value: Value) -> Value:
    """A container module stands for its members, unless its class has its own idea of them."""
    if isinstance(value, Instance) and attributes.defined(value.kind, "__iter__") is not MISSING:
        return value
    return contents(value)


def _sum(run: Machine, values: Value, total: Value) -> Value:
    terms, partial = known_members(run, iterable(values))
    if partial:
        terms += (UNKNOWN,)
    for term in terms:
        total = operators.binary(run, ast.Add(), total, term)
    return total


def _range(args: tuple[Value, ...]) -> Value:
    start = args[0] if len(args) > 1 else 0
    step = args[2] if len(args) > 2 else 1
    if all(type(argument) is int for argument in args) and step != 0:
        return range(*args)
    return Stream(lambda position: _counted(start, step, position))


def _counted(start: Value, step: Value, position: int | None) -> Value:
    if position is None or type(start) is not int or type(step) is not int:
        return NUMBER
    return start + position * step


def _member(run: Machine, source: Stream | range | tuple[Value, ...], position: int | None) -> Value:
    if not isinstance(source, Stream):
        return NUMBER if position is None else source[position]
    with run.deeper():
        return source.member(position)


def _zip(run: Machine, values: tuple[Value, ...]) -> Value:
    found = [iteration(run, iterable(value)) for value in values]
    if any(isinstance(source, Known) and source.partial for source in found):
        # Which members meet is unknown.
        run.heap.escape(*values, *found)
        return run.new_list((), partial=True)
    sources = [source.members if isinstance(source, Known) else source for source in found]

    def row(position: int | None) -> tuple[Value, ...]:
        return tuple(_member(run, source, position) for source in sources)

    # Sliced first, as `len` overflows on a huge range.
    sizes = [len(source[: LONGEST + 1]) for source in sources if not isinstance(source, Stream)]
    if sizes and min(sizes) <= LONGEST:
        run.heap.spend(min(sizes) * len(sources) // 4)
        return run.new_list([row(position) for position in range(min(sizes))], once=True)
    if any(isinstance(source, tuple) for source in sources):
        return run.unknown(*sources)
    return Stream(row, tuple(sources))


def _enumerate(run: Machine, value: Value, start: Value) -> Value:
    found = iteration(run, iterable(value))
    if isinstance(found, range) and not is_longer(found, LONGEST):
        found = Known(tuple(found))
    if not isinstance(found, Known):
        return Stream(lambda index: (_counted(start, 1, index), _member(run, found, index)), found)

    pairs = []
    for position, member in enumerate(found.members):
        # Unknown members may come before a known one.
        number = NUMBER if found.partial else _counted(start, 1, position)
        pairs.append((number, member))
    return run.new_list(pairs, found.partial, once=True)


def _is_instance(value: Value, kind: Value) -> bool | None:
    if is_vague(value) or (isinstance(value, Items) and value.partial):
        return None
    if isinstance(kind, Class):
        return isinstance(value, Instance) and kind in value.kind.lookup_order
    if not isinstance(kind, External):
        return None
    if kind.name in ("list", "tuple") and isinstance(value, Items) and value.once:
        return None  # Several kinds of sequence share this representation.
    if kind.name in TYPES:
        return isinstance(value, TYPES[kind.name])
    native = native_name(kind.name)
    if native is None:
        return None
    if not isinstance(value, Instance):
        return False
    return is_module(value) and native in ("Module", value.kind.native)


def _has_attribute(owner: Value, name: Value) -> bool | None:
    if not isinstance(owner, Instance) or owner.escaped or not isinstance(name, str):
        return None
    value = owner.names.get(name, MISSING)
    if value is MISSING:
        value = attributes.defined(owner.kind, name)
    if value is UNKNOWN or isinstance(value, Method):
        return None  # An attribute that only some paths set has been merged into an unknown value.
    if value is not MISSING:
        return True
    may_inherit_it = owner.kind.native != "object" or name.startswith("_")
    return None if may_inherit_it else False
