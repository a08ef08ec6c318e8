"""Code that detaches every tensor in a value, however it is nested.

A layout is that of a `Site`: "tensor", "other", or a container with the layouts of its members.
"""

import ast
from typing import Any

from ...analysis.findings import Site
from ...analysis.syntax import Syntax
from ...source.text import Edit
from .expressions import atom, call_on, replace
from .statements import NotApplicable, module_name

# Loop variables by depth, so that an inner comprehension does not shadow an outer one.
TENSOR_VARIABLES = ("t", "u", "w")
CONTAINER_VARIABLES = ("part", "piece", "bit")
COMPREHENSIONS = {
    "list": "[{value} for {item} in {container}]",
    "tuple": "tuple({value} for {item} in {container})",
    "dict": "{{key: {value} for key, {item} in {container}.items()}}",
    "deque": "type({container})(({value} for {item} in {container}), {container}.maxlen)",
    "subclass": "type({container})(*({value} for {item} in {container}))",
}


def detach(syntax: Syntax, node: ast.expr, site: Site) -> tuple[Edit, ...]:
    """The edits that detach an expression where it stands."""
    if site.layout == "tensor":
        return (call_on(syntax, node, "detach"),)
    torch, imports = module_name(syntax, "torch")
    text = detached(atom(syntax.text(node)), site.layout, torch)
    edit = replace(syntax, node, text)
    if f"{torch}." in text:
        return (*imports, edit)
    return (edit,)


def detached(expression: str, layout: Any, torch: str, depth: int = 0) -> str:
    """Code for the expression's value with every tensor in it detached."""
    if layout == "tensor":
        return f"{expression}.detach()"
    kind, members = layout
    variables = TENSOR_VARIABLES if "tensor" in members else CONTAINER_VARIABLES
    lap, position = divmod(depth, len(variables))
    item = variables[position] + (str(lap + 1) if lap else "")

    nested = [member for member in members if member not in ("tensor", "other")]
    if not nested:
        value = f"{item}.detach()"
        if "other" in members:
            value += f" if {torch}.is_tensor({item}) else {item}"
    elif len(nested) == len(members):
        value = detached(item, _merged(nested), torch, depth + 1)
    else:
        return _detached_by_index(expression, layout, torch, depth)
    return COMPREHENSIONS[kind].format(value=value, item=item, container=expression)


def detached_unless_none(expression: str, layout: Any, torch: str) -> str:
    return f"None if {expression} is None else {detached(expression, layout, torch)}"


def _merged(layouts: list[Any]) -> Any:
    """One layout for several containers: the first one's kind, with the members of all."""
    kind, _ = layouts[0]
    every_member = []
    for _, members in layouts:
        every_member += members
    return [kind, every_member]


def _detached_by_index(expression: str, layout: Any, torch: str, depth: int) -> str:
    """No one comprehension suits members of which only some are containers."""
    kind, members = layout
    if kind not in ("list", "tuple"):
        raise NotApplicable("the state mixes tensors and containers")
    items = []
    for index, member in enumerate(members):
        item = f"{expression}[{index}]"
        if member != "other":
            item = detached(item, member, torch, depth + 1)
        items.append(item)
    if kind == "list":
        return f"[{', '.join(items)}]"
    return f"({', '.join(items)})"
