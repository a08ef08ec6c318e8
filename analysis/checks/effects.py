"""What code may do to gradients, by its words alone. This is asked of whatever a run has not followed."""

import ast
import sys
from functools import lru_cache

from ...probe.torch_facts import GRADIENT_CALLS, TO_PYTHON
from ..flow.operations import CASTS, DISCRETE, RESHAPES, VIEWS
from ..index import Index
from ..syntax import Function, called_name, words_in

GRADIENT_WORDS = GRADIENT_CALLS | {"grad", "_grad", "zero_grad"}
# Libraries that leave gradients alone, unless they are asked in one of those words.
INERT_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "einops", "numpy", "scipy", "sklearn", "pandas"),
    *("matplotlib", "PIL", "cv2", "tqdm", "yaml"),
}
INERT_BUILTINS = {
    *("print", "len", "float", "int", "str", "round", "sum", "min", "max", "abs"),
    *("range", "zip", "enumerate", "list", "filter"),
}
INERT_METHODS = {
    *(*TO_PYTHON, *CASTS, *DISCRETE, *RESHAPES, *VIEWS, "detach", "size", "sum", "mean", "max"),
    *("parameters", "append", "format", "info", "add_scalar", "set_postfix"),
}


@lru_cache(maxsize=1024)
def may_touch_gradients(index: Index, node: ast.AST) -> bool:
    """Whether it says so itself, or names a definition of the file that does."""
    touching = _touching_definitions(index)
    # A module or a callable object goes by any name.
    may_any_call = not touching.isdisjoint(("forward", "__call__"))
    for below in ast.walk(node):
        if _is_gradient_word(index, below) or (may_any_call and isinstance(below, ast.Call)):
            return True
    return bool(words_in(node) & touching)


def is_inert(index: Index, call: ast.Call) -> bool:
    """Whether the callee is known to be none of the program's, and to run none of it."""
    if qualified := index.qualified(call.func):
        return qualified.partition(".")[0] in INERT_LIBRARIES
    if isinstance(call.func, ast.Name):
        return call.func.id in INERT_BUILTINS and not index.bindings(call.func)
    return called_name(call) in INERT_METHODS


def is_foreign(index: Index, call: ast.Call) -> bool:
    """Whether the callee is imported, and may do anything."""
    return bool(index.qualified(call.func)) and not is_inert(index, call)


def _is_gradient_word(index: Index, node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in GRADIENT_WORDS
    # A variable may well be called `step`, so only an import counts.
    if isinstance(node, ast.Name):
        return index.syntax.imports.get(node.id, "").rpartition(".")[2] in GRADIENT_WORDS
    return isinstance(node, ast.Constant) and node.value in ("grad", "zero_grad", "backward")


@lru_cache(maxsize=32)
def _touching_definitions(index: Index) -> set[str]:
    """The names of the functions and lambdas that may touch gradients, directly or through each other."""
    touching: set[str] = set()
    pending = [node for node in index.parents if _is_gradient_word(index, node)]
    while pending:
        for name in _definitions_around(index, pending.pop()) - touching:
            touching.add(name)
            uses = [*index.variables.get(name, ()), *index.attributes.get(name, ())]
            pending += [use for use in uses if isinstance(use, ast.expr)]
    return touching


def _definitions_around(index: Index, node: ast.AST) -> set[str]:
    found = set()
    for ancestor in index.syntax.ancestors(node):
        if isinstance(ancestor, Function):
            found.add(ancestor.name)
        elif isinstance(ancestor, ast.Assign) and _holds_code(index, ancestor.value, node):
            found |= words_in(*ancestor.targets) - {"self"}
    return found


def _holds_code(index: Index, value: ast.expr, node: ast.AST) -> bool:
    """Whether the value is a lambda around the node, or keeps the node to be called later."""
    if isinstance(value, ast.Lambda) or called_name(value) in ("partial", "compile"):
        return True
    return value is node and index.call_of(node) is None
