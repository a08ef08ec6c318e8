"""Code that calls a module with its weights passed in."""

import ast

from ...analysis.syntax import Syntax
from ...source.text import Edit
from .expressions import atom, replace
from .statements import NotApplicable


def weights_of(module: str, layout: str) -> str:
    if layout == "buffers":
        return f"{{**dict({module}.named_parameters()), **dict({module}.named_buffers())}}"
    return f"dict({module}.named_parameters())"


def module_of(syntax: Syntax, call: ast.Call) -> str:
    return atom(syntax.text(call.func))


def call_functionally(syntax: Syntax, call: ast.Call, weights: str, torch: str) -> list[Edit]:
    """`net(x, k=v)` to `functional_call(net, weights, (x,), dict(k=v))`, leaving the arguments open to other edits."""
    if any(isinstance(argument, ast.GeneratorExp) for argument in call.args):
        raise NotApplicable("a generator shares the call's parentheses")
    file = syntax.file

    def start(node: ast.expr | ast.keyword) -> int:
        return file.offset(node.lineno, node.col_offset)

    end = start(call) + len(syntax.text(call))
    opening = file.text.index("(", start(call.func) + len(syntax.text(call.func)))
    head = f"{torch}.func.functional_call({syntax.text(call.func)}, {weights}, ("
    edits = [Edit(file.path, start(call), opening + 1, head)]
    if call.keywords:
        position = start(call.keywords[0])
        return [*edits, Edit(file.path, position, position, "), dict("), Edit(file.path, end - 1, end, "))")]
    needs_comma = len(call.args) == 1 and not file.text[: end - 1].rstrip().endswith(",")
    return [*edits, Edit(file.path, end - 1, end, ",))" if needs_comma else "))")]


def prepend_parameters(syntax: Syntax, function: ast.FunctionDef | ast.Lambda, names: list[str], skip: int = 0) -> Edit:
    """Adds parameters after the first `skip`."""
    file, arguments = syntax.file, function.args
    existing = [*arguments.posonlyargs, *arguments.args]
    if skip:
        return replace(syntax, existing[skip - 1], ", ".join([syntax.text(existing[skip - 1]), *names]))
    start = file.offset(function.lineno, function.col_offset)
    has_others = existing or arguments.vararg or arguments.kwonlyargs or arguments.kwarg
    if isinstance(function, ast.Lambda):
        position = start + len("lambda")
        return Edit(file.path, position, position, " " + ", ".join(names) + ("," if has_others else ""))
    position = file.text.index("(", start) + 1
    return Edit(file.path, position, position, ", ".join(names) + (", " if has_others else ""))


def prepend_arguments(syntax: Syntax, call: ast.Call, values: list[str]) -> Edit:
    file = syntax.file
    position = (
        file.text.index("(", file.offset(call.func.lineno, call.func.col_offset) + len(syntax.text(call.func))) + 1
    )
    return Edit(file.path, position, position, ", ".join(values) + (", " if call.args or call.keywords else ""))
