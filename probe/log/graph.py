"""Walks an autograd graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch

from ..torch_api import Node, trained_as


class Graph:
    """The nodes that one backward runs, children first."""

    def __init__(self, roots: Iterable[torch.Tensor], inputs: Sequence[torch.Tensor] = ()) -> None:
        roots = [root for root in roots if isinstance(root, torch.Tensor)]
        self.roots: list[Node] = [root.grad_fn for root in roots if root.grad_fn is not None]
        self.children: dict[Node, Sequence[Node]] = {}
        self.nodes = self._walk()
        if inputs:
            self._keep_paths_to([tensor for tensor in inputs if isinstance(tensor, torch.Tensor)])
        self.leaves = [leaf_of(node) for node in self.nodes if is_leaf(node)]
        self.leaves += [root for root in roots if root.grad_fn is None]

    def _walk(self) -> list[Node]:
        """Without recursion: a graph can be deeper than Python's stack."""
        order = []
        pending = [(root, False) for root in self.roots]
        while pending:
            node, finished = pending.pop()
            if finished:
                order.append(node)
            elif node not in self.children:
                children = [child for child, _ in node.next_functions if child is not None]
                self.children[node] = tuple(children)
                pending.append((node, True))
                pending.extend((child, False) for child in children)
        return order

    def without(self, cut: Collection[Node]) -> Graph:
        """The part that gradients still reach if they stop at these nodes."""
        rest = copy.copy(self)
        rest.roots = [root for root in self.roots if root not in cut]
        rest.children = {}
        reached = set(rest.roots)
        for node in reversed(self.nodes):
            if node in reached:
                rest.children[node] = [child for child in self.children[node] if child not in cut]
                reached.update(rest.children[node])
        rest.nodes = [node for node in self.nodes if node in reached]
        return rest

    def _keep_paths_to(self, inputs: Sequence[torch.Tensor]) -> None:
        """A backward that is given inputs runs only the nodes that lead to them."""
        leaves = {id(tensor) for tensor in inputs}
        ends = {tensor.grad_fn for tensor in inputs}
        kept: dict[Node, Sequence[Node]] = {}
        for node in self.nodes:
            children = self.children[node]
            if is_leaf(node):
                is_needed = id(node.variable) in leaves
            else:
                is_needed = any(child in kept or child in ends for child in children)
            if is_needed:
                kept[node] = [child for child in children if child in kept]

        self.children = kept
        self.nodes = list(kept)
        self.roots = [root for root in self.roots if root in kept]


def walk(tops: Iterable[Node | None], takes: Callable[[Node], object] = lambda _: True) -> Iterator[Node]:
    """These nodes and those behind them, each once. It stops before a node that it is not to take."""
    pending = list(tops)
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or not takes(node):
            continue
        seen.add(node)
        yield node
        pending += [child for child, _ in node.next_functions]


def leaf_of(node: Node) -> torch.Tensor:
    return trained_as(node.variable)


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"
