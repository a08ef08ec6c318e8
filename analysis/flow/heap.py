"""All mutable state: a journal to undo it by, and the forgetting of what unknown code can reach."""

import ast
from functools import lru_cache
from typing import Any, TypeVar

from .graph import AbstractTensor
from .project import SWITCH
from .values import (
    MISSING,
    Bound,
    Class,
    Environment,
    GradMode,
    Instance,
    Items,
    Method,
    Mutable,
    Names,
    RunEnds,
    Stream,
    Super,
    Table,
    UserFunction,
    Value,
)

# A variable in a `Names`, or a field of any `Mutable`: the owner's id, the name, and whether it
# is a field. A `Names` is a dict, so the owner itself cannot be a key.
Cell = tuple[int, str, bool]
# The owner and the new value of each cell.
Changes = dict[Cell, tuple[Any, Value]]
Created = TypeVar("Created", bound=Mutable)


class Heap:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        # The owner, the name, whether it is a field, and the old value.
        self.journal: list[tuple[Any, str, bool, Value]] = []
        self.mode_escaped = False  # Unknown code may switch gradients on or off at any time.

    def spend(self, work: int = 1) -> None:
        """A unit is about one node of syntax. Callers divide by how much cheaper their work is."""
        self.budget -= work
        if self.budget < 0:
            raise RunEnds

    def create(self, owner: Created) -> Created:
        self.journal.append((owner, "live", True, False))
        return owner

    def set(self, owner: Mutable, field: str, value: Value) -> None:
        self.journal.append((owner, field, True, getattr(owner, field)))
        setattr(owner, field, value)

    def bind(self, names: Names, name: str, value: Value) -> None:
        self.journal.append((names, name, False, names.get(name, MISSING)))
        names[name] = value

    def changes(self, mark: int) -> Changes:
        """The present value of each cell that has changed since the journal had this length."""
        self.spend((len(self.journal) - mark) // 8)
        changes: Changes = {}
        for owner, key, is_field, _ in self.journal[mark:]:
            value = getattr(owner, key) if is_field else owner[key]
            changes[id(owner), key, is_field] = owner, value
        return changes

    def undo(self, mark: int) -> None:
        while len(self.journal) > mark:
            owner, key, is_field, old = self.journal.pop()
            if is_field:
                setattr(owner, key, old)
            else:
                owner[key] = old

    def escape(self, *values: Value) -> None:
        """Unknown code now holds these values, and all that they lead to."""
        pending = list(values)
        seen = {}  # It keeps each value alive, so that no other takes its id.
        while pending:
            value = pending.pop()
            if id(value) in seen or (isinstance(value, Mutable) and value.escaped):
                continue
            self.spend()
            seen[id(value)] = value
            if isinstance(value, Mutable):
                self.set(value, "escaped", True)
            pending += self._reachable(value)

    def expose(self, code: ast.AST, scope: Environment) -> list[Value]:
        """For code that may run at any time: marks its variables, and returns their values."""
        read, rebound = _names_in(code)
        self.spend(len(read))
        self.mode_escaped |= SWITCH in read
        values = []
        for outer in scope.chain():
            outer.captured = True
            outer.exposed |= read
            outer.volatile |= rebound
            bound = []
            for name in sorted(read | rebound):
                if outer.names.get(name, MISSING) is not MISSING:
                    bound.append(name)
                    values.append(outer.names[name])
            read = read.difference(bound)  # These hide the variables further out.
        return values

    def _reachable(self, value: Value) -> list[Value]:
        match value:
            case tuple():
                return list(value)
            case Items():
                return list(value.members)
            case Table():
                return list(value.entries.values())
            case AbstractTensor():
                if value.base and value.base.grad is False:
                    self.set(value.base, "grad", None)  # A write to the view could give it a graph.
                return [value.origin]
            case Instance():
                return [value.kind, *value.names.values()]
            case Class():
                return [*value.ancestors, *value.names.values()]
            case UserFunction():
                return [*value.defaults.values(), *self.expose(value.node, value.scope)]
            case Bound():
                return [value.function, value.receiver]
            case Method() | Super():
                return [value.receiver]
            case Stream():
                return [value.source]
            case Environment():
                return list(value.names.values())
            case GradMode():
                self.mode_escaped = True
        return []


@lru_cache(maxsize=4096)
def _names_in(code: ast.AST) -> tuple[frozenset[str], frozenset[str]]:
    """Those that it reads, and those that it may rebind outside itself.

    The switch for gradients counts as read even where it is an attribute.
    """
    read, rebound = set(), set()
    for node in ast.walk(code):
        if isinstance(node, ast.Name):
            read.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            rebound.update(node.names)
        elif isinstance(node, ast.Attribute) and node.attr == SWITCH:
            read.add(SWITCH)
    return frozenset(read), frozenset(rebound)
