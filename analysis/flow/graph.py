"""What the interpreter knows of tensors, their memory and their graph."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import NamedTuple

from ...source.text import SourceFile
from .values import Mutable

LONGEST_SEARCH = 200


class Moment(NamedTuple):
    """A node of syntax, the calls that led to it, and when it ran."""

    file: SourceFile
    node: ast.AST
    caller: Moment | None = None
    time: int = 0

    def stack(self) -> list[Moment]:
        """Itself, and then each call that led to it."""
        return [self, *self.caller.stack()] if self.caller else [self]

    def frames(self) -> tuple[ast.AST, ...]:
        if self.caller is None:
            return (self.node,)
        return (self.node, *self.caller.frames())


Mention = Moment  # An expression that evaluated to a tensor.


@dataclass(frozen=True, eq=False)
class Write:
    place: Moment
    previous: Write | None
    by_step: bool = False
    module: Moment | None = None  # Where the layer that wrote was built.


@dataclass(eq=False)
class AbstractStorage(Mutable):
    """A version counter, which views and detached tensors share."""

    write: Write | None = None  # The last one that is certain.
    possible_write: Write | None = None  # The last one on any path.


class SavedValue(NamedTuple):
    storage: AbstractStorage
    mentions: tuple[Mention, ...]
    is_result: bool
    certain: bool  # Otherwise the operation may have saved a copy.
    time: int


class AbstractEdge(NamedTuple):
    node: AbstractNode
    mentions: tuple[Mention, ...]


@dataclass(eq=False)
class AbstractNode(Mutable):
    """An operation in the graph. It may have more edges and save more than is known."""

    place: Moment
    edges: tuple[AbstractEdge, ...] = ()
    saved: tuple[SavedValue, ...] = ()
    frees: bool = False  # It holds buffers, so that only one backward can pass.
    custom: bool = False  # Its backward may return None.
    leaf: AbstractTensor | None = None
    visited: Moment | None = None  # It words a finding and decides none, so no branch undoes it.
    spent: Moment | None = None
    possibly_spent: Moment | None = None


@dataclass(eq=False)
class AbstractTensor(Mutable):
    """`grad` is `requires_grad`. A view follows the `grad` and `node` of its base."""

    storage: AbstractStorage
    made: Moment
    grad: bool | None = False
    node: AbstractNode | None = None
    base: AbstractTensor | None = None
    origin: AbstractTensor | None = None  # It may be this very object, as after `.to(device)`.
    # Where it was made as one of several views, and of what.
    siblings: tuple[Moment, tuple[Mention, ...]] | None = None
    forbidden: bool = False  # A custom Function returned it as a view of its input.
    expanded: bool = False  # Some of its elements are known to share memory.
    rank: int | None = None
    dense: bool = False  # Known to be contiguous.
    discrete: bool = False  # Known to hold integers or booleans.
    leaf: bool = False  # Known to be a leaf that requires grad.
    has_grad: bool = False
    inference: bool = False
    parameter: bool = False
    mentions: tuple[Mention, ...] = ()  # The last few expressions that evaluated to it.

    @property
    def root(self) -> AbstractTensor:
        return self.base or self

    @property
    def requires_grad(self) -> bool | None:
        root = self.root
        if self.escaped or root.escaped:
            return None
        if root.grad is False:
            # `detach_` does not reach the views of a tensor.
            return False if self.grad is False else None
        if root.origin and root.origin.root.grad is False:
            return None  # `detach_` reaches a tensor's cast only if that is the tensor itself.
        return root.grad

    @property
    def graph(self) -> AbstractNode | None:
        return self.root.node if self.requires_grad else None


def common_graph(first: AbstractNode | None, second: AbstractNode | None) -> AbstractNode | None:
    """A node that both lead to. A running sum keeps its first terms however often its loop runs."""
    if first is None or second is None:
        return None
    older, newer = sorted((first, second), key=lambda node: node.place.time)
    pending = [newer]
    for _ in range(LONGEST_SEARCH):
        if not pending:
            break
        node = pending.pop()
        if node is older:
            return older
        if node.custom:
            continue
        for edge in node.edges:
            if edge.node.place.time >= older.place.time:
                pending.append(edge.node)
    return None
