"""What the program asked to have compiled, and the calls of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...probe import places
from ...probe.places import Frames
from ...probe.protocol import Place, RecordedSite


@dataclass(eq=False)
class Region:
    """A function or module that the program asked to have compiled."""

    compiler: str  # "compile", "fullgraph", "aot_function" or "aot_module"
    made: Frames
    definition: Place | None
    backend: str
    form: str  # see `form_of`
    modules: list[RecordedSite] = field(default_factory=list)  # the calls in it of modules that have weights


class Entry(NamedTuple):
    """One call of a region."""

    region: Region
    called: Frames


def form_of(target: Callable[..., Any]) -> str:
    """One of "module", "function", and "in-place" for a module that has compiled itself."""
    if isinstance(target, torch.nn.Module):
        return "module"
    owner = getattr(target, "__self__", None)
    # `Module.compile` compiles the bound method `_call_impl`.
    if isinstance(owner, torch.nn.Module) and target.__name__.startswith("_call"):
        return "in-place"
    return "function"


def definition_of(target: Callable[..., Any]) -> Place | None:
    """The line at which the compiled function, or the compiled module's `forward`, begins."""
    function = target
    if form_of(target) != "function":
        module: Any = getattr(target, "__self__", target)
        function = module.forward
    function = getattr(function, "__wrapped__", function)
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    return places.innermost(((code, -1, code.co_firstlineno),))
