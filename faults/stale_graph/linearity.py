"""Asks a graph, by numbers, how one value enters another. The answer does not depend on how the program spells it.

A node is called on a gradient, as the engine would call it, but with grad mode on. If what it hands back has a graph,
its derivative depends on something that trains, so it is not linear there. No hook runs, and nothing is freed.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any, Literal

import torch

from ...probe import torch_api
from ...probe.log.graph import Graph, is_leaf
from ...probe.log.history import mark_of, node_of
from ...probe.torch_api import Node

FORMS = "safegrad_forms"  # in a node's metadata
# How a new value of state comes from the old one.
Link = Literal[
    "recurrent",  # h = cell(x, h)
    "linear",  # average = 0.9 * average + 0.1 * x
    "sliding",  # bank = torch.cat([bank, x])[-64:]
    "pooled",  # total = total + x, or outputs = torch.cat([outputs, x])
]
Gradients = dict[int, torch.Tensor]  # by the number of the node's result


def note_forms(results: list[torch.Tensor]) -> None:
    """A node does not tell the shapes of the gradients that it takes."""
    for result in results:
        for tensor in (result, torch_api.base_of(result)):
            if (node := node_of(tensor)) is not None and not tensor.is_nested:
                node.metadata.setdefault(FORMS, {})[tensor.output_nr] = (tensor.shape, tensor.dtype, tensor.device)


def leading_to(graph: Graph, bottom: Node) -> set[Node]:
    leading = {bottom}
    for node in graph.nodes:
        if not leading.isdisjoint(graph.children[node]):
            leading.add(node)
    return leading


def link(graph: Graph, new: Node, old: Node) -> Link:
    """From one vector-Jacobian product, with a vector of ones."""
    between = leading_to(graph, old)
    forms = new.metadata.get(FORMS, {}).items()
    pending = {new: {number: torch.ones(shape, dtype=dtype, device=device) for number, (shape, dtype, device) in forms}}

    for node in reversed(graph.nodes):
        if node is old or not pending:
            break
        if node in pending:
            passed = _passed_back(node, pending.pop(node))
            if passed is None or any(gradient.requires_grad for child, _, gradient in passed if child in between):
                return "recurrent"
            _add(pending, passed, between)

    values = torch.cat([gradient.flatten() for gradient in pending.get(old, {}).values()] or [torch.zeros(1)])
    if bool((values == 1).all()):
        return "pooled"
    return "sliding" if bool(((values == 0) | (values == 1)).all()) else "linear"


def terms(graph: Graph, roots: Any, ends: Container[Node]) -> set[Node]:
    """Those of the ends that are terms of the loss: its derivative by them is a constant."""
    return {node for node, _ in _linear_part(graph, roots, ends, through_products=False) if node in ends}


def products(graph: Graph, roots: Any) -> Iterator[Node]:
    """The products of two values in which the loss is linear, be they `a * b`, `dot`, `einsum` or `a @ b`."""
    return (node for node, is_product in _linear_part(graph, roots, (), through_products=True) if is_product)


def _linear_part(
    graph: Graph, roots: Any, ends: Container[Node], through_products: bool
) -> Iterator[tuple[Node, bool]]:
    """The nodes that the roots reach through linear ones, each with whether it is a product."""
    tensors = [root for root in roots if isinstance(root, torch.Tensor) and root.grad_fn is not None]
    pending = {root.grad_fn: {root.output_nr: torch.ones_like(root)} for root in tensors}
    for node in reversed(graph.nodes):
        if not pending:
            return
        if node not in pending:
            continue
        gradients = pending.pop(node)
        passed = [] if node in ends or is_leaf(node) else _passed_back(node, gradients) or []
        is_product = len(graph.children[node]) == 2 and _is_product(passed)
        yield node, is_product
        goes_on = is_product and through_products
        linear = [(child, number, each.detach()) for child, number, each in passed if goes_on or not each.requires_grad]
        _add(pending, linear, graph.children)


Passed = list[tuple[Node, int, torch.Tensor]]  # each child, the number of its result, and the gradient for that


def _passed_back(node: Node, gradients: Gradients) -> Passed | None:
    """None for a node that is not torch's own, or that cannot be called by itself. No sum or slice is such a one."""
    if isinstance(node, torch.autograd.function.BackwardCFunction) or not gradients:
        return None
    count = max(*gradients, *node.metadata.get(FORMS, ()), 0) + 1
    try:
        with torch.enable_grad():
            results = node(*map(gradients.get, range(count)))
    except (RuntimeError, TypeError):
        return None
    results = results if isinstance(results, tuple) else (results,)
    pairs = zip(node.next_functions, results)
    return [(child, number, result) for (child, number), result in pairs if child is not None and result is not None]


def _add(pending: dict[Node, Gradients], passed: Passed, within: Container[Node]) -> None:
    for child, number, gradient in passed:
        if child not in within:
            continue
        form = child.metadata.get(FORMS, {}).get(number)
        if form is not None:
            # The engine sums over what an operation has broadcast. Here that would hide a factor of one.
            gradient = (gradient.sum_to_size(form[0]) * (form[0].numel() / max(gradient.numel(), 1))).to(form[1])
        known = pending.setdefault(child, {})
        known[number] = known[number] + gradient if number in known else gradient


def _is_product(passed: Passed) -> bool:
    """Whether the derivative by one operand depends on the other, and on nothing else."""
    if len(passed) != 2:
        return False
    (left, _, by_left), (right, _, by_right) = passed
    return left is not right and (_sources(by_left) == {right} or _sources(by_right) == {left})


def _sources(gradient: torch.Tensor) -> set[Node]:
    """The nodes of the program's own graph that a gradient was computed from."""
    sources = set()
    pending = [gradient.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and (is_leaf(node) or mark_of(node)):
            sources.add(node)
        elif node is not None:
            pending += [child for child, _ in node.next_functions]
    return sources
