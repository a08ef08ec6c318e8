"""Names each weight for a map: the variable that holds its model, and then its path, as in `net.layers.0.weight`."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

import torch

from .. import places, torch_api
from ..recording import holders

# What torch's wrappers add to a path, and what the program never wrote.
WRAPPED = re.compile(r"\._(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\b")
SUBSCRIPT = re.compile(r"\['?([^\]']*)'?\]")

Named = tuple[str, Any]


def running_variables() -> list[Named]:
    """Those of the project's frames, outermost first. A library's count only where the project has none."""
    frames = list(places.user_frames())
    own = [frame for frame in frames if places.in_project(((frame.f_code, -1, 0),))]
    return variables_in(own or frames)


def variables_in(frames: list[FrameType]) -> list[Named]:
    variables = []
    for frame in reversed(frames[: places.DEPTH]):
        variables += holders.variables_in_reach(frame).items()
    return variables


def named_weights(variables: Iterable[Named], modules: Iterable[torch.nn.Module]) -> Iterator[Named]:
    """The best name of a tensor comes first. Any of `modules` that no variable leads to goes by its class."""
    found = list(islice(_within_reach(variables), holders.MOST_OBJECTS))
    named = [(name, value) for name, value in found if issubclass(type(value), torch.nn.Module)]
    yield from _weights_of(named)
    yield from ((_dotted(name), value) for name, value in found if issubclass(type(value), torch.Tensor))
    yield from _weights_of(_by_class(modules))


def named_modules(variables: Iterable[Named], modules: Iterable[torch.nn.Module]) -> Iterator[Named]:
    """Likewise for modules."""
    found = islice(_within_reach(variables), holders.MOST_OBJECTS)
    named = [(name, value) for name, value in found if issubclass(type(value), torch.nn.Module)]
    named.sort(key=lambda each: -len(torch_api.weights_in(each[1])))
    for name, root in (*named, *_by_class(modules)):
        for path, module in torch_api.modules_in(root):
            yield WRAPPED.sub("", f"{_dotted(name)}.{path}").rstrip("."), module


def _within_reach(variables: Iterable[Named]) -> Iterator[Named]:
    """Shortest expressions first."""
    queue = deque((type(value).__name__ if name == "self" else name, value) for name, value in variables)
    seen: set[int] = set()
    while queue:
        expression, value = queue.popleft()
        if id(value) in seen or expression.startswith("__"):
            continue
        seen.add(id(value))
        yield expression, value
        if not issubclass(type(value), torch.Tensor):
            queue += [(expression + suffix, member) for suffix, member in holders.members_of(value, any_key=False)]


def _weights_of(modules: Iterable[Named]) -> Iterator[Named]:
    """The largest module names a weight. Of `net` and `DDP(net)`, which have the same, that is the first."""
    contents = [(name, torch_api.named_weights_in(module)) for name, module in modules]
    for name, weights in sorted(contents, key=lambda content: -len(content[1])):
        for path, weight in weights:
            yield WRAPPED.sub("", f"{_dotted(name)}.{path}"), weight


def _by_class(modules: Iterable[torch.nn.Module]) -> Iterator[Named]:
    modules = list(modules)
    children = {id(child) for module in modules for child in torch_api.own_children(module).values()}
    counts: Counter[str] = Counter()
    for module in modules:
        if id(module) not in children:
            name = type(module).__name__
            counts[name] += 1
            yield (name if counts[name] == 1 else f"{name}#{counts[name]}"), module


def _dotted(expression: str) -> str:
    """`blocks.0` for `blocks[0]`, as torch spells a path."""
    return SUBSCRIPT.sub(r".\1", expression)


def running_scalars() -> list[Named]:
    """For the terms of a loss: the tensors without dimensions that variables hold, also in a dict."""
    scalars = []
    for name, value in running_variables():
        members = holders.members_of(value, any_key=False) if issubclass(type(value), dict) else []
        for suffix, member in [("", value), *members]:
            if type(member) is torch.Tensor and not member.dim():
                scalars.append((name + suffix, member))
    return scalars
