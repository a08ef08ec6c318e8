"""Adds up the sizes of gradients and updates by layer."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .statuses import Weight

# So many numbered modules are the layers of a model. Fewer may be its parts, as in `Sequential(body, head)`.
FEWEST_IN_A_STACK = 4
MOST_OUTSIDE_STACKS = 16


@dataclass(frozen=True)
class Layer:
    name: str
    gradients: Mapping[int, float]  # the norm, by step
    updates: Mapping[int, float]  # the norm of the change, over that of the weights

    @property
    def stack(self) -> str | None:
        """`model.layers` for `model.layers.3`."""
        parent, _, last = self.name.rpartition(".")
        return parent if last.isdecimal() else None


def layers_of(weights: Sequence[Weight]) -> list[Layer]:
    """Those that have had a gradient."""
    trained = [weight for weight in weights if weight.sizes]
    layers = layers_by_name([weight.name for weight in trained], [weight.name for weight in weights])
    members: defaultdict[str, list[Weight]] = defaultdict(list)
    for weight in trained:
        members[layers[weight.name]].append(weight)
    return [summed(name, inside) for name, inside in members.items()]


def layers_by_name(names: Sequence[str], others: Sequence[str] = ()) -> dict[str, str]:
    """The layer of each weight. `others` help to tell the model's stacks."""
    numbers: defaultdict[str, set[str]] = defaultdict(set)
    for name in (*names, *others):
        for parent, number in _numbered(name):
            numbers[parent].add(number)
    layers = {name: _layer_of(name, numbers) for name in names}
    parents = _parents({layer for layer in layers.values() if not _numbered(layer)})
    return {name: parents.get(layer, layer) for name, layer in layers.items()}


def _parents(modules: set[str]) -> dict[str, str]:
    """Where modules without numbers are many, each goes by a parent, though not by its whole model."""
    parents: dict[str, str] = {}
    for depth in range(max((name.count(".") + 1 for name in modules), default=0), 1, -1):
        parents = {name: ".".join(name.split(".")[:depth]) for name in modules}
        if len(set(parents.values())) <= MOST_OUTSIDE_STACKS:
            break
    return parents


def _numbered(name: str) -> list[tuple[str, str]]:
    parts = name.split(".")
    return [(".".join(parts[:index]), part) for index, part in enumerate(parts) if index and part.isdecimal()]


def _layer_of(name: str, numbers: Mapping[str, set[str]]) -> str:
    """The outermost member of a stack, else the numbered module with the most siblings, else the weight's own."""
    candidates = _numbered(name)
    if not candidates:
        module, _, last = name.rpartition(".")
        # `net.positions` is not all of `net`.
        return module if "." in module or (module and last in ("weight", "bias")) else name
    repeated = [each for each in candidates if len(numbers[each[0]]) >= FEWEST_IN_A_STACK]
    return ".".join(repeated[0] if repeated else max(candidates, key=lambda each: len(numbers[each[0]])))


def summed(name: str, weights: Sequence[Weight]) -> Layer:
    steps = defaultdict(list)
    for weight in weights:
        for sizes in weight.sizes:
            steps[sizes["step"]].append(sizes)
    gradients, updates = {}, {}
    for step, members in sorted(steps.items()):
        gradients[step] = math.hypot(*(sizes["gradient"] for sizes in members))
        update = math.hypot(*(sizes["update"] for sizes in members))
        size = math.hypot(*(sizes["weight"] for sizes in members))
        updates[step] = update / size if size else 0.0
    return Layer(name, gradients, updates)


def typical(values: Iterable[float]) -> float:
    """The median of those that are not zero. NaN if any is not finite."""
    values = list(values)
    if not all(map(math.isfinite, values)):
        return math.nan
    return statistics.median([value for value in values if value] or [0.0])
