"""A compiled function that trains, as the rewrites of `step_out` see it."""

import ast
from dataclasses import dataclass
from typing import NamedTuple

from ...analysis.syntax import Syntax
from ...source.text import Edit
from ..editing.functional import call_functionally, module_of, numbered_name, weights_of
from ..editing.statements import module_name
from .compiled_function import Parts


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
