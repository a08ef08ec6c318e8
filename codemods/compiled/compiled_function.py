"""Splits a compiled training function into the forward pass, which stays compiled, and the rest."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...analysis.syntax import (
    Syntax,
    called_name,
    calls_in,
    loss_of,
    names_bound,
    names_read,
    nodes_in,
    parameters_of,
    walk_scope,
)
from ...probe.torch_facts import GRADIENT_CALLS
from ...source.text import Edit
from ..editing.functional import call_functionally, module_of, numbered_name, weights_of
from ..editing.statements import NotApplicable, module_name


@dataclass(frozen=True)
class Parts:
    before: list[ast.stmt]  # `zero_grad` calls that come before the forward pass has finished
    forward: list[ast.stmt]
    loss: ast.expr | None  # the end of the forward pass, if it is in the backward's statement
    after: list[ast.stmt]  # from the backward on, without the final return
    result: ast.Return | None
    live: list[str]  # the variables that the forward pass hands to the rest


class _BlockParts(NamedTuple):
    """Those of the `Parts` that one block of statements decides."""

    before: list[ast.stmt]
    forward: list[ast.stmt]
    loss: ast.expr | None
    after: list[ast.stmt]


def split(function: ast.FunctionDef, backwards: list[ast.AST]) -> Parts:
    body = function.body
    if ast.get_docstring(function) is not None:
        body = body[1:]
    result = None
    if body and isinstance(body[-1], ast.Return):
        result = body[-1]
        body = body[:-1]
    before, forward, loss, after = _split_block(body, backwards)

    inside = set(nodes_in(whole_forward(forward, loss)))
    if any(isinstance(node, ast.Return | ast.Yield | ast.Global | ast.Nonlocal) for node in inside):
        raise NotApplicable("the forward pass leaves early or shares variables")

    outside = set(ast.walk(function)) - inside
    named_outside = {node.id for node in outside if isinstance(node, ast.Name)}
    live = [name for name in names_bound(*forward) if name in named_outside]
    return Parts(before, forward, loss, after, result, live)


def whole_forward(forward: list[ast.stmt], loss: ast.expr | None) -> Sequence[ast.stmt | ast.expr]:
    return [*forward, loss] if loss else forward


def inputs_of(function: ast.FunctionDef, parts: Sequence[ast.stmt | ast.expr]) -> list[str]:
    """The function's parameters, and the variables set earlier, which these parts read."""
    start = min((part.lineno for part in parts), default=0)
    variables = (node for node in walk_scope(function) if isinstance(node, ast.Name))
    earlier = [node for node in variables if node.lineno < start]
    available = dict.fromkeys([*parameters_of(function), *names_bound(*earlier)])
    read = names_read(*parts)
    return [name for name in available if name in read]


def _split_block(body: list[ast.stmt], backwards: list[ast.AST]) -> _BlockParts:
    cut = _first_outside(body, backwards)
    first = body[cut]
    # A loop over micro-batches holds its own forward pass.
    if isinstance(first, ast.For | ast.With):
        inner = _split_block(first.body, backwards)
        if inner.forward or inner.loss:
            return inner

    loss = _inline_loss(first)
    if loss is None:
        # A `zero_grad` between the forward pass and the backward stays with the backward.
        while cut > 0 and _zeroes_gradients(body[cut - 1]):
            cut -= 1
    before = list(filter(_zeroes_gradients, body[:cut]))
    forward = [statement for statement in body[:cut] if statement not in before]
    return _BlockParts(before, forward, loss, body[cut:])


def _first_outside(body: list[ast.stmt], backwards: list[ast.AST]) -> int:
    """The index of the first statement that cannot stay compiled."""
    for index, statement in enumerate(body):
        for node in ast.walk(statement):
            if node in backwards or called_name(node) in GRADIENT_CALLS:
                return index
    raise NotApplicable("the function has no backward or step of its own")


def _inline_loss(statement: ast.stmt) -> ast.expr | None:
    """`f(x)` in `f(x).backward()` or in `scaler.scale(f(x)).backward()`."""
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="backward")) as backward) if calls_in(loss_of(backward)):
            return loss_of(backward)
    return None


def _zeroes_gradients(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Expr | ast.For | ast.If):
        return False
    return set(map(called_name, calls_in(statement))) == {"zero_grad"}


class PassedWeights(NamedTuple):
    """How the weights of one module reach the compiled function."""

    parameter: str
    argument: str


@dataclass(frozen=True)
class CompiledTraining:
    syntax: Syntax
    function: ast.FunctionDef
    compiler: ast.expr  # the decorator, or the call that compiles
    parts: Parts
    # Calls of modules whose weights `aot_function` must be given, with their layouts.
    modules: dict[ast.Call, str]

    @property
    def wrapped(self) -> ast.expr | None:
        """`f` in `torch.compile(f)`."""
        if isinstance(self.compiler, ast.Call) and self.compiler.args:
            return self.compiler.args[0]
        return None

    @property
    def weights(self) -> dict[str, PassedWeights]:
        """By the code that names each such module."""
        layouts = {module_of(self.syntax, call): layout for call, layout in self.modules.items()}
        weights = {}
        for number, (module, layout) in enumerate(layouts.items(), 1):
            parameter = numbered_name(self.syntax, "params", number)
            weights[module] = PassedWeights(parameter, weights_of(module, layout))
        return weights

    @property
    def weight_parameters(self) -> list[str]:
        return [weights.parameter for weights in self.weights.values()]

    @property
    def weight_arguments(self) -> list[str]:
        return [weights.argument for weights in self.weights.values()]

    def torch_import(self) -> tuple[Edit, ...]:
        """The import that functional calls need, if there are any and the file lacks it."""
        if not self.modules:
            return ()
        _, imports = module_name(self.syntax, "torch")
        return imports

    def functional_calls(self, syntax: Syntax, calls: list[ast.Call]) -> list[Edit]:
        """Gives module calls their weights. `syntax` is the file's, or that of a copied piece."""
        if not calls:
            return []
        torch, _ = module_name(self.syntax, "torch")
        weights = self.weights
        edits = []
        for call in calls:
            parameter = weights[module_of(syntax, call)].parameter
            edits += call_functionally(syntax, call, parameter, torch)
        return edits
