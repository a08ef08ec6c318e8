"""Statements other than loops and definitions."""

import ast
from contextlib import ExitStack
from functools import partial

from . import attributes, containers, names, operators, tensors
from .expressions import condition, get_item
from .graph import AbstractTensor
from .machine import Jump, Machine, PathEnds
from .modules import contents
from .python import iterable
from .values import MISSING, UNKNOWN, GradMode, RunEnds, Stream, Value

# What runs under an unknown context manager may be without gradients, or expected to fail.
UNKNOWN_MODE = GradMode({"grad": None, "inference": None})


def assign(run: Machine, target: ast.expr, value: Value) -> None:
    """Deletes the target if the value is MISSING."""
    match target:
        case ast.Name():
            names.bind(run, target.id, value)
        case ast.Attribute():
            owner = run.evaluate(target.value)
            run.node = target
            attributes.put(run, owner, target.attr, value)
        case ast.Subscript():
            owner = run.evaluate(target.value)
            index = run.evaluate(target.slice)
            run.node = target
            _set_item(run, owner, index, value)
        case ast.Tuple() | ast.List():
            for element, part in zip(target.elts, _unpack(run, target, value), strict=True):
                run.assign(element.value if isinstance(element, ast.Starred) else element, part)
        case _:
            raise RunEnds


def augmented_assignment(run: Machine, statement: ast.AugAssign) -> None:
    """As in Python, the target's owner and index are evaluated once, for the read and the write."""

    def updated(left: Value) -> Value:
        right = run.evaluate(statement.value)
        run.node = statement
        return operators.augmented(run, statement.op, left, right)

    target = statement.target
    if isinstance(target, ast.Name):
        run.node = target
        names.bind(run, target.id, updated(run.evaluate(target)))
    elif isinstance(target, ast.Subscript):
        owner = run.evaluate(target.value)
        index = run.evaluate(target.slice)
        run.node = target
        _set_item(run, owner, index, updated(get_item(run, owner, index)))
    else:
        owner = run.evaluate(target.value)
        run.node = target
        attributes.put(run, owner, target.attr, updated(run.attribute(owner, target.attr)))


def branch(run: Machine, statement: ast.If) -> None:
    known = condition(run, statement.test)
    if known is None:
        run.either(lambda: run.execute(statement.body), lambda: run.execute(statement.orelse))
    elif known:
        run.execute(statement.body)
    else:
        run.execute(statement.orelse)


def with_block(run: Machine, statement: ast.With) -> None:
    with ExitStack() as stack:
        for item in statement.items:
            manager = run.evaluate(item.context_expr)
            # No other sequence is a context manager.
            is_progress_bar = isinstance(manager, range | Stream)
            if isinstance(manager, GradMode):
                stack.enter_context(run.under(manager))
            elif not is_progress_bar:
                run.heap.escape(manager)
                # Only a call tells whose `__exit__` will run.
                on_exit = "unseen" if isinstance(item.context_expr, ast.Call) else "unknown"
                stack.callback(run.note, on_exit, item.context_expr)
                stack.enter_context(run.muting())
                stack.enter_context(run.under(UNKNOWN_MODE))
            if item.optional_vars:
                run.assign(item.optional_vars, manager if is_progress_bar else UNKNOWN)
        run.execute(statement.body)


def try_block(run: Machine, statement: ast.Try) -> None:
    waiting = _waiting_paths(run)
    try:
        _guarded(run, statement)
    except Jump:
        run.execute(statement.finalbody)
        raise
    finally:
        if statement.finalbody and _waiting_paths(run) > waiting:
            # A path has left early, and its outcome lacks the effects of the `finally`.
            raise RunEnds
    run.execute(statement.finalbody)


def raise_(run: Machine, statement: ast.Raise) -> None:
    if run.catching:
        raise RunEnds  # A handler would go on from a state that has not been kept.
    raise PathEnds


def assertion(run: Machine, statement: ast.Assert) -> None:
    if condition(run, statement.test) is False:
        raise PathEnds


def _waiting_paths(run: Machine) -> int:
    return sum(len(target.outcomes) for target in run.targets)


def _catches_errors(handler: ast.ExceptHandler) -> bool:
    return getattr(handler.type, "id", "") != "KeyboardInterrupt"


def _guarded(run: Machine, statement: ast.Try) -> None:
    """The body and the handlers are taken as alternatives, each from the state before the `try`."""
    handlers = list(filter(_catches_errors, statement.handlers))
    if not handlers:
        return run.execute([*statement.body, *statement.orelse])

    def attempt() -> None:
        run.catching += 1
        try:
            with run.muting():
                run.execute(statement.body)
        except PathEnds:
            raise RunEnds from None
        finally:
            run.catching -= 1
        run.execute(statement.orelse)

    def handle(handler: ast.ExceptHandler) -> None:
        if handler.name:
            names.bind(run, handler.name, UNKNOWN)
        with run.muting():
            run.execute(handler.body)

    return run.either(attempt, *(partial(handle, handler) for handler in handlers))


def _set_item(run: Machine, owner: Value, index: Value, value: Value) -> None:
    if isinstance(owner, AbstractTensor):
        tensors.set_item(run, owner, value)
    elif value is MISSING or run.special(owner, "__setitem__", index, value) is MISSING:
        containers.set_item(run, contents(owner), index, value)


def _unpack(run: Machine, target: ast.Tuple | ast.List, value: Value) -> list[Value]:
    """A value for each element of the target."""
    count = len(target.elts)
    if value is MISSING:
        return [MISSING] * count
    star = _position_of_star(target.elts)
    found = containers.iteration(run, iterable(value))
    if isinstance(found, Stream) and star is None:
        return [found.member(position) for position in range(count)]
    if isinstance(found, containers.Known) and not found.partial:
        members = found.members
        if star is None and len(members) == count:
            return list(members)
        if star is not None and len(members) >= count - 1:
            after_star = count - 1 - star
            end = len(members) - after_star
            return [*members[:star], run.new_list(members[star:end]), *members[end:]]
    return [run.unknown(value, found)] * count


def _position_of_star(elements: list[ast.expr]) -> int | None:
    for position, element in enumerate(elements):
        if isinstance(element, ast.Starred):
            return position
    return None
